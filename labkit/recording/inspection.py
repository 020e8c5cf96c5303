"""One inspected stretch of the program, usually a step: which operators each place ran, and for how long.

The trace function says where the program is. Each node of a backward pass gets a hook that says which
place made that node, and that is how backward's time and memory reach the forward line.
"""

from __future__ import annotations

import functools
import itertools
import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple

import psutil

from labkit.core import clock
from labkit.core.devices import CPU, about, accelerators_in_use
from labkit.core.frames import Line
from labkit.core.trees import tensors_in
from labkit.internals import nodes, profiler
from labkit.internals.kernels import recording_switch
from labkit.internals.tensors import has_plain_memory
from labkit.memory.inventory import Inventory, addresses_of
from labkit.memory.recording import Are, Fact, Freed
from labkit.recording.data import EARLIER_NODES, Stretch
from labkit.recording.frames import Role, Stack, role_of
from labkit.recording.seconds import Seconds
from labkit.recording.stacks import Stacks, own_work

# The profiler does not say how many events it holds, so they are estimated. Each takes about 2 KB and
# 15 µs when the profiler stops. Past the limit the profiler is stopped, and places are still timed.
MOST_EVENTS = 60_000
EVENT_S, _EVENTS_OF_A_PAUSE, _EVENTS_OF_A_NODE = 15e-6, 6, 12
MOST_PAUSES = 150_000  # past this the inspection ends. Each takes about 2 µs
MOST_NODES = 100_000
_NO_OPERATOR_S = 2.5e-6  # a quicker piece of Python ran no operator
_HEAP_CHECK_S, _HEAP_GROWTH = 0.02, 2**29


class StepEnded(NamedTuple):
    step: int


