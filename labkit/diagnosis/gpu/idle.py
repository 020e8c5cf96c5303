"""The gaps between device events, each with its cause.

The event that ends a gap was launched by some thread, and what that thread did during the gap is the cause.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter

from labkit.diagnosis.gpu.frames import LONG_NS
from labkit.diagnosis.gpu.host import NOTHING, Doing, Host
from labkit.diagnosis.gpu.track import NEVER, Track, merged
from labkit.diagnosis.usage import Cause
from labkit.recording.trace import HostSpan

LATENCY_NS = 20_000  # an event that was launched earlier than this before a gap was already in the queue
QUEUE = 1024  # about so many launches fit into it, so the host cannot get further ahead


@dataclass(slots=True)
class Stall:
    """A part of a gap. `doing` is None if the host had no part in it, as between two queued kernels."""

    start: int
    end: int
    cause: Cause
    doing: Doing | None
    thread: str
    is_queued: bool = False  # the event that ends the gap had been launched already


@dataclass(slots=True)
class _Lead:
    """How far the host would be ahead of the GPU, had it not waited."""

    wait: HostSpan
    nanoseconds: int
    until: int  # the number of the last event that could have been queued by then


def stalls_of_gpu(host: Host, start: int) -> list[Stall]:
    """They fill every gap, from `start` until the last device event or step has ended."""
    events, stalls = host.trace.device_events, list[Stall]()
    launching = {launch.thread for launch in host.around if launch}
    waits = deque(sorted((w for w in host.waits if w.thread in launching), key=attrgetter("end")))
    leads, idle_in, free = deque[_Lead](), Counter[HostSpan | None](), start
    for number, event in enumerate(events):
        parts = _gap(host, free, event.start, event.launch) if event.start > free else []
        for part in parts:
            if part.cause == "waits" and part.doing:
                idle_in[part.doing.call] += part.end - part.start
        while waits and waits[0].end <= event.start:
            wait = waits.popleft()
            leads.append(_Lead(wait, wait.end - wait.start - idle_in[wait], number + QUEUE))
        while leads and leads[0].until < number:
            leads.popleft()
        for part in parts:
            stalls += _after_waits(host, part, leads) if leads else [part]
        if event.end > free:
            free = event.end
    return stalls + _by_what_it_did(host, host.main, free, host.extent[1], "other")


def _gap(host: Host, start: int, end: int, launch: HostSpan | None) -> list[Stall]:
    if launch is None or launch.end + LATENCY_NS < start:
        return _while_queued(host, start, end)
    queued = end if end - launch.end < LONG_NS else max(start, launch.end)
    parts = _by_what_it_did(host, launch.thread, start, queued, "launches")
    if sum(part.end - part.start for part in parts if part.cause == "launches") >= LONG_NS:
        for part in parts:  # no launch takes so long, so the host had other work
            part.cause = "other" if part.cause == "launches" else part.cause
    return [*parts, *_while_queued(host, queued, end)] if queued < end else parts


def _while_queued(host: Host, start: int, end: int) -> list[Stall]:
    """A short gap is the GPU's own. In a long one it could take other work, unless the host is waiting."""
    if end - start < LONG_NS:
        return [Stall(start, end, "other", None, "", True)]
    return [
        Stall(left, right, "waits", doing, host.main, True)
        if doing.cause == "waits"
        else Stall(left, right, "other", None, "", True)
        for left, right, doing in host.doing[host.main].during(start, end)
    ]


def _by_what_it_did(host: Host, thread: str, start: int, end: int, otherwise: Cause) -> list[Stall]:
    """Another thread, such as backward's, gets its work from the main one. So that one explains its rests."""
    parts: list[Stall] = []
    for left, right, doing in host.doing[thread].during(start, end):
        if doing is NOTHING and thread != host.main:
            parts += _by_what_it_did(host, host.main, left, right, otherwise)
        else:
            parts.append(Stall(left, right, doing.cause or otherwise, doing, thread))
    return parts


def _after_waits(host: Host, part: Stall, leads: deque[_Lead]) -> Iterator[Stall]:
    """A wait empties the queue. The gaps that follow are its fault, up to the time lost in it."""
    while leads and part.doing and part.cause in ("launches", "other") and leads[0].wait.end <= part.start:
        lead = leads[0]
        end = min(part.end, part.start + lead.nanoseconds)
        if end > part.start:
            thread = lead.wait.thread
            yield Stall(part.start, end, "waits", host.doing[thread].at(lead.wait.start), thread)
            lead.nanoseconds -= end - part.start
            part = replace(part, start=end)
        if part.start == part.end:
            return
        leads.popleft()
    yield part


def stalls_of_cpu(host: Host) -> list[Stall]:
    """With no kernel: where the main thread loads data or communicates, or no operator runs for long."""
    parts = list(host.doing[host.main].during(*host.extent))
    stalls = [Stall(start, end, doing.cause, doing, host.main) for start, end, doing in parts if doing.cause]
    busy = [(start, end) for start, end, doing in parts if doing.operator or doing.cause]
    busy += [(span.start, span.end) for span in (*host.operators, *host.nodes) if span.thread != host.main]
    sent = sorted(host.ranges["communication"], key=attrgetter("start"))
    # Gloo sends on threads of its own, and the main thread waits for them in no span.
    sending = Track[HostSpan | None].of_parts(_one_at_a_time(sent), None)
    working = Track.of_parts(((start, end, True) for start, end in merged(sorted(busy))), False)
    for start, end, is_busy in working.during(*host.extent):
        if is_busy or end - start < LONG_NS:
            continue
        for left, right, span in sending.during(start, end):
            for first, last, doing in host.doing[host.main].during(left, right):
                behind = Doing(None, None, doing.range, "communication", span) if span else doing
                stalls.append(Stall(first, last, behind.cause or "other", behind, host.main))
    return sorted(stalls, key=attrgetter("start"))


def _one_at_a_time(spans: list[HostSpan]) -> Iterator[tuple[int, int, HostSpan]]:
    free = -NEVER
    for span in spans:
        if span.end > free:
            yield max(span.start, free), span.end, span
            free = span.end
