"""The sentence that answers a lesson's question, from this run."""

from __future__ import annotations

import math

from labkit.course.cells.current import as_it_ran
from labkit.course.output import show
from labkit.timing import Comparison, Speedup
from labkit.units import format_ratio
from labkit.views.base import render


def speedup_in_words(gain: Speedup, name: str, over: str) -> str:
    """How `name` did against `over`. It claims no more than the interval does."""
    loss = Speedup(1 / gain.estimate, 1 / gain.high, 1 / gain.low if gain.low else math.inf)
    new, old = (f"`{variant.replace('`', '')}`" for variant in (name, over))
    faster, slower = (format_ratio(ratio.estimate) for ratio in (gain, loss))
    if gain.low < 1 < gain.high:
        unclear = f"No clear difference between {new} and {old}"
    else:  # the interval is on one side of 1, but within the margin that a verdict needs
        unclear = f"{new} may be a little {'faster' if gain.estimate > 1 else 'slower'} than {old}"
    return {
        "faster": f"{new} ran {faster} as fast as {old} (95% interval: {gain.interval}).",
        "slower": f"{new} took {slower} as long as {old} (95% interval: {loss.interval}).",
        "same": f"{new} and {old} took the same time, to within 2%.",
        "unresolved": f"{unclear}: the speedup could be {gain.interval}.",
    }[gain.verdict]


def in_words(race: Comparison, name: str, over: str | None = None) -> str:
    """The same for a variant of a race, against the baseline or against `over`."""
    return speedup_in_words(race.speedup(name, over), name, race.baseline if over is None else over)


def conclude(text: str) -> None:
    """Show a sentence as this run's answer. Text between backticks is set as code."""
    text = as_it_ran(text)
    show(render("conclusion.html", text=text), text)
