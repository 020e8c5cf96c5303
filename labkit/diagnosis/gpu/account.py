"""All that is worked out about one trace, and the `Gpu` that sums it up."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from labkit.core.frames import Location
from labkit.diagnosis.gpu.frames import LONG_NS
from labkit.diagnosis.gpu.host import Host, Locate, short_name
from labkit.diagnosis.gpu.idle import Stall, stalls_of_cpu, stalls_of_gpu
from labkit.diagnosis.gpu.track import covered
from labkit.diagnosis.gpu.waits import direction
from labkit.diagnosis.usage import CAUSES, NO_OPERATOR, Gpu, Work
from labkit.recording.trace import DeviceEvent, Trace

MOST_ROWS = 6
_COLLECTIVE = re.compile(r"(void )?([nrhx]ccl|oneccl|msccl)", re.IGNORECASE)


@functools.lru_cache(maxsize=4096)
def is_collective(kernel: str) -> bool:
    return bool(_COLLECTIVE.match(kernel))


def costliest(calls: Iterable[tuple[str, int]]) -> tuple[Work, ...]:
    """From each call's name and nanoseconds."""
    times: dict[str, list[int]] = defaultdict(list)
    for name, nanoseconds in calls:
        times[name].append(nanoseconds)
    rows = [Work(name, sum(own) / 1e9, len(own)) for name, own in times.items()]
    return tuple(sorted(rows, key=lambda row: -row.seconds)[:MOST_ROWS])


class Account:
    def __init__(self, trace: Trace, locate: Locate | None = None) -> None:
        self.trace, self.host = trace, Host(trace, locate)
        self.kernels = [event for event in trace.device_events if event.kind == "kernel"]
        self.start, self.end = self.host.extent
        if self.kernels:
            self._first, self._last = trace.device_events[0].start, max(e.end for e in trace.device_events)
            self.start, self.end = min(self.start, self._first), max(self.end, self._last)
        self._known_from = self.start
        # If the first event had to queue, the GPU was still at work that the profiler did not record.
        if self.kernels and not (
            (launch := trace.device_events[0].launch) and self._first - launch.end < LONG_NS
        ):
            self._known_from = self._first

    @functools.cached_property
    def stalls(self) -> list[Stall]:
        """In order of time."""
        return stalls_of_gpu(self.host, self._known_from) if self.kernels else stalls_of_cpu(self.host)

    def share(self, nanoseconds: float) -> float:
        return nanoseconds / (self.end - self._known_from or 1)

    def operator_of(self, event: DeviceEvent) -> str:
        """The one that launched it, or else its own name."""
        operator = self.host.around[event.launch].operator
        return short_name(operator.name if operator else event.name)

    def line_of(self, event: DeviceEvent) -> Location | None:
        launch = event.launch
        return self.host.line(self.host.around[launch], launch.thread, launch.start) if launch else None

    @functools.cached_property
    def gpu(self) -> Gpu | None:
        if not self.kernels:
            return None
        events, first, last = self.trace.device_events, self._first, self._last
        idle = dict.fromkeys(CAUSES, 0)
        for stall in self.stalls:
            if first <= stall.start < last:
                idle[stall.cause] += stall.end - stall.start
        busy = covered((event.start, event.end) for event in events)
        local = [event for event in events if not is_collective(event.name)]
        busy_locally = covered((event.start, event.end) for event in local)
        computing = covered((e.start, e.end) for e in local if not (e.kind == "copy" and direction(e.name)))
        times = [kernel.end - kernel.start for kernel in self.kernels]
        launchers = (self.host.around[kernel.launch].operator for kernel in self.kernels)
        operators = [short_name(operator.name) if operator else NO_OPERATOR for operator in launchers]
        return Gpu(
            name=self.trace.card,
            kernels=len(times),
            kernel_seconds=sum(times) / 1e9,
            seconds=(last - first) / 1e9,
            busy=busy / (last - first) if last > first else 1.0,
            idle={cause: nanoseconds / 1e9 for cause, nanoseconds in idle.items()},
            communication_seconds=(busy - busy_locally) / 1e9,
            copy_seconds=(busy_locally - computing) / 1e9,
            traced_seconds=(self.end - self._known_from) / 1e9,
            by_kernel=costliest(
                zip((short_name(kernel.name) for kernel in self.kernels), times, strict=True)
            ),
            by_operator=costliest(zip(operators, times, strict=True)),
            by_line=self._by_line(operators, times) if self.host.has_lines else (),
        )

    def _by_line(self, operators: list[str], times: list[int]) -> tuple[Work, ...]:
        lines: dict[Location, Counter[str]] = defaultdict(Counter)
        counts = Counter[Location]()
        for kernel, operator, nanoseconds in zip(self.kernels, operators, times, strict=True):
            if line := self.line_of(kernel):
                lines[line][operator] += nanoseconds
                counts[line] += 1
        rows = [
            Work(own.most_common(1)[0][0], own.total() / 1e9, counts[line], line)
            for line, own in lines.items()
        ]
        return tuple(sorted(rows, key=lambda row: -row.seconds)[:MOST_ROWS])
