"""Shares the sampled time out among places, backward nodes and operators.

The samples say how long each place took. An inspection only says how that time divides, since its own
times are too long by the cost of watching.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from labkit.core.frames import Line
from labkit.diagnosis.dataflow import Remark
from labkit.diagnosis.evidence import Evidence, Spot, Use
from labkit.diagnosis.operators import is_heavy
from labkit.diagnosis.others import Others, Work
from labkit.diagnosis.places import ANOMALY_STACKS, AWAITING_THE_GIL, COMPILING, Place, Seen
from labkit.diagnosis.result import Phase
from labkit.recording.seconds import Seconds
from labkit.recording.sources import Sources

_APART = (COMPILING, ANOMALY_STACKS)  # never part of an operator's time or a backward node's
_READS_A_RESULT = re.compile(r"item|tolist|cpu|numpy|print|float|synchronize|format|log|__(repr|format)__")


@dataclass(frozen=True, eq=False)
class Cost:
    """Seconds of the steady state, in one operator at one place, or else outside the operators there."""

    place: Place  # for backward, the forward place that caused it
    phase: Phase
    seconds: float
    operator: str = ""
    called: str = ""  # outside operators: the library function that took longest
    call: str = ""  # or the compiled function that did, as the line spells it
    node: str = ""
    calls: float = 0.0  # in a step. Outside operators in backward, how often the node ran
    use: Use = field(default_factory=Use)
    remark: Remark | None = None
    inspected: bool = True
    is_recomputed: bool = False
    waits: bool = False  # the loop waits here for another thread or process
    elsewhere: str = ""  # the thread or worker that runs this line while the loop waits for it
    holds_the_gil: bool = False  # the loop did not ask to wait

    @property
    def line(self) -> Line:
        return self.place.line


@dataclass(frozen=True)
class Program:
    sources: Sources
    trains: bool
    has_model: bool
    step_seconds: float | None


def share_out(sampled: Seconds[Seen], others: Others, evidence: Evidence, program: Program) -> list[Cost]:
    costs: list[Cost] = []
    times: dict[Spot, Seconds[Seen]] = defaultdict(Seconds)
    passes: Seconds[Line] = Seconds()
    for seen, seconds in sampled.items():
        if work := others.behind(seen):
            costs += _elsewhere(seen, seconds, work)
        elif seen.place.phase == "backward" and seen.called not in _APART:
            passes[seen.place.site or seen.place.line] += seconds
        else:
            times[Spot(seen.place)][seen] += seconds
    for line, seconds in passes.items():
        parts = {s: t / evidence.steps[s] for s, t in evidence.seconds.items() if s.backward_at == line}
        for spot, weight in (parts or {Spot(Place((line,), "backward")): 1}).items():
            times[spot][Seen(spot.place)] += seconds * weight / (sum(parts.values()) or 1)

    differentiated = {spot.place for spot in evidence.nodes}
    waited = 0.0
    for spot in dict.fromkeys([*times, *evidence.uses]):
        phase = _phase_of(spot, evidence.uses.get(spot, {}), spot.place in differentiated, program)
        divided = list(_divide(spot, phase, times[spot], evidence))
        waited += times[spot].total() - sum(cost.seconds for cost in divided)
        costs += divided
    return _with_gpu_time(costs, waited, sampled.total() / (program.step_seconds or math.inf))


def _phase_of(spot: Spot, uses: dict[str, Use], is_differentiated: bool, program: Program) -> Phase:
    if spot.backward_at is not None:
        return "backward"
    if spot.place.phase != "other" or not uses:
        return spot.place.phase
    writes = program.trains and any(name.endswith("_") for name in uses)
    if writes and "grad" in program.sources.names_on(spot.place.line):
        return "optimizer"  # an update by hand, as in `p.data -= lr * p.grad`
    is_inference = not program.trains and (not program.has_model or any(map(is_heavy, uses)))
    return "forward" if is_inference or is_differentiated else "other"


def _elsewhere(waiting: Seen, seconds: float, work: Work) -> Iterator[Cost]:
    place, holds_the_gil = waiting.place, waiting.called == AWAITING_THE_GIL
    for (name, seen), busy in work.items():
        yield Cost(
            place._replace(lines=place.lines + seen.place.lines),
            place.phase,
            seconds * busy / (work.total() or 1),
            called=seen.called,
            call=seen.call,
            inspected=False,
            waits=True,
            elsewhere=name,
            holds_the_gil=holds_the_gil,
        )


def _divide(spot: Spot, phase: Phase, times: Seconds[Seen], evidence: Evidence) -> Iterator[Cost]:
    """What the host spent waiting for a GPU is left out."""
    steps, profiled = max(evidence.steps[spot], 1), evidence.profiled_seconds.get(spot, 0)
    blank = Cost(
        spot.place, phase, 0, node=spot.node, inspected=profiled > 0, is_recomputed=spot.is_recomputed
    )
    rest = Seconds({seen: seconds for seen, seconds in times.items() if seen.called not in _APART})
    yield from (
        replace(blank, seconds=t, called=seen.called) for seen, t in times.items() if seen not in rest
    )

    uses = evidence.uses.get(spot, {})
    measured = sum(use.seconds for use in uses.values())
    in_operators = min(rest.total(), times.total() * measured / profiled) if measured and profiled else 0
    for name, use in uses.items():
        seconds = in_operators * (use.seconds - use.waited_seconds) / (measured or 1)
        remark = evidence.remarks.get((spot.place, name)) if spot.backward_at is None else None
        yield replace(blank, seconds=seconds, operator=name, calls=use.calls / steps, use=use, remark=remark)

    def outside_operators(seen: Seen) -> float:
        own = uses.get(seen.call.rpartition(".")[2])
        return rest[seen] - (in_operators * own.seconds / measured if own and measured else 0)

    top = max(rest, key=outside_operators, default=Seen(spot.place))
    yield replace(
        blank,
        seconds=rest.total() - in_operators,
        called=top.called,
        call=top.call,
        waits=top.waits,
        calls=evidence.nodes[spot] / steps,
    )


def _with_gpu_time(costs: list[Cost], waited: float, steps: float) -> list[Cost]:
    """The host waits for a GPU wherever it reads a result. That time belongs to the queued kernels."""
    work = {cost: cost.use.device_seconds * cost.calls / max(cost.use.calls, 1) for cost in costs}
    if not (busy := sum(work.values())):
        return costs
    # No inspected step may have run the logging of every tenth step. It waits too, for as long as the
    # kernels need beyond the rest of the host's time.
    rare = {cost for cost in costs if not cost.inspected and _reads_a_result(cost)}
    in_rare = sum(cost.seconds for cost in rare)
    elsewhere = waited + sum(cost.seconds for cost in costs) - in_rare
    waiting = min(max((busy * steps - elsewhere) / in_rare, 0), 1) if in_rare else 0
    waited += waiting * in_rare
    return [
        replace(cost, seconds=cost.seconds * (1 - waiting * (cost in rare)) + waited * work[cost] / busy)
        for cost in costs
    ]


def _reads_a_result(cost: Cost) -> bool:
    return any(_READS_A_RESULT.fullmatch(name.rpartition(".")[2]) for name in (cost.call, cost.called))
