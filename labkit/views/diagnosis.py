"""Views of `diagnose` and `side_by_side`."""

from __future__ import annotations

from statistics import median
from typing import NamedTuple

import plotly.graph_objects as go

from labkit.diagnosis.account import Part
from labkit.diagnosis.pairs import SideBySide
from labkit.diagnosis.result import PHASE_NAMES, PHASES, DiagnosedRun, Span
from labkit.units import format_seconds, time_unit
from labkit.views.base import figure, html, render
from labkit.views.charts import label, new_figure, with_warning
from labkit.views.lanes import ACTIVITY_COLOURS, drawing_of
from labkit.views.memory import KIND_COLOURS

PHASE_COLOURS = {phase: ACTIVITY_COLOURS[phase] for phase in PHASES}
PART_COLOURS: dict[Part, str] = {
    "at the roof": "#009e73",
    "kernels below their roof": "#e69f00",
    "small operators": "#2b83c6",
    "Python": "#8f7ee7",
    "data": "#d55e00",
    "waiting": "#cc79a7",
    "other steps' work": "#8b939c",
}


class Column(NamedTuple):
    """A bar of the small timeline. Heights are percentages of the tallest that fits."""

    span: Span
    title: str
    heights: dict[str, float]


def _ceiling(run: DiagnosedRun) -> float:
    """A first step that compiles would flatten all the others, so the axis ends above the counted ones."""
    counted = [span.seconds for span in run.timeline if span.counted] or [s.seconds for s in run.timeline]
    return min(max(span.seconds for span in run.timeline), max(*counted, 1.6 * median(counted))) or 1


def _steps(span: Span) -> str:
    last = span.first_step + span.steps - 1
    return f"step {last:,}" if span.steps == 1 else f"steps {span.first_step:,} to {last:,}"


@html.register
def _html(result: DiagnosedRun) -> str:
    ceiling = _ceiling(result) if result.timeline else 1
    columns = [
        Column(
            span,
            f"{_steps(span)}: {format_seconds(span.seconds)}",
            {
                phase: 100 * seconds / max(ceiling, span.seconds)
                for phase, seconds in span.phases.items()
                if seconds
            },
        )
        for span in result.timeline
    ]
    return render(
        "diagnosis.html",
        result=result,
        columns=columns,
        ceiling=ceiling,
        phase_names=PHASE_NAMES,
        phase_colours=PHASE_COLOURS,
        part_colours=PART_COLOURS,
        kind_colours=KIND_COLOURS,
        activity_colours=ACTIVITY_COLOURS,
        drawing=drawing_of(result.lanes),
    )


@html.register
def _pair_html(result: SideBySide) -> str:
    return render("side_by_side.html", result=result)


def _phase_bars(runs: dict[str, DiagnosedRun], title: str) -> go.Figure:
    totals = {name: run.step_seconds or run.seconds for name, run in runs.items()}
    unit, size = time_unit(max(totals.values()))
    machines = " and ".join(dict.fromkeys(run.machine for run in runs.values()))
    chart = new_figure(title, f"time ({unit})", height=190 + 50 * len(runs), device=machines)
    for phase, name in PHASE_NAMES.items():
        lengths = [run.shares[phase] * totals[key] / size for key, run in runs.items()]
        chart.add_bar(
            name=name, x=lengths, y=list(map(label, runs)), orientation="h", marker_color=PHASE_COLOURS[phase]
        )
    with_warning(chart, next((run.disturbed for run in runs.values() if run.disturbed), ""))
    return chart.update_layout(barmode="stack", legend_traceorder="normal").update_yaxes(
        autorange="reversed", type="category"
    )


@figure.register
def _figure(result: DiagnosedRun) -> go.Figure:
    if not (spans := result.timeline):
        return _phase_bars({result.name: result}, f"Where the time of {result.name} goes")
    unit, size = time_unit(ceiling := _ceiling(result))
    title = (
        f"Each step of {result.name}, by phase{'' if result.is_trace else ' (pale: warm-up or inspected)'}"
    )
    chart = new_figure(title, "step (count)", f"time of a step ({unit})", device=result.machine)
    for phase, name in PHASE_NAMES.items():
        chart.add_bar(
            name=name,
            x=[span.first_step + (span.steps - 1) / 2 for span in spans],
            y=[span.phases[phase] / size for span in spans],
            width=[0.9 * span.steps for span in spans],
            customdata=list(map(_steps, spans)),
            marker={
                "color": PHASE_COLOURS[phase],
                "opacity": [1 if span.counted else 0.35 for span in spans],
                "line_width": 0,
            },
            hovertemplate=f"%{{customdata}}: %{{y:.3~g}} {unit}<extra>{name}</extra>",
        )
    chart.update_layout(barmode="stack").update_yaxes(range=[0, 1.03 * ceiling / size])
    return with_warning(chart, result.disturbed)


@figure.register
def _pair_figure(result: SideBySide) -> go.Figure:
    return _phase_bars(
        {"before": result.before, "after": result.after}, "A step by phase, in two different runs"
    )
