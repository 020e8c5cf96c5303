"""Gives each operator of an inspected step its kernels' time and its waits, from the step's trace."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from labkit.diagnosis.gpu.waits import waits_in
from labkit.recording.data import Inspected, Operator, Released, Stretch


class Timed(NamedTuple):
    operator: Operator
    device_seconds: float = 0.0  # of the kernels and copies that it queued
    waited_seconds: float = 0.0  # the part of its time in which the host waited for the GPU


def stretch_at(inspected: Inspected, time_ns: int) -> Stretch | None:
    """A mark comes after the operators that its stretch ran."""
    index = bisect_left(inspected.marks, time_ns, key=lambda mark: mark[0])
    return inspected.marks[index][1] if index < len(inspected.marks) else None


def with_gpu_times(inspected: Inspected) -> Iterator[Timed | Released]:
    """The log. What the host launched or waited for outside any operator comes last."""
    trace, operators = inspected.trace, [one for one in inspected.log if isinstance(one, Operator)]
    launches = (
        [(e.launch.start, e.end - e.start, 0) for e in trace.device_events if e.launch] if trace else []
    )
    waits = [(wait.start, 0, wait.end - wait.start) for wait in waits_in(trace)] if trace else []
    starts, totals = [one.time_ns for one in operators], [[0, 0] for _ in operators]
    outside = []
    for time_ns, device, waited in launches + waits:
        index = bisect_right(starts, time_ns) - 1
        if index >= 0 and time_ns <= starts[index] + operators[index].seconds * 1e9:
            totals[index] = [totals[index][0] + device, totals[index][1] + waited]
        elif stretch := stretch_at(inspected, time_ns):
            operator = Operator(stretch, "synchronize" if waited else "launch", waited / 1e9, time_ns)
            outside.append(Timed(operator, device / 1e9, waited / 1e9))
    times = iter(totals)
    for event in inspected.log:
        yield event if isinstance(event, Released) else Timed(event, *(ns / 1e9 for ns in next(times)))
    yield from outside
