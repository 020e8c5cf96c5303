"""A thread of the program's own that holds the loop up."""

from __future__ import annotations

from collections.abc import Iterator

from labkit.diagnosis.findings.case import Case, costliest, grouped
from labkit.diagnosis.findings.remainder import where_the_time_is
from labkit.diagnosis.result import Finding
from labkit.units import format_share


def busy_thread(case: Case) -> Iterator[Finding]:
    for name, costs in grouped(case.where(lambda c: c.holds_the_gil), lambda c: c.elsewhere).items():
        yield case.claim(
            costs,
            "busy thread",
            costliest(costs, lambda c: c.line),
            f"The thread `{name}` runs this line, and meanwhile the loop stands still for "
            f"{format_share(case.share(costs))} of its time: only one thread can run Python at a time, and "
            f"threads share the cores. {where_the_time_is(costs)}",
            "Move that work to another process, as DataLoader workers do. Or let a few large NumPy or torch "
            "calls do it in place of Python.",
        )
