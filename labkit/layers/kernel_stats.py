"""From the profiler's events of one call to operators, source lines and kernels."""

from __future__ import annotations

import bisect
import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from labkit.core.devices import about
from labkit.core.frames import Line
from labkit.core.trees import dtype_name
from labkit.internals.kernels import COMPILED_GRAPH, Event, TensorSpec, schema_of
from labkit.internals.profiler import MARK
from labkit.layers.costs import PRODUCTS, Cost, base_name, cost_of, flop_formula
from labkit.layers.evidence import GENERATED
from labkit.layers.interpreter import LineMarker
from labkit.layers.result import Kernel, SourceLine

# Registered as kernels, though they only call other operators.
WRAPPERS = frozenset(
    ("_transformer_encoder_layer_fwd", "_native_multi_head_attention", "_slow_conv2d_forward")
)
NO_WORK = ("empty", "new_empty", "resize", "set", "_unsafe_view", "unsafe_", "_local_scalar", "record_stream")
_LIBRARIES = {
    "cudnn": "cuDNN",
    "mkldnn": "oneDNN",
    "nnpack": "NNPACK",
    "flash_attention": "flash attention",
    "efficient_attention": "efficient attention",
}


def layout_of(shape: Sequence[int], strides: Sequence[int]) -> str:
    """How the elements lie in memory: contiguous, channels-last, permuted, broadcast or strided."""
    if len(shape) != len(strides):
        return "not strided"
    dims = [dim for dim, size in enumerate(shape) if size != 1]

    def dense(outermost_first: list[int]) -> bool:
        step = 1
        for dim in reversed(outermost_first):
            if strides[dim] != step:
                return False
            step *= shape[dim]
        return True

    if 0 in shape or dense(dims):
        return "contiguous"
    if any(strides[dim] == 0 for dim in dims):
        return "broadcast"
    if len(shape) in (4, 5) and dense(sorted(dims, key=lambda dim: dim == 1)):
        return "channels-last"
    return "permuted" if dense(sorted(dims, key=lambda dim: -strides[dim])) else "strided"


@functools.lru_cache(maxsize=4096)
def is_operator(name: str) -> bool:
    """The other events are ranges: autograd nodes, scripted functions, `record_function` and our marks."""
    if name.startswith(("aten::", COMPILED_GRAPH)):
        return True
    return "::" in name and name.replace("::", "_", 1).isidentifier() and bool(schema_of(name).arguments)


def operator_name(name: str) -> str:
    return "compiled graph" if name.startswith(COMPILED_GRAPH) else name.removeprefix("aten::")


def outermost(events: list[Event]) -> Iterator[Event]:
    for event in events:
        if is_operator(event.name):
            yield event
        else:
            yield from outermost(event.children)


def _family(event: Event) -> Iterator[Event]:
    yield event
    for child in event.children:
        yield from _family(child)


def _library(event: Event, names: str, device: torch.device) -> str:
    """Read from the names of the operators and kernels. BLAS leaves no name, and is known from the build."""
    for word, library in _LIBRARIES.items():
        if word in names:
            return library
    if not event.name.startswith("aten::"):
        return event.name.partition("::")[0]
    if base_name(event.name) in PRODUCTS or "slow_conv" in names:
        return about(device).matrix_library()
    return "ATen"


@dataclass
class _Sum:
    cost: Cost
    library: str
    dispatches: int
    calls: float = 0
    seconds: float = 0
    allocated: float = 0


