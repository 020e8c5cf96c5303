"""Steps that get slower as the run goes on, and what piles up in them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from labkit.diagnosis.findings.case import Case
from labkit.diagnosis.findings.remainder import where_the_time_is
from labkit.diagnosis.operators import does_the_learning
from labkit.diagnosis.result import Finding
from labkit.units import format_seconds, plural


def _piling_hooks(case: Case) -> str:
    """A sentence on the module or tensor that had more hooks at each look, or ""."""
    looks = case.recording.holdings
    for owner, count in looks[-1].hooks.most_common(1) if len(looks) > 1 else ():
        if all(a.hooks[owner] < b.hooks[owner] for a, b in itertools.pairwise(looks)):
            return (
                f"`{owner}` had {plural(looks[0].hooks[owner], 'hook')} after step {looks[0].step} and "
                f"{count:,} after step {looks[-1].step:,}, and each of them runs in every step."
            )
    return ""


def slowing_steps(case: Case) -> Iterator[Finding]:
    slowdown, hooks = case.slowdown, _piling_hooks(case)
    line = slowdown.cause() if slowdown else None
    costs = case.where(lambda cost: cost.line == line)
    pace = ""
    if slowdown:
        first, last = map(format_seconds, (slowdown.first, slowdown.last))
        pace = f"A step takes {first} in the first third of the run, and {last} in the last. "
    adding = case.lines_matching(r".*\.register_(\w+_)?hook\(.*")
    if hooks and (adding or line):
        finding = case.claim(
            costs,
            "hooks pile up",
            adding[0] if adding else costs[0].line,
            pace + hooks,
            "Register the hook once, before the loop. Or keep the handle that registering returns, and call "
            "its `.remove()`.",
        )
        yield finding if costs else replace(finding, share=None)
    elif (
        slowdown
        and line
        and costs
        and not any(c.place.in_layer or does_the_learning(c.operator) for c in costs)
    ):
        before, after = map(format_seconds, slowdown.by_line[line])
        names = case.sources.names_on(line)
        piles = [f"`{g.variable}`" for g in case.growth if g.variable.rpartition(".")[2] in names]
        yield case.claim(
            costs,
            "steps slow down",
            line,
            f"{pace}This line goes from {before} to {after}. {where_the_time_is(costs)}",
            f"It works on {piles[0] if piles else 'something'} that grows with every step. Keep a running "
            "result in its place, or only the latest items.",
        )
