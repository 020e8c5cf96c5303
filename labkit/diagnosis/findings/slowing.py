"""Steps that get slower as the run goes on, and what piles up in them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from labkit.diagnosis.findings.case import Case
from labkit.diagnosis.findings.remainder import where_the_time_is
from labkit.diagnosis.operators import does_the_learning
from labkit.diagnosis.result import Finding
from labkit.recording.data import Hooks
from labkit.units import format_seconds, plural


def _pace(case: Case) -> str:
    if case.slowdown is None:
        return ""
    first, last = map(format_seconds, (case.slowdown.first, case.slowdown.last))
    return f"A step takes {first} in the first third of the run, and {last} in the last. "


def piling_hooks(case: Case) -> Iterator[Finding]:
    looks = case.recording.holdings
    most = max(looks[-1].hooks.items(), key=lambda item: item[1].number, default=None) if looks[1:] else None
    if most is None:
        return
    owner, hooks = most
    counts = [look.hooks.get(owner, Hooks()).number for look in looks]
    lines = [*case.lines_matching(r".*\.register_(\w+_)?hook\(.*"), *sorted(hooks.lines)]
    if lines and all(earlier < later for earlier, later in itertools.pairwise(counts)):
        costs = case.where(lambda cost: not hooks.lines.isdisjoint(cost.place.lines[-1:]))
        finding = case.claim(
            costs,
            "hooks pile up",
            lines[0],
            f"{_pace(case)}`{owner}` had {plural(counts[0], 'hook')} after step {looks[0].step} and "
            f"{counts[-1]:,} after step {looks[-1].step:,}, and each of them runs in every step.",
            "Register the hook once, before the loop. Or keep the handle that registering returns, and call "
            "its `.remove()`.",
        )
        yield finding if case.share(costs) else replace(finding, share=None)


def slowing_line(case: Case) -> Iterator[Finding]:
    """A model that slows down may be meant to, as with sequences that get longer. That gets only a note."""
    if case.slowdown is None or (line := case.slowdown.cause()) is None:
        return
    costs = case.where(lambda cost: cost.line == line)
    if costs and not any(cost.place.in_layer or does_the_learning(cost.operator) for cost in costs):
        before, after = map(format_seconds, case.slowdown.by_line[line])
        names = sorted(case.sources.names_on(line) - {""})
        piles = [f"`{name}`" for name in names if set(case.sources.lines_adding_to(case.files, name))]
        yield case.claim(
            costs,
            "steps slow down",
            line,
            f"{_pace(case)}This line goes from {before} to {after}. {where_the_time_is(costs)}",
            f"The program keeps adding to {piles[0]}, and this line reads it. Keep a running result in its "
            "place, or only the latest items."
            if piles
            else "Look for something that this line works on and that grows with every step.",
        )
