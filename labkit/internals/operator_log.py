"""The outermost operators of a finished recording, with the memory that their tensors point to."""

from __future__ import annotations

import functools
import math
import re
import sys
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
    return TensorSeen(
        tensor.storage_data_ptr or 0, shape, tensor.dtype, math.prod(read), tensor.device.type == "cpu"
    )


KernelSeen = tuple[str, list[list[TensorSpec]], list[Any]]  # its name, its tensors and its other arguments


class Reader:
    def __init__(self, profile: Any) -> None:
        self._profile = profile

    def outermost_operators(self) -> list[OperatorEvent]:
        """In order of time. A compiled graph counts as one."""
        found = []
        with private("diagnose"):
            pending = self._profile.kineto_results.experimental_event_tree()
            while pending:
                name = (node := pending.pop()).name
                if _OPERATOR.match(name) or name.startswith(COMPILED_GRAPH):
                    name = sys.intern(
                        COMPILED if name.startswith(COMPILED_GRAPH) else name.removeprefix("aten::")
                    )
                    found.append(OperatorEvent(name, node.start_time_ns, node.duration_time_ns / 1e9, node))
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
            return [self._kernel(node) for node in search(operator.node)]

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
        """Only the profiler's flat list of events has the lists of integers, such as strides."""
        events = self._profile.kineto_results.events()
        return {raw.correlation_id(): raw for raw in events if raw.name().startswith(_CONVOLUTIONS)}
