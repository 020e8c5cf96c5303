"""Turns the profiler's record of an inspected stretch into plain data."""

from __future__ import annotations

import heapq
from collections.abc import Iterator

import torch

from labkit.internals.kernels import TensorSpec, schema_of
from labkit.internals.operator_log import OperatorEvent, Reader, TensorSeen
from labkit.internals.profiler import AllocatorEvent, Mark, allocator_events
from labkit.layers.costs import base_name, cost_of, flop_formula
from labkit.layers.kernel_stats import NO_WORK
from labkit.memory.account import Account, devices_counted
from labkit.memory.recording import Are
from labkit.recording.data import FirstStep, Inspected, Live, Operator, Peak, Released, Stretch, Work
from labkit.recording.frames import Stack
from labkit.recording.inspection import Inspection, StepEnded
from labkit.recording.trace import trace_of


def _does_work(name: str) -> bool:
    schema = schema_of(name)
    return schema.has_kernel and not (schema.view or base_name(name).startswith(NO_WORK))


class _Reading:
    """One pass over an inspection's record, in order of time."""

    def __init__(self, inspection: Inspection) -> None:
        self._inspection, self._events = inspection, allocator_events(inspection.profile)
        self._reader = Reader(inspection.profile)
        self._devices = devices_counted(self._events, inspection.before)
        self._account = Account(inspection.before, self._devices)
        self._stacks: list[Stack | None] = [None] * len(self._account.lives)
        self._log: list[Operator | Released] = []
        self._first_step: FirstStep | None = None
        self._operators = self._allocations = self._allocated = 0
        self._shared: dict[object, object] = {}  # a loop repeats the same shapes and costs many times

    def read(self) -> Inspected:
        inspection = self._inspection
        operators = self._reader.outermost_operators()
        waiting: list[OperatorEvent | AllocatorEvent] = []  # for the mark that says whose they are
        marks = []
        for event in heapq.merge(operators, self._events, key=lambda event: event.time_ns):
            if not isinstance(event, Mark):
                waiting.append(event)
                if isinstance(event, AllocatorEvent):
                    self._account.add(event)
            elif isinstance(fact := inspection.marks[int(event.name)], Stretch):
                self._charge(fact, waiting)
                self._stacks += [fact.stack] * (len(self._account.lives) - len(self._stacks))
                waiting = []
                marks.append((event.time_ns, fact))
            elif isinstance(fact, StepEnded):
                self._first_step = self._first_step or self._counts()
            else:
                self._account.add(fact)
        return Inspected(
            inspection.seconds,
            inspection.profiled_seconds,
            tuple(self._log),
            inspection.nodes,
            max(inspection.steps, 1),
            (self._first_step or self._counts()) if inspection.whole else None,
            frozenset(self._weights()),
            self._peak(),
            inspection.graph_bytes,
            trace_of(inspection.profile) if inspection.activity else None,
            tuple(marks) if inspection.activity else (),
            inspection.first_mark_at
            - next((e.time_ns for e in self._events if isinstance(e, Mark)), 0) / 1e9,
        )

    def _counts(self) -> FirstStep:
        return FirstStep(self._operators, self._allocations, self._allocated)

    def _weights(self) -> Iterator[int]:
        blocks, marks = self._inspection.before.blocks, self._inspection.marks
        yield from (pointer for (_, pointer), known in blocks.items() if known.block.kind == "weights")
        yield from (p for m in marks if isinstance(m, Are) and m.kind == "weights" for _, p in m.addresses)

    def _charge(self, stretch: Stretch, events: list[OperatorEvent | AllocatorEvent]) -> None:
        running: OperatorEvent | None = None
        outputs: dict[int, int] = {}
        for event in [*events, None]:
            over = running and (event is None or event.time_ns > running.time_ns + running.seconds * 1e9)
            if running and (over or isinstance(event, OperatorEvent)):
                self._operators += 1
                self._log.append(self._operator(stretch, running, outputs))
                running, outputs = None, {}
            if isinstance(event, OperatorEvent):
                running = event
            elif event is not None and event.nbytes > 0:
                self._allocations += event.device in self._devices
                self._allocated += event.nbytes * (event.device in self._devices)
                if running:
                    outputs[event.pointer] = event.nbytes
            elif event is not None and outputs.pop(event.pointer, None) is None:
                self._log.append(Released(event.pointer))

    def _operator(self, stretch: Stretch, event: OperatorEvent, outputs: dict[int, int]) -> Operator:
        operator = Operator(
            stretch,
            event.name,
            event.seconds,
            event.time_ns,
            self._work(event, sum(outputs.values())),
            outputs=tuple(outputs.items()),
        )
        if stretch.backward_at is not None or self._inspection.is_optimizing(stretch):
            return operator
        arguments, others = event.arguments()
        inputs = tuple(self._share(tensor) for argument in arguments for tensor in argument)
        first = len(arguments[0]) if arguments else 0
        return operator._replace(inputs=inputs, first_argument=first, options=hash(others))

    def _share(self, tensor: TensorSeen) -> TensorSeen:
        return tensor._replace(shape=self._shared.setdefault(tensor.shape, tensor.shape))  # type: ignore[arg-type]

    def _work(self, event: OperatorEvent, result_bytes: int) -> Work:
        """Of the kernels inside it. Its result counts once, with the last of them."""
        kernels = self._reader.kernels_in(event, lambda name: bool(flop_formula(name)), _does_work)
        flops = nbytes = most = 0
        dtype = torch.float32
        for number, (name, tensors, values) in enumerate(kernels, 1):
            cost = cost_of(name, tensors, values, result_bytes * (number == len(kernels)))
            flops, nbytes = flops + cost.flops, nbytes + cost.nbytes
            if cost.flops > most:
                most, dtype = cost.flops, _largest(tensors).dtype
        return Work(flops, nbytes, dtype)

    def _peak(self) -> Peak:
        stacks = {id(life): stack for life, stack in zip(self._account.lives, self._stacks, strict=False)}
        live = tuple(
            Live(life.block, life.kind, stacks.get(id(life))) for life in self._account.at_the_peak()
        )
        return Peak(max(self._account.levels), ", ".join(map(str, self._devices)), live)


def _largest(tensors: list[list[TensorSpec]]) -> TensorSpec:
    return max((tensor for argument in tensors for tensor in argument), key=lambda tensor: tensor.numel)


def read_inspection(inspection: Inspection) -> Inspected:
    return _Reading(inspection).read()
