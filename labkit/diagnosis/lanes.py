"""A timeline as plain data, and cutting that of a whole run down to what a page can show."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

LaneKind = Literal["steps", "loop", "thread", "worker", "gpu"]
# A step, a phase, what a GPU runs, or the cause of its idle time.
Activity = Literal[
    "step", "data", "forward", "backward", "optimizer", "other",
    "kernel", "copy", "loader", "launches", "waits", "communication",
]  # fmt: skip

FEW_STEPS, MOST_LANES, MOST_BARS, MOST_LETTERS = 3, 12, 300, 80


@dataclass(frozen=True, slots=True)
class Bar:
    start: float  # in seconds, from an origin that all lanes share
    seconds: float
    label: str
    activity: Activity

    @property
    def end(self) -> float:
        return self.start + self.seconds


@dataclass(frozen=True)
class Lane:
    """Its bars are in order of time, and do not overlap."""

    name: str
    kind: LaneKind
    bars: tuple[Bar, ...]


def middle_steps(steps: Sequence[Bar]) -> tuple[float, float]:
    """The start and end of a few steps from the middle, which is past the warm-up."""
    chosen = steps[max(0, (len(steps) - FEW_STEPS + 1) // 2) :][:FEW_STEPS]
    return chosen[0].start, chosen[-1].end


def few_steps(lanes: Sequence[Lane], during: tuple[float, float] | None = None) -> tuple[Lane, ...]:
    """The lanes between two times, starting at 0, with at most `MOST_LANES` of at most `MOST_BARS` bars.

    By default these are the middle steps of the lane of kind "steps", or else the whole run.
    """
    if not (lanes := [lane for lane in lanes if lane.bars]):
        return ()
    steps = next((lane.bars for lane in lanes if lane.kind == "steps"), None)
    whole = min(lane.bars[0].start for lane in lanes), max(lane.bars[-1].end for lane in lanes)
    start, end = during or (middle_steps(steps) if steps else whole)
    cut = [replace(lane, bars=_between(lane.bars, start, end)) for lane in lanes]
    # Of each kind the busiest lane is kept before the second of any other, so many workers hide no GPU.
    places: dict[int, int] = {}
    for kind in {lane.kind for lane in cut}:
        alike = [number for number, lane in enumerate(cut) if lane.kind == kind and lane.bars]
        alike.sort(key=lambda number: -sum(bar.seconds for bar in cut[number].bars))
        places |= {number: place for place, number in enumerate(alike)}
    kept = sorted(places, key=lambda number: (places[number], number))[:MOST_LANES]
    return tuple(cut[number] for number in sorted(kept))


def _between(bars: Sequence[Bar], start: float, end: float) -> tuple[Bar, ...]:
    inside = [
        (left - start, right - start, bar)
        for bar in bars
        if (left := max(bar.start, start)) < (right := min(bar.start + bar.seconds, end))
    ]
    if len(inside) > MOST_BARS:
        inside = list(_coarser(inside, (end - start) / MOST_BARS))
    return tuple(
        Bar(round(left, 9), round(right - left, 9), shortened(bar.label), bar.activity)
        for left, right, bar in inside
    )


def _coarser(parts: Iterable[tuple[float, float, Bar]], width: float) -> Iterator[tuple[float, float, Bar]]:
    """Each column of this width gets one bar, as long as its bars together, named after the longest."""
    columns: dict[int, list[tuple[float, Bar]]] = defaultdict(list)
    for left, right, bar in parts:
        for number in range(int(left / width), min(int(right / width) + 1, MOST_BARS)):
            columns[number].append((min(right, (number + 1) * width) - max(left, number * width), bar))
    drawn: list[tuple[float, float, Bar]] = []
    for number, inside in sorted(columns.items()):
        bar = max(inside, key=lambda part: part[0])[1]
        if len(inside) > 1:
            totals: dict[Activity, float] = defaultdict(float)
            for seconds, other in inside:
                totals[other.activity] += seconds
            activity = max(totals, key=totals.__getitem__)
            bar = max(inside, key=lambda part: (part[1].activity == activity, part[0]))[1]
            bar = replace(bar, label=f"{shortened(bar.label, MOST_LETTERS - 11)} and others")
        if (filled := min(width, sum(seconds for seconds, _ in inside))) > 0:
            drawn.append((number * width, number * width + filled, bar))
    for _, group in groupby(drawn, key=lambda part: id(part[2])):
        same = list(group)
        yield same[0][0], same[-1][1], same[0][2]


def shortened(name: str, letters: int = MOST_LETTERS) -> str:
    return name if len(name) <= letters else name[: letters - 1] + "…"
