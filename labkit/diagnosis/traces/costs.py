"""The host's time by line and by operator, and the counts of a step."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from labkit.core.frames import Location
from labkit.diagnosis.gpu.account import costliest
from labkit.diagnosis.gpu.host import Host, short_name
from labkit.diagnosis.result import Counts, LineCost
from labkit.diagnosis.usage import Work
from labkit.recording.trace import HostSpan

MOST_LINES = 8


@dataclass(slots=True)
class _Sums:
    nanoseconds: int = 0
    backward: int = 0
    outside: int = 0
    operators: int = 0


def _operators(host: Host, start: int, end: int) -> list[HostSpan]:
    return [span for span in host.operators if start <= span.start < end]


def operators_of(host: Host, start: int, end: int) -> tuple[Work, ...]:
    return costliest((short_name(s.name), min(s.end, end) - s.start) for s in _operators(host, start, end))


def lines_of(host: Host, start: int, end: int) -> tuple[LineCost, ...]:
    """The main thread's time. While it rests, that of a thread which runs backward nodes counts instead."""
    if not host.has_lines:
        return ()
    sums: dict[Location | None, _Sums] = defaultdict(_Sums)
    helper = next((node.thread for node in host.nodes if node.thread != host.main), None)
    seen: dict[str, HostSpan] = {}

    def add(thread: str, start: int, end: int) -> None:
        for left, right, doing in host.doing[thread].during(start, end):
            if doing.operator:
                own = sums[host.line(doing, thread, left)]
                own.nanoseconds += right - left
                own.backward += right - left if doing.node else 0
                own.operators += seen.get(thread) is not doing.operator
                seen[thread] = doing.operator
            elif helper and thread == host.main:
                add(helper, left, right)
            else:
                for first, last, frame in host.frames(host.main).during(left, right):
                    own = sums[frame.line or host.line(host.doing[host.main].at(first), host.main, first)]
                    own.nanoseconds += last - first
                    own.outside += last - first

    add(host.main, start, end)
    steps = len(host.steps) or 1
    rows = [
        LineCost(
            line, s.nanoseconds / 1e9, s.nanoseconds / (end - start), s.backward / 1e9, s.outside / 1e9,
            s.operators / steps, 0,
        )
        for line, s in sums.items()
        if line
    ]  # fmt: skip
    return tuple(sorted(rows, key=lambda row: -row.seconds)[:MOST_LINES])


def _flops(host: Host, start: int, end: int) -> int:
    """Of the outermost operators that have a count. It is 0 if any is unknown, since a part would mislead."""
    total = 0
    for spans in host.trace.threads.values():
        counted_until = start
        for span in spans:
            if span.flops != 0 and counted_until <= span.start < end:
                if span.flops is None:
                    return 0
                total, counted_until = total + span.flops, span.end
    return total


def counts_of(host: Host, start: int, end: int) -> Counts:
    """The average of the steps, or all of a trace that has none."""
    sizes = [nbytes for time, nbytes in host.trace.allocations if start <= time < end]
    is_replayed = any(launch and "GraphLaunch" in launch.name for launch in host.around)  # with no operators
    flops = 0 if is_replayed else _flops(host, start, end)
    totals = len(_operators(host, start, end)), len(sizes), sum(sizes), flops
    return Counts(*(round(total / (len(host.steps) or 1)) for total in totals))
