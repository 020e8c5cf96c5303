"""The lanes of a trace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from labkit.diagnosis.gpu.account import Account, is_collective
from labkit.diagnosis.gpu.host import Host, short_name
from labkit.diagnosis.lanes import Activity, Bar, Lane, LaneKind, few_steps, middle_steps
from labkit.diagnosis.result import PHASE_NAMES

Part = tuple[int, int, str, Activity]


def _bars(parts: Iterable[Part], origin: int) -> tuple[Bar, ...]:
    """Parts that touch and are alike become one bar. Where two overlap, the first keeps the time."""
    joined: list[Part] = []
    for start, end, label, activity in parts:
        if joined and start <= (last := joined[-1])[1]:
            if end > last[1] and last[2:] == (label, activity):
                joined[-1] = last[0], end, label, activity
                continue
            start = last[1]
        if end > start:
            joined.append((start, end, label, activity))
    return tuple(
        Bar((start - origin) / 1e9, (end - start) / 1e9, label, activity)
        for start, end, label, activity in joined
    )


def _steps(account: Account) -> tuple[Bar, ...]:
    return _bars(
        ((s.start, s.end, s.name.replace("ProfilerStep#", "step "), "step") for s in account.host.steps),
        account.start,
    )


def _thread(host: Host, thread: str, start: int, end: int) -> Iterator[Part]:
    for left, right, doing in host.doing[thread].during(start, end):
        if name := doing.name:
            phase = "backward" if doing.node else host.phases.at(left) if thread == host.main else "other"
            yield left, right, name, doing.cause or phase


def lanes_between(account: Account, start: int, end: int) -> tuple[Lane, ...]:
    host, backward = account.host, {node.thread for node in account.host.nodes}
    phases = (
        (left, right, PHASE_NAMES[phase], phase) for left, right, phase in host.phases.during(start, end)
    )
    rows: list[tuple[str, LaneKind, Iterable[Part]]] = [("loop", "loop", phases)] if host.main else []
    for thread in sorted(account.trace.threads, key=lambda thread: thread != host.main):
        name = (
            "main thread"
            if thread == host.main
            else f"{'backward' if thread in backward else 'thread'} {thread}"
        )
        rows.append((name, "thread", _thread(host, thread, start, end)))
    streams: dict[tuple[str, str], list[Part]] = defaultdict(list)
    for event in account.trace.device_events:
        if event.end > start and event.start < end:
            activity: Activity = "kernel" if event.kind == "kernel" else "copy"
            activity = "communication" if is_collective(event.name) else activity
            streams[event.device, event.stream].append(
                (event.start, event.end, short_name(event.name), activity)
            )
    if account.kernels:
        stalls = (stall for stall in account.stalls if stall.end > start and stall.start < end)
        rows.append(("GPU idle", "gpu", ((s.start, s.end, f"idle: {s.cause}", s.cause) for s in stalls)))
    rows += [
        (f"GPU {device}, stream {stream}", "gpu", parts)
        for (device, stream), parts in sorted(streams.items())
    ]
    lanes = [Lane(name, kind, _bars(parts, account.start)) for name, kind, parts in rows]
    return tuple(lane for lane in (Lane("steps", "steps", _steps(account)), *lanes) if lane.bars)


def lanes_of_a_few_steps(account: Account) -> tuple[Lane, ...]:
    """Only the bars of those steps are made, since a trace can have millions."""
    steps = _steps(account)
    during = middle_steps(steps) if steps else (0, (account.end - account.start) / 1e9)
    start, end = (account.start + round(seconds * 1e9) for seconds in during)
    return few_steps(lanes_between(account, start, end), during)
