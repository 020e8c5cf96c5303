"""The profiler's raw events as a tree, and what the dispatcher knows about an operator's name."""

from __future__ import annotations

import functools
import itertools
import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import torch

from labkit.internals.base import private
from labkit.internals.profiler import ALLOCATION, MARK

_LAUNCH = re.compile(r"(cuda|cu|hip)(Ext|Module)*Launch(Cooperative)?Kernel")
COMPILED_GRAPH = "## Call CompiledFxGraph"


@dataclass(frozen=True)
class TensorSpec:
    """A tensor argument, as the profiler saw it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_repeat: bool = False  # an earlier argument is the same tensor, as in `x * x`

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """A broadcast dimension has stride 0, and is read from one place."""
        sizes = (size for size, stride in zip(self.shape, self.strides, strict=False) if stride or not size)
        return math.prod(sizes) * self.dtype.itemsize


def _attach_nodes(profile: Any, events: Iterable[Event]) -> None:
    """Only the profiler's other tree has the dtypes in a list of tensors, and each tensor's identity."""
    nodes, pending = {}, profile.kineto_results.experimental_event_tree()
    operator = torch._C._profiler._EventType.TorchOp
    while pending:
        if (node := pending.pop()).tag == operator:
            nodes[node.correlation_id] = node
            pending += node.children
    for event in events:
        event.node = nodes.get(event.raw.correlation_id())


class Event:
    """An operator, or a named range. Bytes and device time include those of its children."""

    __slots__ = (
        "allocated",
        "allocations",
        "children",
        "end",
        "kept",
        "launches",
        "lost_kernels",
        "name",
        "node",
        "raw",
        "start",
    )

    def __init__(self, name: str, start: int, end: int, raw: Any) -> None:
        self.name, self.start, self.end, self.raw = name, start, end, raw
        self.node: Any = None
        self.children: list[Event] = []
        self.launches: list[tuple[str, int]] = []  # device kernels: name, nanoseconds
        self.allocations = self.allocated = self.kept = 0
        self.lost_kernels = 0  # launched, and missing from the recording

    def arguments(self) -> tuple[list[list[TensorSpec]], list[Any]]:
        """For each argument the tensors in it, and for each argument its value if it is no tensor."""
        tensors, seen = [], set[int]()
        with private("xray"):
            for argument in self.node.extra_fields.inputs if self.node else ():
                tensors.append(specs := list[TensorSpec]())
                for t in argument if isinstance(argument, list) else [argument]:
                    if hasattr(t, "strides"):
                        specs.append(
                            TensorSpec(tuple(t.sizes), tuple(t.strides), t.dtype, t.impl_ptr in seen)
                        )
                        seen.add(t.impl_ptr)
            return tensors, self.raw.concrete_inputs()


def outermost_spans(profile: Any, wanted: Callable[[str], bool]) -> list[tuple[str, int, int]]:
    """Name, start and duration of the root events, and of the outermost `wanted` events under them."""
    spans = []
    with private("xray"):
        pending = [(node, True) for node in profile.kineto_results.experimental_event_tree()]
        while pending:
            node, root = pending.pop()
            name = node.name
            if (found := wanted(name)) or root:
                spans.append((name, node.start_time_ns, node.duration_time_ns))
            if not found:
                pending += [(child, False) for child in node.children]
    return spans


def event_tree(profile: Any, device: torch.device) -> list[Event]:
    """The outermost events of every thread, in order of time.

    `profile.events()` builds the same tree with every field of every event, at many times the cost.
    """
    threads: dict[int, list[Event]] = defaultdict(list)
    launches: dict[int, list[tuple[str, int]]] = defaultdict(list)
    allocations, requests, answered = [], {}, set()
    on_gpu = device.type != "cpu"
    with private("xray"):
        for raw in profile.kineto_results.events():
            name = raw.name()
            if name == ALLOCATION:
                allocations.append(raw)
            elif on_gpu and raw.device_type().name != "CPU":
                if not raw.is_user_annotation():
                    launches[raw.linked_correlation_id()].append((name, raw.duration_ns()))
                    answered.add(raw.correlation_id())
            elif on_gpu and (raw.linked_correlation_id() or re.match(r"cu(da)?[A-Z]", name)):
                # A call into the CUDA runtime. Its id is of another series, and its kernel has the same.
                if _LAUNCH.match(name):
                    requests[raw.correlation_id()] = raw.linked_correlation_id()
            else:
                start = raw.start_ns()
                threads[raw.start_thread_id()].append(Event(name, start, start + raw.duration_ns(), raw))
        allocations.sort(key=methodcaller("start_ns"))
        times = [raw.start_ns() for raw in allocations]
        for event in itertools.chain(*threads.values()):
            if not event.name.startswith(MARK):  # so that those of a paused recording are never read
                during = allocations[bisect_left(times, event.start) : bisect_left(times, event.end)]
                sizes = [raw.nbytes() for raw in during if raw.device_type().name.lower() == device.type]
                taken = [size for size in sizes if size > 0]
                event.allocations, event.allocated, event.kept = len(taken), sum(taken), sum(sizes)
        _attach_nodes(profile, itertools.chain(*threads.values()))
        lost = Counter(operator for request, operator in requests.items() if request not in answered)
        roots = [root for events in threads.values() for root in _nest(events, launches, lost)]
    return sorted(roots, key=lambda event: event.start)


def _nest(events: list[Event], launches: dict[int, list[tuple[str, int]]], lost: Counter[int]) -> list[Event]:
    roots: list[Event] = []
    stack: list[Event] = []
    for event in sorted(events, key=lambda event: (event.start, -event.end)):
        while stack and stack[-1].end <= event.start:
            stack.pop()
        (stack[-1].children if stack else roots).append(event)
        stack.append(event)
        if launches and (launched := launches.pop(event.raw.correlation_id(), None)):
            for parent in stack:
                parent.launches += launched
        if lost and (count := lost.pop(event.raw.correlation_id(), 0)):
            for parent in stack:
                parent.lost_kernels += count
    return roots


def recording_switch() -> Callable[[bool], None]:
    """A function that pauses and resumes the recording of operators on this thread."""
    with private("xray"):
        return torch._C._autograd._enable_record_function


def saved_tensor_hooks_allowed() -> bool:
    with private("xray"):
        return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Schema:
    arguments: tuple[str, ...] = ()
    pointwise: bool = False
    view: bool = False
    decomposes: bool = False  # is defined as a call of other operators
    has_kernel: bool = False  # has code of its own for some device


@functools.cache
def schema_of(name: str) -> Schema:
    """What holds for some overload of the operator that the profiler calls `name`, as in "aten::add"."""
    namespace, _, short = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), short, None)
    if packet is None:
        return Schema()
    with private("xray"):
        overloads = [getattr(packet, overload) for overload in packet.overloads()]
        # TorchScript's own overloads, such as the sum of two ints, are unknown to the dispatcher.
        overloads = [op for op in overloads if torch._C._dispatch_has_kernel(op.name())]

        def registered(*keys: str) -> bool:
            has = torch._C._dispatch_has_kernel_for_dispatch_key
            return any(has(op.name(), key) for op in overloads for key in keys)

        return Schema(
            arguments=tuple(argument.name for argument in overloads[0]._schema.arguments)
            if overloads
            else (),
            pointwise=any(torch.Tag.pointwise in op.tags for op in overloads),
            view=any(op.is_view or torch.Tag.inplace_view in op.tags for op in overloads),
            decomposes=registered("CompositeImplicitAutograd"),
            has_kernel=registered("CPU", "CUDA"),
        )
