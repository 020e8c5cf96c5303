"""Views of `footprint` and `forecast`."""

from __future__ import annotations

from collections.abc import Mapping

import plotly.graph_objects as go

from labkit.memory import Footprint
from labkit.memory.result import KINDS
from labkit.units import format_bytes, text_table
from labkit.views.base import figure, html, measured_on, render
from labkit.views.charts import label, new_figure
from labkit.views.colours import PALETTE, translucent
from labkit.views.plain import View

KIND_COLOURS = dict(zip(KINDS, [*PALETTE[:5], "var(--lk-grey)"], strict=True))
_COLUMNS = 300  # of the small timeline. Each shows the highest level of its events, so no peak is lost


@html.register
def _html(result: Footprint) -> str:
    levels = [0, *(event.live_bytes for event in result.timeline)]
    width = -(-len(levels) // _COLUMNS)
    peak = result.peak_bytes or 1
    heights = [max(levels[i : i + width]) / peak for i in range(0, len(levels), width)]
    outline = "".join(f"V{100 - 96 * height:.1f}h1" for height in heights)
    return render(
        "footprint.html",
        result=result,
        allocated=result.allocated_bytes,
        outline=outline,
        columns=len(heights),
        kinds={kind: nbytes for kind, nbytes in result.at_high_water.items() if nbytes},
        colours=KIND_COLOURS,
    )


@figure.register
def _figure(result: Footprint) -> go.Figure:
    unit, size = ("MiB", 2**20) if result.peak_bytes >= 2**20 else ("KiB", 2**10)
    chart = new_figure(
        f"Tensor memory during {result.name}",
        "allocations and releases, in order (count)",
        f"live above the start ({unit})",
        device=result.device,
    )
    events = [
        label(f"{e.operator} {'takes' if e.nbytes > 0 else 'frees'} {format_bytes(abs(e.nbytes))}")
        for e in result.timeline
    ]
    return chart.add_scatter(
        y=[0, *(event.live_bytes / size for event in result.timeline), result.retained_bytes / size],
        text=["start", *events, "end"],
        mode="lines",
        line={"shape": "hv", "color": PALETTE[0]},
        fill="tozeroy",
        fillcolor=translucent(PALETTE[0], 0.18),
        hovertemplate=f"%{{text}}<br>%{{y:.3~f}} {unit} live<extra></extra>",
    )


def memory_bars(
    results: Mapping[str, Footprint], title: str = "", *, limit: int = 0, device: object = None
) -> View:
    """A bar for each footprint or forecast, divided by kind. `limit` draws a line, as for a card's memory."""
    marks = {name: result.high_water_bytes for name, result in results.items()}
    are_forecasts = all(result.is_forecast for result in results.values())
    markup = render(
        "memory_bars.html",
        title=title,
        results=results,
        limit=limit,
        widest=max(1, limit, *marks.values()),
        kinds=[kind for kind in KINDS if any(result.at_high_water.get(kind) for result in results.values())],
        colours=KIND_COLOURS,
        foot=f"Forecast for {device}" if are_forecasts and device else measured_on(device),
    )
    return View(markup, text_table([title, ""], [(name, format_bytes(mark)) for name, mark in marks.items()]))