class _Heap:
    """The profiler's small records settle between freed tensors, so that glibc cannot use that memory again.

    A loop that allocates 4 MiB 256 times then takes a gigabyte, unless the free pages are given back.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._resident, self._checked = self._process.memory_info().rss, clock.now()

    def keep_small(self, now: float) -> None:
        if now > self._checked + _HEAP_CHECK_S:
            if self._process.memory_info().rss > self._resident + _HEAP_GROWTH:
                about(CPU).release_cached_memory()
                self._resident = self._process.memory_info().rss
            self._checked = clock.now()


class Inspection:
    """`gave_up` is called when a limit or the compiler ends the inspection before its steps are over.

    Nodes with a position below `old_nodes` are more than a step old.
    """

    def __init__(
        self, before: Inventory, stacks: Stacks, stack: Stack, old_nodes: int, gave_up: Callable[[], None]
    ) -> None:
        self.before, self._stacks = before, stacks
        self.graph_bytes: dict[Line, int] = {}
        self._model_line: Line | None = None
        self._optimizing: dict[Stack, bool] = {}
        self.seconds: Seconds[Stretch] = Seconds()
        self.profiled_seconds: Seconds[Stretch] = Seconds()  # the part that the profiler saw too
        self.nodes: Counter[Stretch] = Counter()
        self.marks: list[Stretch | Fact | StepEnded] = []  # a Stretch comes after the operators that it ran
        self.profile: Any = None
        self.first_mark_at = 0.0
        self.events = self.steps = 0
        self.whole = True  # whether the profiler saw all of it
        self.compiled = False
        self.missed_a_forward = False  # a GAN's step begins between a forward pass and its backward
        self._old_nodes = old_nodes
        self.activity = next((about(d).profiler_activity for d in accelerators_in_use()), None)
        self._gave_up, self._current = gave_up, Stretch(stack)
        self._pauses, self._since = 0, 0.0
        self._first_node = self._next_node = nodes.next_position()
        self._node_ends: list[int] = []  # nodes below each of these were made at the stack beside it
        self._node_stacks: list[Stack] = []
        self._backward_at: Line | None = None
        self._ranges: list[Any] = []
        self._range, self._record = profiler.named_range(), recording_switch()
        self._recording = self._running = False
        self._watching, self._heap = ExitStack(), _Heap()

    def start(self) -> None:
        self.before.trainable.clear()
        self.before.on_release(self._released, self._watching)
        self._watching.enter_context(profiler.without_allocator_warnings())
        with profiler.without_profiler_chatter():
            self.profile = profiler.profiler_for(self.activity, shapes=True, memory=True).__enter__()
        self._recording = self._running = True
        self._since = clock.now()

    def stop_profiler(self, anywhere: bool = False) -> bool:
        """Returns whether it has stopped. In a range of torch's or a graph capture, it is only paused."""
        if self._running:
            self._recording = False
            in_a_range = profiler.may_be_in_a_range(sys._getframe(), profiler.OPENS_PYTHON_RANGES)
            if not anywhere and (in_a_range or profiler.is_capturing_a_graph()):
                self._record(False)
                return False
            self._running = False
            self._record(True)
            while self._ranges:
                profiler.close_range(self._ranges.pop())
            with self._watching, profiler.without_profiler_chatter():
                self.profile.__exit__(None, None, None)
        return True

    def mark(self, fact: Stretch | Fact | StepEnded) -> None:
        if self._recording:
            with self._range(f"{profiler.MARK}{len(self.marks)}"):
                self.marks.append(fact)
            self.first_mark_at = self.first_mark_at or clock.now()

    @own_work
    def _released(self, address: Any) -> None:
        self.mark(Freed(address))

    def note_range(self, record_function: Any, opens: bool) -> None:
        if opens:
            self._ranges.append(record_function)
        elif record_function in self._ranges:
            self._ranges.remove(record_function)

    def abandon(self) -> None:
        self.compiled, self.whole = True, False
        self._gave_up()

    def pause(self) -> Stretch:
        seconds, current = clock.now() - self._since, self._current
        self.seconds[current] += seconds
        self._pauses += 1
        if self._recording:
            self.profiled_seconds[current] += seconds
        if seconds > _NO_OPERATOR_S:
            self.events += _EVENTS_OF_A_PAUSE
            self.mark(current)
            self._heap.keep_small(self._since + seconds)
        return current

    def resume(self, stack: Stack | None) -> None:
        if stack is None:
            self.go_back(self._current)
        elif self._backward_at is None:
            self.go_back(Stretch(stack))
        else:  # Python that runs inside backward: a hook, a custom Function, or a checkpoint's second forward
            self.go_back(
                Stretch(stack, self._backward_at, inside=self._current.inside or self._current.stack)
            )

    def is_optimizing(self, stretch: Stretch) -> bool:
        """Whether this is the optimizer's own code, and not a closure that it has called."""
        if stretch.stack not in self._optimizing:
            roles = (role_of(frame.function, self._stacks.ownership) for frame in stretch.stack.frames)
            self._optimizing[stretch.stack] = next(roles, None) is Role.OPTIMIZER
        return self._optimizing[stretch.stack]

    def await_the_result(self, line: Line) -> None:
        """Note what the graph of the model's result holds, for a call that no backward pass may follow."""
        self._model_line = line

    def model_returned(self, frame: FrameType, result: Any) -> None:
        if self._model_line and self._stacks.frames(frame, Role.MODULE) == [frame]:
            line, self._model_line = self._model_line, None
            graph = nodes.nodes_behind(nodes.roots_of(tensors_in(result)), self._is_older)
            saved = [t for node in graph for t in nodes.saved_by(node) if has_plain_memory(t)]
            self.mark(Are("saved activations", addresses_of(saved)))
            sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
            older = {pointer for _, pointer in self.before.blocks}
            self.graph_bytes[line] = sum(size for pointer, size in sizes.items() if pointer not in older)

    def _is_older(self, node: Any) -> bool:
        return nodes.position_of(node) < self._first_node

    def go_back(self, to: Stretch) -> None:
        if to is not self._current and (position := nodes.next_position()) > self._next_node:
            self._note_nodes(position)
        self._current = to
        if self._pauses > MOST_PAUSES:
            self.whole = False
            self._gave_up()
        elif self._recording and self.events > MOST_EVENTS and self._backward_at is None:
            self.whole = False
            self.stop_profiler()
        self._since = clock.now()

    def _note_nodes(self, position: int) -> None:
        self._next_node = position
        self._node_ends.append(position)
        self._node_stacks.append(self._current.stack)

    def _maker_of(self, node: Any) -> Stack | None:
        """Where the node was made. None if that was before the inspection, or on another thread."""
        index = bisect_right(self._node_ends, position := nodes.position_of(node))
        return self._node_stacks[index] if self._first_node <= position < self._next_node else None

    def follow_backward(self, outputs: Any, line: Line, leaving: ExitStack) -> None:
        """Hook the nodes of a backward pass that is about to start. Closing `leaving` unhooks them."""
        caller = self.pause()
        self._note_nodes(nodes.next_position())
        counted = itertools.count()
        graph = nodes.nodes_behind(nodes.roots_of(tensors_in(outputs)), lambda _: next(counted) > MOST_NODES)
        outer, line = self._backward_at, self._backward_at or line
        self.events += len(graph) * _EVENTS_OF_A_NODE
        if self._recording and self.events > MOST_EVENTS and outer is None:
            self.whole = False
            self.stop_profiler()
        # An accumulator outlives the step, so it gets no hook, and its time goes to the node before it.
        leaves = [node.variable for node in graph if nodes.is_accumulator(node)]
        graph = [node for node in graph if not nodes.is_accumulator(node)]
        if self._recording:
            self.mark(Are("saved activations", addresses_of(t for n in graph for t in nodes.saved_by(n))))
        newer: set[Any] = set()
        for node in graph:
            if maker := self._maker_of(node):
                stretch = Stretch(maker, line, node.name())
                newer.add(node)
            elif any(parent in newer for parent, _ in node.next_functions):
                # Each thread numbers its own nodes. One that leads to a node of this step is not older.
                stretch = Stretch(caller.stack, line, node.name())
                newer.add(node)
            else:
                is_old = nodes.position_of(node) < self._old_nodes
                stretch = Stretch(caller.stack, line, EARLIER_NODES if is_old else "")
                self.missed_a_forward |= not is_old
            leaving.callback(node.register_prehook(functools.partial(self._node_starts, stretch)).remove)
        leaving.callback(self._backward_ended, caller, outer, leaves)
        self._backward_at = line
        self.go_back(Stretch(caller.stack, line))

    @own_work
    def _node_starts(self, stretch: Stretch, _: Any) -> None:
        self.pause()
        self.nodes[stretch] += 1
        self._current, self._since = stretch, clock.now()  # on a GPU this is another thread, so no `go_back`

    def _backward_ended(self, caller: Stretch, outer: Line | None, leaves: list[Any]) -> None:
        self.pause()
        if self._recording:
            self.mark(Are("gradients", addresses_of(tensors_in([leaf.grad for leaf in leaves]))))
        self._backward_at = outer
        self.go_back(caller)

    def end_step(self, step: int) -> None:
        self.go_back(self.pause())
        self.steps, self._old_nodes = self.steps + 1, self._first_node
        self.mark(StepEnded(step))
