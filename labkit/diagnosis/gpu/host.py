"""What each thread of the host was doing, and the steps and phases of the loop."""

from __future__ import annotations

import functools
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter

from labkit.core.frames import Location
from labkit.diagnosis.gpu.frames import LONG_NS, Frame, Lines
from labkit.diagnosis.gpu.track import NEVER, Track, merged
from labkit.diagnosis.gpu.waits import waits_in
from labkit.diagnosis.lanes import shortened
from labkit.diagnosis.result import Phase
from labkit.diagnosis.usage import Cause
from labkit.internals.profiler import MARK
from labkit.recording.trace import HostSpan, Trace

#: The user's line at a time of the host, in nanoseconds on the profiler's clock.
Locate = Callable[[int], Location | None]

_ROLES = {
    "loader": re.compile(r"enumerate\(DataLoader\)"),
    "optimizer": re.compile(r"Optimizer\.\w+#"),
    "communication": re.compile(r"(\w+ccl|gloo):\w|_?c10d\w*::|record_param_comms"),
    # Any other operator, such as a backward node or a compiled graph, only holds those that do the work.
    "operator": re.compile(r"(?!autograd::|torch::|profiler::)\w+::\w+$"),
    "mark": re.compile(re.escape(MARK)),
}
_NODE = re.compile(r"^(autograd::engine::evaluate_function: )?(torch::autograd::)?")


@functools.lru_cache(maxsize=4096)
def role_of(name: str) -> str:
    return next((role for role, pattern in _ROLES.items() if pattern.match(name)), "")


@functools.lru_cache(maxsize=4096)
def short_name(name: str) -> str:
    return shortened(_NODE.sub("", name).removeprefix("void "))


@dataclass(slots=True, eq=False)
class Doing:
    """The spans that a thread is inside of, as far as they matter."""

    operator: HostSpan | None = None  # the outermost that does the work
    node: HostSpan | None = None  # the outermost backward node
    range: HostSpan | None = None  # the innermost annotation
    cause: Cause | None = None  # why the thread queues nothing: the loader, a wait or communication
    call: HostSpan | None = None  # the span of that cause, or else a runtime call that takes long

    @property
    def name(self) -> str:
        span = self.call if self.cause in ("loader", "communication") else self.operator or self.call
        return short_name(span.name) if span else ""


NOTHING = Doing()


