"""The outermost operators of a finished recording, with the memory that their tensors point to."""

from __future__ import annotations

import functools
import math
import re
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from labkit.internals.base import private
from labkit.internals.kernels import COMPILED_GRAPH, TensorSpec
from labkit.internals.profiler import ALLOCATION

COMPILED = "compiled code"
_CONVOLUTIONS = ("aten::convolution", "aten::_convolution")
_OPERATOR = re.compile(r"(?!autograd::|torch::|profiler::)\w+::\w+$")
# Calls into the CUDA runtime in which the host waits. A copy from or to pageable memory is one.
_WAIT = re.compile(r"(cuda|hip)(\w*Synchronize|Memcpy(WithStream|Async)?$)")


class TensorSeen(NamedTuple):
    pointer: int  # of its storage, which all views of it share
    shape: tuple[int, ...]
    dtype: torch.dtype
    read_elements: int  # fewer than its shape says if it is an expanded view
    is_on_the_host: bool = True

    @property
    def nbytes(self) -> int:
        return self.read_elements * self.dtype.itemsize


@dataclass(slots=True, eq=False)
class OperatorEvent:
    name: str  # without "aten::"
    time_ns: int
    seconds: float
    node: Any = field(repr=False)
    device_seconds: float = 0.0  # of the kernels and copies that it queued on a GPU
    waited_seconds: float = 0.0  # the part of `seconds` in which the host waited for the GPU

    def arguments(self) -> tuple[list[list[TensorSeen]], str]:
        """For each argument the tensors in it, and all other arguments as text."""
        tensors, others = [], []
        with private("diagnose"):
            metadata = torch._C._profiler._TensorMetadata
            for value in self.node.extra_fields.inputs:
                items = value if isinstance(value, list) else [value]
                tensors.append([_seen(item) for item in items if isinstance(item, metadata)])
                others += [] if tensors[-1] else [value]
        return tensors, repr(others)


def _seen(tensor: Any) -> TensorSeen:
    shape, strides = tuple(tensor.sizes), tensor.strides
    read = [size for size, stride in zip(shape, strides, strict=False) if stride or not size]
    return TensorSeen(tensor.storage_data_ptr or 0, shape, tensor.dtype, math.prod(read), tensor.device.type == "cpu")


def _gpu_times(profile: Any) -> tuple[Counter[int], Counter[int]]:
    """Nanoseconds of device work and of waiting, by the id of the operator that caused them."""
    work, waits = Counter[int](), Counter[int]()
    for raw in profile.kineto_results.events():
        if raw.device_type().name != "CPU":
            work[raw.linked_correlation_id()] += 0 if raw.is_user_annotation() else raw.duration_ns()
        elif _WAIT.match(raw.name()):
            waits[raw.linked_correlation_id()] += raw.duration_ns()
    return work, waits


KernelSeen = tuple[str, list[list[TensorSpec]], list[Any]]  # its name, its tensors and its other arguments


class Reader:
    def __init__(self, profile: Any) -> None:
        self._profile = profile

    def outermost_operators(self, on_gpu: bool) -> list[OperatorEvent]:
        """In order of time. A compiled graph counts as one, and so does a wait for the GPU outside any."""
        found = []
        with private("diagnose"):
            work, waits = _gpu_times(self._profile) if on_gpu else (Counter(), Counter())
            of_torch = torch._C._profiler._EventType.TorchOp
            pending = self._profile.kineto_results.experimental_event_tree()
            while pending:
                name = (node := pending.pop()).name
                if on_gpu and _WAIT.match(name):
                    seconds = node.duration_time_ns / 1e9
                    found.append(OperatorEvent("synchronize", node.start_time_ns, seconds, None, 0, seconds))
                elif _OPERATOR.match(name) or name.startswith(COMPILED_GRAPH):
                    name = COMPILED if name.startswith(COMPILED_GRAPH) else name.removeprefix("aten::")
                    operator = OperatorEvent(sys.intern(name), node.start_time_ns, node.duration_time_ns / 1e9, node)
                    found.append(operator)
                    inner = [node] if on_gpu else []
                    for part in inner:
                        inner += [child for child in part.children if child.tag == of_torch]
                        operator.device_seconds += work[part.correlation_id] / 1e9
                        operator.waited_seconds += waits[part.correlation_id] / 1e9
                else:
                    pending += node.children
        return sorted(found, key=lambda operator: operator.time_ns)

    def kernels_in(
        self, operator: OperatorEvent, is_counted: Callable[[str], bool], does_work: Callable[[str], bool]
    ) -> list[KernelSeen]:
        """The outermost operators in it that are counted, and where there is none, the one that does work."""

        def search(node: Any) -> list[Any]:
            if is_counted(name := node.name):
                return [node]
            inner = [found for child in node.children if child.name != ALLOCATION for found in search(child)]
            return inner or [node] * (name.startswith("aten::") and does_work(name))

        with private("diagnose"):
            return [self._kernel(node) for node in search(operator.node)] if operator.node else []

    def _kernel(self, node: Any) -> KernelSeen:
        values = node.extra_fields.inputs
        lists = (value if isinstance(value, list) else [value] for value in values)
        tensors = [
            [TensorSpec(tuple(t.sizes), tuple(t.strides), t.dtype) for t in items if hasattr(t, "strides")]
            for items in lists
        ]
        if "convolution" in node.name and node.correlation_id in self._convolutions:
            values = self._convolutions[node.correlation_id].concrete_inputs()
        return node.name, tensors, values

    @functools.cached_property
    def _convolutions(self) -> dict[int, Any]:
        """Only the profiler's flat list of events has arguments that are lists of integers, such as strides."""
        events = self._profile.kineto_results.events()
        return {raw.correlation_id(): raw for raw in events if raw.name().startswith(_CONVOLUTIONS)}
