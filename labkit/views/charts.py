"""The look that all figures share, and the plain charts that lessons draw.

A bar always shows a cost, such as time or bytes, so shorter is better. A speedup is a dot on a line.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import plotly.graph_objects as go

from labkit.machine.load import distrust
from labkit.timing import Speedup
from labkit.units import format_ratio
from labkit.views.base import measured_on
from labkit.views.colours import INK, PALETTE, colours_for, translucent

GRID = "rgba(128,136,146,0.22)"
WARNING, _WARNING_HEIGHT = "#d99400", 50
_AXIS = {
    "gridcolor": GRID,
    "zerolinecolor": GRID,
    "linecolor": GRID,
    "automargin": True,
    "exponentformat": "SI",
    "title": {"standoff": 10},
}
_TEMPLATE = go.layout.Template(
    layout={
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"family": "system-ui, -apple-system, 'Segoe UI', sans-serif", "size": 13, "color": INK},
        "title": {"x": 0.01, "xanchor": "left", "font": {"size": 16}},
        "margin": {"l": 60, "r": 24, "t": 52, "b": 52},
        "modebar": {"bgcolor": "rgba(0,0,0,0)", "color": INK, "activecolor": PALETTE[0]},
        "hoverlabel": {"namelength": -1},
        "xaxis": _AXIS,
        "yaxis": {**_AXIS, "ticklabelstandoff": 6},
    }
)

WIDEST = 1.5  # an axis ends this far beyond the estimates, so one wide interval cannot squeeze the rest

Band = tuple[Sequence[float], Sequence[float]]


def label(text: object) -> str:
    """Plotly reads tags and dollar signs in labels, so the user's text goes through here."""
    return escape(str(text), quote=False).replace("$", "&#36;")


def new_figure(
    title: str, x_title: str = "", y_title: str = "", *, height: int = 380, device: object = None
) -> go.Figure:
    titles = {"title_text": label(title), "xaxis_title": label(x_title), "yaxis_title": label(y_title)}
    # The toolbar's button of this name would upload the chart.
    layout = {"template": _TEMPLATE, "height": height, "modebar": {"remove": ["sendChartToCloud"]}}
    chart = go.Figure(layout=layout).update_layout(**titles)
    if device is not None:
        chart.update_layout(title_subtitle_text=label(measured_on(device)), margin_t=72, height=height + 20)
    return chart


def with_warning(chart: go.Figure, cause: str) -> go.Figure:
    """Put the warning about load above the plot, if there is a cause. `meta` marks the figure for decks."""
    if not cause:
        return chart
    chart.add_annotation(
        text=label(distrust(cause)).replace(". ", ".<br>", 1),
        align="left",
        bgcolor=translucent(WARNING, 0.14),
        bordercolor=WARNING,
        borderpad=4,
        showarrow=False,
        x=0,
        y=1,
        xref="paper",
        yref="paper",
        xanchor="left",
        yanchor="bottom",
        yshift=6,
    )
    top = chart.layout.margin.t or _TEMPLATE.layout.margin.t
    return chart.update_layout(
        meta={"noisy": cause},
        height=chart.layout.height + _WARNING_HEIGHT,
        margin_t=top + _WARNING_HEIGHT,
        title={"y": 1, "yanchor": "top", "pad": {"t": 22}},
    )


def log_axis(values: Sequence[float]) -> dict[str, Any]:
    """Axis settings whose ticks are whole numbers at any range, not plotly's lone digits."""
    positive = [value for value in values if 0 < value < float("inf")] or [1]
    span = max(positive) / min(positive)
    if span > 300:
        return {"type": "log", "dtick": 1}
    # Left alone, plotly labels all nine digits of a decade, which overlap, and only one with its unit.
    decades = range(math.floor(math.log10(min(positive))) - 1, math.ceil(math.log10(max(positive))) + 1)
    ticks = [
        digit * 10.0**decade for decade in decades for digit in ((1, 2, 5) if span > 4 else range(1, 10))
    ]
    tick_format = "~g" if 1e-3 < min(positive) < 1e3 else "~s"
    return {"type": "log", "tickvals": ticks, "tickformat": tick_format}


def add_line(
    chart: go.Figure,
    name: str,
    x: Sequence[Any],
    y: Sequence[float],
    colour: str,
    band: Band | None,
    **trace: Any,
) -> None:
    """A line with markers, over its band of uncertainty."""
    axes = {key: trace[key] for key in ("xaxis", "yaxis") if key in trace}
    if band is not None:
        chart.add_scatter(
            x=[*x, *x[::-1]],
            y=[*band[0], *band[1][::-1]],
            fill="toself",
            fillcolor=translucent(colour, 0.18),
            mode="none",
            hoverinfo="skip",
            showlegend=False,
            legendgroup=label(name),
            **axes,
        )
    mode = "lines+markers" if len(x) <= 40 else "lines"
    line = {"color": colour, "width": 2.2}
    chart.add_scatter(x=x, y=y, name=label(name), legendgroup=label(name), mode=mode, line=line, **trace)