@dataclass
class KernelStats:
    """Adds up one call. Where lines were sampled, each recorded event counts with its line's weight."""

    device: torch.device
    input_bytes: int
    allocations: float = 0
    allocated_bytes: float = 0
    sampled: bool = False
    lost_kernels: int = 0
    ran_backward: bool = False
    groups: dict[tuple[str, tuple[TensorSpec, ...], str, int], _Sum] = field(default_factory=dict)
    line_operators: dict[Line | None, dict[str, float]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(float))
    )
    line_seconds: dict[Line | None, float] = field(default_factory=lambda: defaultdict(float))

    def add_call(self, call: Event, marker: LineMarker) -> None:
        marks = sorted((event.start, event.name) for event in _family(call) if event.name in marker.lines)
        times = [start for start, _ in marks]
        self.lost_kernels = call.lost_kernels
        self.ran_backward = any(event.name.startswith("autograd::engine::") for event in _family(call))
        explained = 0.0
        for event in outermost(call.children):
            position = bisect.bisect_right(times, event.start)
            line = marker.lines[marks[position - 1][1]] if position else None
            weight = marker.weight(line)
            self.sampled |= weight > 1
            explained += weight * self._seconds(event)
            self.line_operators[line][operator_name(event.name)] += weight
            self.line_seconds[line] += weight * self._visit(event, weight)[0]
            self.allocations += weight * event.allocations
            self.allocated_bytes += weight * event.allocated
        # A replayed CUDA graph and a hand-launched Triton kernel belong to no operator. Nor do the kernels
        # of a loop's unrecorded visits, but the weights have counted those, give or take some sampling error.
        stray = self._seconds(call) - explained
        if self._on_device and stray > (0.2 * explained if self.sampled else 1e-9):
            cost = Cost(0, self.input_bytes, exact=False, counted=False)
            self.groups["kernels outside operators", (), "", 0] = _Sum(cost, "CUDA", 1, 1, stray)

    @functools.cached_property
    def _on_device(self) -> bool:
        """Whether times are those of the device's kernels, and not of the operators that launched them."""
        return about(self.device).profiler_activity is not None

    def _seconds(self, event: Event) -> float:
        return (sum(ns for _, ns in event.launches) if self._on_device else event.end - event.start) / 1e9

    def _visit(self, event: Event, weight: float) -> tuple[float, bool]:
        """Record the kernels at and under the event. Returns their time, and whether there was any."""
        if flop_formula(event.name):
            return self._record(event, self._seconds(event), event.allocated, weight), True
        children = list(outermost(event.children))
        inner = [self._visit(child, weight) for child in children]
        seconds, found = sum(time for time, _ in inner), any(works for _, works in inner)
        if not event.name.startswith(COMPILED_GRAPH):
            schema, short = schema_of(event.name), base_name(event.name)
            idle = schema.view or short.startswith(NO_WORK) or (schema.decomposes and not schema.has_kernel)
            delegates = short in WRAPPERS or short.startswith("_foreach") or not schema.has_kernel
            if idle or (found and delegates):
                return seconds, found
        own = max(0.0, self._seconds(event) - seconds)
        taken = sum(child.allocated for child, (_, works) in zip(children, inner, strict=True) if works)
        return seconds + self._record(event, own, event.allocated - taken, weight), True

    def _record(self, event: Event, seconds: float, allocated: int, weight: float) -> float:
        generated = event.name.startswith(COMPILED_GRAPH)
        tensors, values = ([], []) if generated else event.arguments()
        name = "generated code" if generated else operator_name(event.name)
        # Only integers and flags change a cost. A float, such as a step size, would split the group.
        options = str([value for value in values if isinstance(value, bool | list)])
        key = name, tuple(operand for argument in tensors for operand in argument), options, event.kept
        if key not in self.groups:
            family = [member.name for member in _family(event) if not member.name.startswith(MARK)]
            if generated:
                cost = Cost(0, self.input_bytes + allocated, exact=False, counted=False)
                self.groups[key] = _Sum(cost, GENERATED, len(family))
            else:
                names = " ".join(family + [kernel for kernel, _ in event.launches])
                cost = cost_of(event.name, tensors, values, event.kept)
                self.groups[key] = _Sum(cost, _library(event, names, self.device), len(family))
        total = self.groups[key]
        total.calls += weight
        total.seconds += weight * seconds
        total.allocated += weight * allocated
        return seconds

    def kernels(self) -> tuple[Kernel, ...]:
        kernels = []
        for (name, operands, _, _), total in self.groups.items():
            calls, cost = round(total.calls), total.cost
            shapes = [str(list(operand.shape)) for operand in operands if operand.shape]
            kernels.append(
                Kernel(
                    name=name,
                    library=total.library,
                    shapes=" ".join(shapes[:4]) + " …" * (len(shapes) > 4),
                    calls=calls,
                    seconds=max(total.seconds, 1e-9),
                    flops=calls * cost.flops,
                    nbytes=calls * cost.nbytes,
                    allocated_bytes=round(total.allocated),
                    dispatches=total.dispatches,
                    exact=cost.exact,
                    counted=cost.counted,
                    dtype=dtype_name(max(operands, key=lambda operand: operand.numel).dtype)
                    if operands
                    else "",
                )
            )
        return tuple(sorted(kernels, key=lambda kernel: -kernel.seconds))

    def lines(self) -> tuple[SourceLine, ...]:
        lines = [
            SourceLine(
                line.location if line else None,
                {name: round(count) for name, count in operators.items()},
                self.line_seconds[line],
            )
            for line, operators in self.line_operators.items()
        ]
        return tuple(sorted(lines, key=lambda line: -line.seconds))

    def layouts(self) -> dict[str, int]:
        """A product takes a transposed matrix at no cost, so that is not reported as permuted."""
        found: Counter[str] = Counter()
        for (name, operands, _, _), total in self.groups.items():
            for operand in operands:
                layout = layout_of(operand.shape, operand.strides)
                if layout == "permuted" and base_name(name) in PRODUCTS:
                    layout = "transposed"
                found[layout] += round(total.calls) * operand.nbytes
        return {layout: nbytes for layout, nbytes in found.most_common() if nbytes}

    def dtype(self) -> torch.dtype:
        """The floating-point type in which most of the arithmetic was done."""
        flops: dict[torch.dtype, float] = defaultdict(float)
        for (_, operands, _, _), total in self.groups.items():
            if (
                operands
                and (dtype := max(operands, key=lambda operand: operand.numel).dtype).is_floating_point
            ):
                flops[dtype] += total.calls * total.cost.flops
        return max(flops, key=flops.__getitem__, default=torch.float32)
