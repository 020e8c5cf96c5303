"""Views of `compare` and `sweep`."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import plotly.graph_objects as go

from labkit.timing import Comparison, Sweep
from labkit.units import time_unit
from labkit.views.base import figure, html, render
from labkit.views.charts import add_line, bars, label, log_axis, new_figure, with_warning
from labkit.views.colours import colours_for

NOISY = 0.25  # `labkit slides` warns of an undecided race whose interval reaches further than this


def _drawable(centre: float, low: float, high: float) -> tuple[float, float, float]:
    """An interrupted run may have no interval."""
    return (centre, centre, centre) if math.isinf(high) else (centre, low, high)


def _time(result: Comparison, name: str) -> tuple[float, float, float]:
    return _drawable(*result.seconds_interval(name))


def _speedup(result: Comparison, name: str) -> tuple[float, float, float]:
    speedup = result.speedup(name)
    return _drawable(speedup.estimate, speedup.low, speedup.high)


def _why_apart(result: Comparison) -> str:
    """Words for when a reader who divides two times would not get the speedup beside them."""
    base = result.seconds(result.baseline)
    if all(abs(base / result.seconds(n) / result.speedup(n).estimate - 1) <= 0.02 for n in result.names):
        return ""
    return "A speedup is taken round by round, which cancels noise, so it is not the ratio of the times."


@html.register
def _comparison_html(result: Comparison) -> str:
    slowest = max(map(result.seconds, result.names))
    undecided = [name for name in result.names if result.verdict(name) == "unresolved"]
    too_wide = [name for name in undecided if not result.speedup(name).within(NOISY)]
    return render(
        "comparison.html", result=result, slowest=slowest, why_apart=_why_apart(result), too_wide=too_wide
    )


@html.register
def _sweep_html(result: Sweep) -> str:
    return render("sweep.html", result=result)


@figure.register
def _comparison_figure(result: Comparison) -> go.Figure:
    """Bars of time, as in the table. Each name has its speedup written under it."""
    slowest = max(map(result.seconds, result.names))
    unit, size = time_unit(slowest)
    times = {name: [end / size for end in _time(result, name)] for name in result.names}
    chart = bars(
        {name: time[0] for name, time in times.items()},
        title=(result.title or "Time of each variant") + " (interrupted)" * result.interrupted,
        x_title=f"time of one call ({unit}, 95% interval): shorter is faster",
        spread={name: (time[1], time[2]) for name, time in times.items()},
        device=result.device,
    )
    if why := _why_apart(result):
        chart.layout.title.subtitle.text += f". {why}"
    gains = {name: f"speedup {result.speedup(name)}" for name in result.names} | {result.baseline: "baseline"}
    ticks = [
        f"<b>{label(name)}</b><br>{', '.join(filter(None, [gain, result.remark(name)]))}"
        for name, gain in gains.items()
    ]
    chart.update_yaxes(tickvals=list(map(label, result.names)), ticktext=ticks)
    return with_warning(chart.update_layout(height=150 + 48 * len(result.names)), result.disturbed)


@figure.register
def _sweep_figure(result: Sweep) -> go.Figure:
    title = (
        result.title or f"Time of one call against {result.parameter}"
    ) + " (interrupted)" * result.interrupted
    chart, colours = (
        new_figure(title, result.parameter, "time of one call", height=420, device=result.device),
        colours_for(result.names),
    )
    numeric = all(isinstance(value, Real) for value in result.values)
    xs: list[Any] = [value if numeric else label(value) for value in result.values]
    racing = len(result.names) > 1
    for name in result.names:
        x, races = zip(
            *((v, c) for v, c in zip(xs, result.comparisons, strict=True) if name in c.names), strict=True
        )
        times, low, high = zip(*(_time(race, name) for race in races), strict=True)
        add_line(chart, name, x, times, colours[name], (low, high))
        if racing:
            ratios, low, high = zip(*(_speedup(race, name) for race in races), strict=True)
            add_line(
                chart, name, x, ratios, colours[name], (low, high), xaxis="x2", yaxis="y2", showlegend=False
            )
    spread_out = numeric and min(xs) > 0 and max(xs) / min(xs) > 16
    x_axis = {"title": label(result.parameter), **(log_axis(xs) if spread_out else {})}
    seconds = [race.seconds(name) for race in result.comparisons for name in race.names]
    chart.update_layout(
        xaxis={**x_axis, "domain": [0, 0.45 if racing else 1]},
        yaxis={**log_axis(seconds), "tickformat": "~s", "ticksuffix": "s"},
        legend={"orientation": "h", "y": -0.22},
    )
    with_warning(chart, result.disturbed)
    if not racing:
        return chart
    every = [race.speedup(name).estimate for race in result.comparisons for name in race.names]
    scale = log_axis(every) if max(every) / min(every) > 20 else {"range": [0, 1.3 * max(every)]}
    return chart.update_layout(
        xaxis2={**x_axis, "domain": [0.57, 1], "anchor": "y2"},
        yaxis2={
            **scale,
            "title": label(f"speedup over {result.names[0]}"),
            "ticksuffix": "×",
            "anchor": "x2",
        },
    )
