"""Views of `tune`."""

from __future__ import annotations

import plotly.graph_objects as go

from labkit.tuning import Tuning
from labkit.tuning.programs.result import ProgramComparison, ProgramTuning
from labkit.views.base import figure, html, render
from labkit.views.charts import speedups, with_warning


@html.register
def _html(result: Tuning) -> str:
    lengths = {trial.name: 1 / trial.speedup.estimate for trial in result.timed if trial.speedup}
    return render("tuning.html", result=result, lengths=lengths, longest=max([1, *lengths.values()]))


@figure.register
def _figure(result: Tuning) -> go.Figure:
    gains = {trial.name: trial.speedup for trial in result.timed or [result.baseline] if trial.speedup}
    if result.confirmation:
        gains["the best, in a fresh race"] = result.confirmation
    chart = speedups(
        gains,
        title=f"Remedies for {result.name}: right of the dotted line is faster",
        x_title="speedup of one step, with its 95% interval",
        device=result.device,
    )
    return with_warning(chart, result.disturbed)


@html.register
def _html_of_a_program(result: ProgramTuning) -> str:
    return render("program_tuning.html", result=result)


@html.register
def _html_of_two_programs(result: ProgramComparison) -> str:
    return render("program_comparison.html", result=result)


@figure.register
def _figure_of_a_race(result: ProgramTuning | ProgramComparison) -> go.Figure:
    chart = speedups(
        {result.name: result.speedup},
        title="Right of the dotted line is faster",
        x_title="speedup of one step, with its 95% interval",
        device=result.device,
    )
    return with_warning(chart, result.disturbed)