class Host:
    def __init__(self, trace: Trace, locate: Locate | None = None) -> None:
        self.trace, self._locate, self._lines = trace, locate, Lines()
        self.waits = waits_in(trace)
        self.ranges: dict[str, list[HostSpan]] = defaultdict(list)  # by role
        self.nodes: list[HostSpan] = []
        self.operators: list[HostSpan] = []  # the outermost ones of all threads
        self.around: dict[HostSpan | None, Doing] = dict.fromkeys(
            (event.launch for event in trace.device_events), NOTHING
        )
        self._makers: dict[int, HostSpan] = {}  # the forward operator of each sequence number
        self.main = _main_thread(trace)
        self.doing: dict[str, Track[Doing]] = defaultdict(lambda: Track(NOTHING))
        self._frames: dict[str, Track[Frame]] = defaultdict(lambda: Track(Frame()))
        # Each thread has sequence numbers of its own. The main thread comes last, so that its numbers count.
        for thread, spans in sorted(trace.threads.items(), key=lambda pair: pair[0] == self.main):
            # A range begins in one Python call and ends in another, so the two kinds do not nest.
            self._frames[thread] = self._lines.track(s for s in spans if s.kind == "python")
            self.doing[thread] = Track.of_nested(
                (s for s in spans if s.kind != "python"), NOTHING, self._enter
            )
        self.nodes.sort(key=attrgetter("start"))

    def _enter(self, outer: Doing, span: HostSpan) -> Doing:
        operator, node, annotation = outer.operator, outer.node, outer.range
        cause, call, inner = outer.cause, outer.call, outer
        if span.kind == "runtime":
            if not cause and (span in self.waits or span.end - span.start >= LONG_NS):
                inner = Doing(operator, node, annotation, "waits" if span in self.waits else None, span)
        elif (role := role_of(span.name)) != "mark":
            if role in ("loader", "communication") and not cause:
                cause, call = "loader" if role == "loader" else "communication", span
            if span.kind == "annotation":
                annotation = span
                self.ranges[role].append(span)
            elif not (operator and role_of(operator.name)):
                operator = span
                if role:
                    self.operators.append(span)
            if span.is_backward and not node:
                self.nodes.append(node := span)
            elif span.sequence >= 0 and operator and not node:
                self._makers[span.sequence] = operator
            if operator is span or annotation is span or node is span or call is span:
                inner = Doing(operator, node, annotation, cause, call)
        if span in self.around:
            self.around[span] = inner
        return inner

    def line(self, doing: Doing, thread: str, time: int) -> Location | None:
        """The work of a backward node goes to the line whose operator made the node."""
        span = (doing.node and self._makers.get(doing.node.sequence)) or doing.operator
        if span:
            thread, time = span.thread, span.start
        if self._locate:
            return self._locate(time)
        if (stacked := span or doing.call or doing.range) and stacked.stack:
            return self._lines[stacked.stack]
        return self._frames[thread].at(time).line or self._frames[self.main].at(time).line

    def frames(self, thread: str) -> Track[Frame]:
        return self._frames[thread]

    @functools.cached_property
    def has_lines(self) -> bool:
        return bool(self._locate or any(self._lines.values()) or any(span.stack for span in self.operators))

    @functools.cached_property
    def extent(self) -> tuple[int, int]:
        """From the first step to the last. Without steps, all that the host's threads did."""
        spans = self.trace.steps or [s for spans in self.trace.threads.values() for s in spans]
        # A Python frame that is open when the profiler stops lasts until the profiler has been cleaned up.
        spans = [span for span in spans if span.kind != "python"] or spans
        if not spans:
            return (self.trace.device_events[0].start,) * 2 if self.trace.device_events else (0, 0)
        return min(map(attrgetter("start"), spans)), max(map(attrgetter("end"), spans))

    @functools.cached_property
    def steps(self) -> tuple[HostSpan, ...]:
        """The profiler's. Without them, each step of the first optimizer ends one."""
        updates = [s for s in self.ranges["optimizer"] if s.name.startswith("Optimizer.step")]
        if self.trace.steps or not updates:
            return self.trace.steps
        steps, start = list[HostSpan](), self.extent[0]
        for update in updates:
            if (update.name, update.thread) == (updates[0].name, updates[0].thread) and update.start >= start:
                steps.append(replace(update, name=f"step {len(steps) + 1}", start=start))
                start = update.end
        return tuple(steps)

    @functools.cached_property
    def phases(self) -> Track[Phase]:
        """Those of the main thread. A short gap between two parts of one phase belongs to that phase."""
        parts: list[tuple[int, int, Phase]] = []
        for start, end, phase in sorted(self._phase_parts(), key=lambda part: (part[0], -part[1])):
            first, last, earlier = parts[-1] if parts else (-NEVER, -NEVER, None)
            if end > last and phase == earlier and start - last < LONG_NS:
                parts[-1] = first, end, phase
            elif end > last:
                parts.append((max(start, last), end, phase))
        return Track[Phase].of_parts(parts, "other")

    def _phase_parts(self) -> Iterator[tuple[int, int, Phase]]:
        passes = merged((node.start, node.end) for node in self.nodes)
        yield from ((start, end, "backward") for start, end in passes)
        yield from ((s.start, s.end, "data") for s in self.ranges["loader"] if s.thread == self.main)
        for span in self.ranges["optimizer"]:
            # In `optimizer.step(closure)` the update begins when the closure's last backward pass has ended.
            before = bisect_left(passes, (span.end,))
            start = max(span.start, passes[before - 1][1]) if before else span.start
            if start < span.end:
                yield start, span.end, "optimizer"
        for start, end, doing in self.doing[self.main].during(*self.extent):
            if doing.cause == "waits" and not doing.node:
                yield start, end, "other"
            elif doing.operator and not (doing.node or doing.cause):
                yield start, end, "forward"


def _main_thread(trace: Trace) -> str:
    """The one that counts the steps, or else the one that runs most forward operators."""
    if trace.steps and trace.steps[0].thread in trace.threads:
        return trace.steps[0].thread

    def claim(thread: str) -> tuple[int, ...]:
        kinds, backward_until = Counter[str](), -NEVER
        for span in trace.threads[thread]:
            if span.is_backward:
                backward_until = max(backward_until, span.end)
            elif span.start >= backward_until:
                kinds[span.kind] += 1
        return kinds["operator"], kinds["runtime"], kinds["annotation"], kinds["python"]

    return max(trace.threads, key=claim, default="")
