"""The profiler's events, and the builder that sorts them. Categories and arguments have Kineto's names."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal

from labkit.recording.flops import FORMULAS, flops_of

HostKind = Literal["operator", "annotation", "python", "runtime"]
DeviceKind = Literal["kernel", "copy", "memset"]

# Kineto has renamed its categories since 2021, and each kind of card brings a prefix of its own.
_CATEGORIES = {
    "operator": r"cpu_op|operator|cpu functions",
    "annotation": r"user_annotation",
    "python": r"python_function",
    "runtime": r"(\w+_)?(runtime|driver)",
    "kernel": r"kernel",
    "copy": r"(\w+_)?memcpy",
    "memset": r"(\w+_)?memset",
}
# MTIA has one category for all that its device does.
_ON_MTIA = {"dma_request": "copy", "event_record": "", "event_wait": ""}
# Older releases file a `record_function` range under operators. An operator has a namespace, or is compiled.
_OPERATOR = re.compile(
    r".*::|triton|cpp_|Torch-Compiled|CompiledFunction|## Call Compiled|record_param_comms"
)
_RANGE = re.compile(r"ProfilerStep#|Optimizer\.\w+#|enumerate\(|\w+ccl:\w|gloo:\w")
_BACKWARD = ("autograd::engine::evaluate_function", "torch::autograd::")
_STEP, _ALLOCATION = "ProfilerStep#", "[memory]"


@dataclass(slots=True, eq=False)
class HostSpan:
    kind: HostKind
    name: str
    thread: str
    start: int
    end: int
    sequence: int = -1  # autograd's number, which a backward node shares with the operator that made it
    is_backward: bool = False  # a node of the backward pass
    flops: int | None = 0  # None for a product or the like whose shapes do not tell
    stack: str = ""  # older releases give an operator its frames: innermost first, divided by ";"


@dataclass(slots=True, eq=False)
class DeviceEvent:
    kind: DeviceKind
    name: str
    device: str
    stream: str
    start: int
    end: int
    launch: HostSpan | None = None  # the runtime call that queued it, or else its operator


def as_text(value: object) -> str:
    """With control characters spelled out, so that a name cannot steer a terminal."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


@functools.lru_cache(maxsize=256)
def _kind_in(category: str) -> str:
    return next((kind for kind, pattern in _CATEGORIES.items() if re.fullmatch(pattern, category)), "")


def _classify(category: object, name: object) -> tuple[Any, str]:
    """The kind of an event, which is "" if it is of no use here, and its name."""
    text, lower = as_text(name), str(category).lower()
    kind = _kind_in(lower)
    if lower == "mtia_ccp_events":
        return _ON_MTIA.get(text, "kernel"), text
    if kind in ("operator", "annotation") and _RANGE.match(text):
        return "step" if text.startswith(_STEP) else "annotation", text
    if kind == "operator" and not _OPERATOR.match(text):
        return "operator or range", text
    return "allocation" if text == _ALLOCATION else kind, text


class Builder:
    """Takes events in any order. It keeps one copy of each name, since a trace repeats them."""

    def __init__(self) -> None:
        self._classify, self._text = functools.cache(_classify), functools.cache(as_text)
        self._spans: list[HostSpan] = []
        self._steps: dict[str, HostSpan] = {}
        self._allocations: list[tuple[int, int]] = []
        self._operators: dict[int, HostSpan] = {}  # by external id
        self._calls: dict[int, HostSpan] = {}  # by correlation id
        self._callers: dict[HostSpan, int] = {}  # the external id of each runtime call
        self._on_device: list[tuple[DeviceEvent, Any, Any]] = []  # with both ids

    @staticmethod
    def wants_shapes(name: str) -> bool:
        return name in FORMULAS

    @property
    def is_empty(self) -> bool:
        return not (self._spans or self._steps or self._on_device)

    def add(
        self, category: object, name: Any, pid: Any, tid: Any, start: int, end: int, args: Mapping[str, Any]
    ) -> None:
        kind, name = self._classify(category, name)
        if not kind or end < start:
            return
        if kind == "allocation":
            if (nbytes := int(args.get("Bytes", 0))) > 0:
                self._allocations.append((start, nbytes))
            return
        thread, external = self._text(tid), args.get("External id") or args.get("external id")
        if kind in ("kernel", "copy", "memset"):
            device, stream = self._text(args.get("device", pid)), self._text(args.get("stream", tid))
            event = DeviceEvent(kind, name, device, stream, start, end)
            self._on_device.append((event, int(args.get("correlation", -1)), int(external or 0)))
            return
        if kind == "step":
            self._steps.setdefault(name, HostSpan("annotation", name, thread, start, end))
            return
        if kind == "operator or range":
            kind = "operator" if args.get("Sequence number", -1) >= 0 else "annotation"
        self._spans.append(span := HostSpan(kind, name, thread, start, end))
        if kind == "python":
            return
        if kind == "runtime":
            if "correlation" in args:
                self._calls[args["correlation"]] = span
            if external:
                self._callers[span] = int(external)
            return
        if external:
            self._operators[external] = span
        if "Call stack" in args:
            span.stack = self._text(args["Call stack"])
        if kind == "operator":
            span.sequence = int(args.get("Sequence number", -1))
            span.is_backward = bool(args.get("Fwd thread id")) or name.startswith(_BACKWARD)
            if name in FORMULAS or "flops" in args:
                span.flops = flops_of(name, args)

    def finish(
        self,
    ) -> tuple[
        dict[str, tuple[HostSpan, ...]],
        tuple[DeviceEvent, ...],
        tuple[HostSpan, ...],
        tuple[tuple[int, int], ...],
    ]:
        """The threads, device events, steps and allocations of a `Trace`."""
        self._rejoin_threads()
        threads: dict[str, list[HostSpan]] = defaultdict(list)
        for span in self._spans:
            threads[span.thread].append(span)
        by_start = attrgetter("start")
        for spans in threads.values():
            spans.sort(key=attrgetter("end"), reverse=True)
            spans.sort(key=by_start)
        for event, correlation, external in self._on_device:
            event.launch = self._calls.get(correlation) or self._operators.get(external)
        return (
            {thread: tuple(spans) for thread, spans in threads.items()},
            tuple(sorted((event for event, _, _ in self._on_device), key=by_start)),
            tuple(sorted(self._steps.values(), key=by_start)),
            tuple(sorted(self._allocations)),
        )

    def _rejoin_threads(self) -> None:
        """The card's runtime may number a thread differently from torch. Its calls go to their operator's."""
        known = {span.thread for span in self._operators.values()}
        for call, external in self._callers.items():
            caller = None if call.thread in known else self._operators.get(external)
            if caller and caller.start <= call.start <= caller.end:
                call.thread = caller.thread
