"""Which rank the others wait for. Only durations are compared, since the clocks of two machines differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from labkit.diagnosis.findings.lessons import lesson_on
from labkit.diagnosis.gpu.account import Account, is_collective
from labkit.diagnosis.gpu.track import Track
from labkit.diagnosis.result import NO_LINE, PHASE_NAMES, WORTH_TELLING, DiagnosedRun, Finding
from labkit.diagnosis.usage import Rank
from labkit.units import format_seconds, plural

#: The seconds of each collective, in order, by its step and its name.
Collectives = dict[tuple[str, str], list[float]]
CLEAR_LEAD = 2  # a rank that is waited for so many times longer than it waits is the slow one


class Member(NamedTuple):
    rank: int
    run: DiagnosedRun
    collectives: Collectives


def collectives_of(account: Account) -> Collectives:
    """The kernels of NCCL and its like. Without any, the host's ranges of Gloo, which last to the end."""
    steps = Track.of_parts(((step.start, step.end, step.name) for step in account.trace.steps), "")
    found: Collectives = defaultdict(list)
    for kernel in account.kernels:
        if is_collective(kernel.name):
            step = steps.at((kernel.launch or kernel).start)
            found[step, kernel.name].append((kernel.end - kernel.start) / 1e9)
    if not found:
        for span in sorted(account.host.ranges["communication"], key=attrgetter("start")):
            if span.name.startswith("gloo:"):
                found[steps.at(span.start), span.name].append((span.end - span.start) / 1e9)
    return dict(found)


def compared(members: Sequence[Member]) -> tuple[Rank, ...]:
    """Collectives are paired in their order, wherever all ranks have equally many of one name in a step."""
    last, waited, delayed = ([0.0] * len(members) for _ in range(3))
    for key in members[0].collectives:
        series = [member.collectives.get(key, []) for member in members]
        for times in zip(*series, strict=True) if len(set(map(len, series))) == 1 else ():
            least = min(times)
            last[times.index(least)] += 1
            delayed[times.index(least)] += sum(time - least for time in times) / (len(times) - 1)
            waited = [earlier + time - least for earlier, time in zip(waited, times, strict=True)]
    return tuple(
        Rank(
            rank,
            run.name,
            run.step_seconds,
            run.gpu.busy if run.gpu else None,
            int(sum(last)),
            int(count),
            *times,
        )
        for (rank, run, _), count, *times in zip(members, last, waited, delayed, strict=True)
    )


def straggler_finding(late: Rank, members: Sequence[Member]) -> Finding | None:
    """None if the others lose little to it. Ranks that take turns at being late are told so."""
    (own,) = (member.run for member in members if member.rank == late.rank)
    share = min(1.0, late.delayed_seconds / ((own.gpu.traced_seconds if own.gpu else own.seconds) or 1))
    if share < WORTH_TELLING / 2:
        return None
    evidence = (
        f"Rank {late.rank} comes last to {late.came_last:,} of {plural(late.collectives, 'collective')}, and "
        f"another rank waits {format_seconds(late.delayed_seconds)} for it."
    )
    if late.delayed_seconds < CLEAR_LEAD * late.waited_seconds:
        evidence += f" It also waits {format_seconds(late.waited_seconds)} itself, so the ranks take turns."
        fix = "Even out the work that the ranks get in each step, such as the lengths of their samples."
    else:
        others = [member.run for member in members if member.rank != late.rank]
        extra = {p: t - sum(run.phases[p] for run in others) / len(others) for p, t in own.phases.items()}
        phase = max(extra, key=extra.__getitem__)
        if 2 * extra[phase] >= late.delayed_seconds:
            evidence += (
                f" Its host takes {format_seconds(extra[phase])} more than theirs for {PHASE_NAMES[phase]}."
            )
        fix = (
            f"Give rank {late.rank} no more work than the others, in data, logging or saving. If its work is "
            "the same, look at its card and its machine."
        )
    return Finding(
        "straggler", NO_LINE, share, evidence, fix, lesson_on("communication"), f"rank {late.rank}"
    )