def lines(
    series: Mapping[str, Sequence[float]],
    *,
    x: Sequence[Any] | None = None,
    title: str,
    x_title: str,
    y_title: str,
    log_x: bool = False,
    log_y: bool = False,
    spread: Mapping[str, Band] | None = None,
    device: object = None,
) -> go.Figure:
    """One line for each name. `spread` maps a name to its (lows, highs). `x` defaults to 1, 2, 3..."""
    chart, colours = new_figure(title, x_title, y_title, device=device), colours_for(series)
    steps = range(1, max(map(len, series.values()), default=0) + 1)
    xs: list[Any] = [label(v) if isinstance(v, str) else v for v in (steps if x is None else x)]
    for name, ys in series.items():
        add_line(chart, name, xs[: len(ys)], list(ys), colours[name], (spread or {}).get(name))
    if log_x:
        chart.update_xaxes(**log_axis(xs))
    if log_y:
        chart.update_yaxes(**log_axis([y for ys in series.values() for y in ys]))
    else:
        chart.update_yaxes(rangemode="tozero")
    return chart.update_layout(showlegend=len(series) > 1)


def error_bars(centres: Sequence[float], bounds: Sequence[tuple[float, float]]) -> dict[str, Any]:
    return {
        "array": [high - centre for centre, (_, high) in zip(centres, bounds, strict=True)],
        "arrayminus": [centre - low for centre, (low, _) in zip(centres, bounds, strict=True)],
        "color": INK,
        "thickness": 1.5,
    }


def bars(
    values: Mapping[str, float],
    *,
    title: str,
    x_title: str,
    spread: Mapping[str, tuple[float, float]] | None = None,
    device: object = None,
) -> go.Figure:
    """One horizontal bar for each name's cost. `spread` maps a name to its (low, high)."""
    chart, colours = (
        new_figure(title, x_title, height=130 + 36 * len(values), device=device),
        colours_for(values),
    )
    lengths = list(values.values())
    bounds = spread and [spread.get(name, (value, value)) for name, value in values.items()]
    chart.add_bar(
        x=lengths,
        y=list(map(label, values)),
        orientation="h",
        marker_color=[colours[name] for name in values],
        error_x=error_bars(lengths, bounds) if bounds else None,
        hovertemplate="%{y}: %{x:.3~g}<extra></extra>",
    )
    if bounds and max(high for _, high in bounds) > (reach := WIDEST * max(lengths)):
        chart.update_xaxes(range=[0, reach])
    return chart.update_yaxes(autorange="reversed", type="category").update_layout(bargap=0.35)


def speedups(gains: Mapping[str, Speedup], *, title: str, x_title: str, device: object = None) -> go.Figure:
    """A dot for each name's speedup, with its interval, beside a dotted line at 1."""
    chart = new_figure(title, x_title, height=130 + 46 * len(gains), device=device)
    colours, centres = colours_for(gains), [gain.estimate for gain in gains.values()]
    left, right = min(1, *centres) / WIDEST, max(1, *centres) * WIDEST
    bounds = [(max(gain.low, left / 100), min(gain.high, right * 100)) for gain in gains.values()]  # finite
    chart.add_scatter(
        x=centres,
        y=list(map(label, gains)),
        text=list(map(format_ratio, centres)),
        customdata=list(map(str, gains.values())),
        mode="markers+text",
        textposition="top center",
        cliponaxis=False,
        marker={"color": [colours[name] for name in gains], "size": 12},
        error_x=error_bars(centres, bounds),
        hovertemplate="%{y}: %{customdata}<extra></extra>",
    )
    lows, highs = zip(*bounds, strict=True)
    room = 1.04 if right < 10 * left else WIDEST
    ends = [max(left, min(1, *lows) / room), min(right, max(1, *highs) * room)]  # a wider interval runs off
    scale = (
        {**log_axis(ends), "range": list(map(math.log10, ends))}
        if ends[1] > 10 * ends[0]
        else {"range": ends}
    )
    chart.update_xaxes(**scale, ticksuffix="×").update_yaxes(type="category", range=[len(gains) - 0.5, -0.8])
    return chart.add_vline(1, line={"color": INK, "dash": "dot", "width": 1})
