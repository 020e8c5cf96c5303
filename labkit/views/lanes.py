"""The timeline of a few steps, laid out for its template."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from labkit.diagnosis.lanes import Activity, Bar, Lane
from labkit.diagnosis.result import DiagnosedRun
from labkit.units import format_seconds
from labkit.views.base import measured_on, render
from labkit.views.colours import PALETTE
from labkit.views.plain import View

# The loader's idle time has the colour of waiting for data, which is the same thing seen from the GPU.
ACTIVITY_COLOURS: dict[Activity, str] = {
    "step": "var(--lk-line)",
    "data": PALETTE[1],
    "forward": PALETTE[0],
    "backward": PALETTE[6],
    "optimizer": PALETTE[2],
    "kernel": PALETTE[5],
    "copy": PALETTE[9],
    "loader": PALETTE[1],
    "launches": PALETTE[7],
    "waits": PALETTE[4],
    "communication": PALETTE[3],
    "other": PALETTE[8],
}
_KEYS: dict[Activity, str] = {"data": "data", "loader": "data", "step": ""}
_ROOM_FOR_TEXT = 9  # percent of the width


class Box(NamedTuple):
    """A bar, in percent of the timeline's width."""

    left: float
    width: float
    activity: Activity
    title: str
    text: str


class Drawing(NamedTuple):
    seconds: float
    rows: list[tuple[Lane, list[Box]]]
    keys: dict[str, str]  # the colour of each name in the legend


def _box(bar: Bar, seconds: float) -> Box:
    width = 100 * bar.seconds / seconds
    text = bar.label if width >= _ROOM_FOR_TEXT else ""
    return Box(
        100 * bar.start / seconds, width, bar.activity, f"{bar.label}: {format_seconds(bar.seconds)}", text
    )


def drawing_of(lanes: Sequence[Lane]) -> Drawing | None:
    bars = [bar for lane in lanes for bar in lane.bars]
    if not (seconds := max((bar.end for bar in bars), default=0)) > 0:
        return None
    used = {bar.activity for bar in bars}
    keys = {_KEYS.get(name, name): colour for name, colour in ACTIVITY_COLOURS.items() if name in used}
    keys.pop("", None)
    return Drawing(seconds, [(lane, [_box(bar, seconds) for bar in lane.bars]) for lane in lanes], keys)


def timeline(run: DiagnosedRun, title: str = "") -> View:
    """Only the timeline of a diagnosis."""
    title, foot = title or run.name, measured_on(run.memory.device)
    markup = render(
        "timeline.html", title=title, drawing=drawing_of(run.lanes), colours=ACTIVITY_COLOURS, foot=foot
    )
    return View(markup, f"Timeline of {title}, with the lanes: {', '.join(lane.name for lane in run.lanes)}")
