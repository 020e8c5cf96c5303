"""Views of `xray` and `ceilings`: five bands and a verdict, and the roofline."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping

import plotly.graph_objects as go

from labkit.layers import Ceilings, XRay
from labkit.layers.result import LAYERS, MOST_LISTED, MOST_ROWS, Bound, Verdict
from labkit.machine.ceilings import best_of, format_rate
from labkit.units import format_bytes, three_digits
from labkit.views.base import figure, html, render
from labkit.views.charts import label, new_figure, with_warning
from labkit.views.colours import INK, colours_for, translucent

BOUND_COLOURS: dict[Bound, str] = {"overhead": "#8f7ee7", "memory": "#e69f00", "compute": "#009e73"}
_SYMBOLS: dict[Verdict, str] = {
    "overhead": "diamond",
    "memory": "square",
    "compute": "circle",
    "unresolved": "x",
}
_MOST_POINTS = 12


@html.register
def _html(result: XRay) -> str:
    by_name: Counter[tuple[str, str]] = Counter()
    for kernel in result.backend.kernels:
        by_name[kernel.name, kernel.library] += round(kernel.seconds * 1e9)
    return render(
        "xray.html",
        result=result,
        layers=LAYERS,
        slowest=[(*key, ns / 1e9) for key, ns in by_name.most_common(3)],
        kernels=list(zip(result.backend.kernels, result.diagnosis.bounds, strict=True)),
        colours=BOUND_COLOURS,
        most_rows=MOST_ROWS,
        most_listed=MOST_LISTED,
        rate=format_rate,
        digits=three_digits,
    )


@html.register
def _ceilings_html(result: Ceilings) -> str:
    return render("ceilings.html", result=result)


def _roofs(title: str, ceilings: Ceilings, intensities: list[float]) -> go.Figure:
    low, high = min([0.05, *intensities]) / 2, max([4 * ceilings.ridge, 64, *intensities]) * 2.5
    chart = new_figure(
        title, "arithmetic intensity (FLOP per byte)", "speed (GFLOP/s)", height=440, device=ceilings.device
    )
    peak = ceilings.flops_per_s
    for name, bandwidth, dash in (
        ("cache", ceilings.cache_bytes_per_s, "dot"),
        ("main memory", ceilings.bytes_per_s, "solid"),
    ):
        xs = [low, max(low, peak / bandwidth), high]
        chart.add_scatter(
            x=xs,
            y=[min(peak, x * bandwidth) / 1e9 for x in xs],
            name=f"{name} roof, {format_rate(bandwidth, 'B/s')}",
            mode="lines",
            line={"color": INK, "width": 2.2, "dash": dash},
            fill="tozeroy" if dash == "solid" else None,
            fillcolor=translucent(INK, 0.08),
            hovertemplate="%{x:.3~g} FLOP/B, %{y:.3~g} GFLOP/s",
        )
    chart.add_annotation(
        x=math.log10(high),  # on a logarithmic axis, an annotation is placed by its exponent
        y=math.log10(peak / 1e9),
        text=f"peak {format_rate(peak, 'FLOP/s')}",
        xanchor="right",
        yanchor="bottom",
        showarrow=False,
    )
    chart.add_annotation(
        x=math.log10(ceilings.ridge),
        y=math.log10(peak / 1e9),
        text="ridge",
        yanchor="bottom",
        showarrow=False,
    )
    axis = {"type": "log", "dtick": 1, "tickformat": ",~g"}
    return chart.update_xaxes(**axis).update_yaxes(**axis)


@figure.register
def _ceilings_figure(result: Ceilings) -> go.Figure:
    return with_warning(_roofs(result.title, result, []), result.cause)


@figure.register
def _figure(result: XRay) -> go.Figure:
    """Each of the slowest kernels, sized by its time, and the call as a whole."""
    pairs = zip(result.backend.kernels, result.diagnosis.bounds, strict=True)
    shown = [(kernel, bound) for kernel, bound in pairs if kernel.intensity][:_MOST_POINTS]
    whole = [result.hardware.intensity] if result.hardware.intensity else []
    title = f"Roofline of {result.name}" + ("" if whole else ": no FLOPs were counted, so there is no point")
    chart = _roofs(title, result.hardware.ceilings, [*whole, *(kernel.intensity for kernel, _ in shown)])
    for bound, colour in BOUND_COLOURS.items():
        if kernels := [kernel for kernel, its in shown if its == bound]:
            chart.add_scatter(
                x=[kernel.intensity for kernel in kernels],
                y=[kernel.flops / kernel.seconds / 1e9 for kernel in kernels],
                text=[label(f"{kernel.name} {kernel.shapes}") for kernel in kernels],
                name=f"{bound}-bound kernels",
                mode="markers",
                marker={
                    "color": colour,
                    "symbol": _SYMBOLS[bound],
                    "size": [7 + 20 * (kernel.seconds / result.backend.seconds) ** 0.5 for kernel in kernels],
                },
                hovertemplate="%{text}<br>%{x:.3~g} FLOP/B, %{y:.3~g} GFLOP/s<extra></extra>",
            )
    if whole:
        _add_call(chart, "the whole call", result, "#2b83c6", "star")
    return with_warning(chart, result.disturbed)


def _add_call(chart: go.Figure, name: str, result: XRay, colour: str, symbol: str) -> None:
    """The bar spans the middle half of the timed calls."""
    speeds = sorted(result.hardware.flops / seconds / 1e9 for seconds in result.samples)
    low, middle, high = speeds[len(speeds) // 4], result.flops_per_s / 1e9, speeds[3 * len(speeds) // 4]
    chart.add_scatter(
        x=[result.hardware.intensity],
        y=[middle],
        name=label(name),
        mode="markers",
        marker={"color": colour, "symbol": symbol, "size": 12},
        error_y={"array": [high - middle], "arrayminus": [middle - low], "color": colour, "thickness": 1.2},
        hovertemplate=f"%{{x:.3~g}} FLOP/B, %{{y:.3~g}} GFLOP/s<br>{result.verdict_text}, "
        f"working set {format_bytes(result.hardware.working_set)}",
    )


def roofline(pictures: Mapping[str, XRay], title: str = "This machine's roofline") -> go.Figure:
    """Several calls under one roof, a point for each."""
    # Ceilings from a busy moment are measured again, so one machine can have several.
    roofs = [picture.hardware.ceilings for picture in pictures.values()]
    if len(kinds := {(roof.device, roof.dtype, roof.threads) for roof in roofs}) != 1:
        raise ValueError(
            "A roofline needs one or more xray results, all taken with the same device, dtype and threads. "
            f"These have {len(kinds)} different sets of ceilings."
        )
    if blank := [name for name, picture in pictures.items() if not picture.hardware.intensity]:
        raise ValueError(f"No FLOPs were counted in {blank}, so they have no place on it. Leave them out.")
    chart = _roofs(
        title, functools.reduce(best_of, roofs), [picture.hardware.intensity for picture in pictures.values()]
    )
    for name, colour in colours_for(pictures).items():
        _add_call(chart, name, pictures[name], colour, _SYMBOLS[pictures[name].verdict])
    return with_warning(chart, next((ray.disturbed for ray in pictures.values() if ray.disturbed), ""))


def points_on_the_roofline(
    points: Mapping[str, tuple[float, float, float]],
    ceilings: Ceilings,
    title: str = "This machine's roofline",
) -> go.Figure:
    """For code that `xray` cannot see into. Each name has its FLOPs, its bytes and its seconds."""
    chart = _roofs(title, ceilings, [flops / moved for flops, moved, _ in points.values()])
    colours = colours_for(points)
    for name, (flops, moved, seconds) in points.items():
        chart.add_scatter(
            x=[flops / moved],
            y=[flops / seconds / 1e9],
            name=label(name),
            mode="markers",
            marker={"color": colours[name], "size": 12},
            hovertemplate="%{x:.3~g} FLOP/B, %{y:.3~g} GFLOP/s",
        )
    return with_warning(chart, ceilings.cause)
