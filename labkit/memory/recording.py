"""Runs a call under the profiler, and marks in its record what the allocator cannot know.

The marks say which line has just run, which blocks are gradients or are saved for backward, and when a block
from before the call is freed. Saved-tensor hooks would tell too, but they switch the version check off, so
the saved tensors are read from the graph.
"""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import psutil
from torch import Tensor

from labkit.core import clock
from labkit.core.call import Call, require_work_done
from labkit.core.frames import Line
from labkit.core.lines import follow_lines
from labkit.core.results import TooLarge
from labkit.core.settings import no_collections
from labkit.core.trees import tensors_in
from labkit.internals import autograd, dynamo, nodes, profiler
from labkit.internals.tensors import is_imaginary
from labkit.memory.inventory import Address, Inventory, addresses_of
from labkit.memory.result import Kind

MOST_RECORDS = 1_000_000  # allocations, releases and marks
MOST_NODES = 20_000  # in one backward pass, during which the profiler cannot be restarted

# The profiler takes about 2 KB for each event when it stops, so a long call is recorded in pieces. It does
# not say how many events it holds. A step of Python that is quicker than `_NO_OPERATOR_S` made none, and a
# slower one at most one a microsecond, up to what a long line makes. The true count is often far lower.
_NO_OPERATOR_S, _EVENT_S, _EVENTS_OF_A_STEP, _EVENTS_OF_A_NODE = 2.5e-6, 1e-6, 60, 15
_EVENTS_OF_A_PIECE, _EVENTS_WITHOUT_A_PAUSE = 100_000, 1_000_000
_ALWAYS_MARKED = 20_000  # lines. After them, one that ran no operator gets no mark


class Ran(NamedTuple):
    """What was allocated since the last such mark, this line allocated."""

    line: Line | None


class Are(NamedTuple):
    kind: Kind
    addresses: list[Address]


class Freed(NamedTuple):
    address: Address


Fact = Ran | Are | Freed


def saved_behind(tensors: list[Tensor], walked: set[int]) -> list[Address]:
    """What the graph behind the tensors keeps for backward, but for the nodes in `walked`, which grows."""
    if not (roots := nodes.roots_of(tensors)):
        return []
    new = nodes.nodes_behind(roots, lambda node: nodes.position_of(node) in walked)
    walked.update(map(nodes.position_of, new))
    return addresses_of(t for node in new for t in nodes.saved_by(node))


class Recorder:
    def __init__(self, inventory: Inventory) -> None:
        self.record: list[profiler.AllocatorEvent | Fact] = []
        self.process_growth, self.met_imaginary = 0, False
        self._inventory, self._range = inventory, profiler.named_range()
        self._facts: dict[str, Fact] = {}
        self._numbers = itertools.count()  # a GPU's backward pass marks from another thread
        self._profile: Any = None
        self._exceeded = ""  # the limit at which the recording stopped, if it did
        self._line: Line | None = None
        self._lines = self._open_ranges = 0
        self._events = self._left = 0.0
        self._walked: set[int] = set()
        self._thread = threading.get_ident()

    def run(self, call: Call) -> Any:
        """Past a limit the recording stops. The call goes on to its end, since its effects are real."""
        process = psutil.Process()
        with profiler.without_profiler_chatter(), ExitStack() as watching:
            watching.enter_context(autograd.around_backward(self._backward))
            self._inventory.watch(lambda address: self._mark(Freed(address)), self._gradient, watching)
            watching.callback(self._stop)
            self._start()
            resident = process.memory_info().rss
            result = follow_lines(call.job, self._on_event)
            self.process_growth = process.memory_info().rss - resident
            self.met_imaginary |= any(map(is_imaginary, tensors_in(result)))
            self._note_graph(tensors_in(result))
            self._mark(Ran(self._line))
        require_work_done(result, call.name)
        if self._exceeded:
            raise TooLarge("footprint", self._exceeded)
        return result

    def _start(self) -> None:
        self._profile = profiler.profiler_for(memory=True).__enter__()
        self._events, self._left = 0, clock.now()

    def _stop(self) -> None:
        if self._profile is not None:
            profile, self._profile = self._profile, None
            profile.__exit__(None, None, None)
            events, facts, self._facts = profiler.allocator_events(profile), self._facts, {}
            self.record += [facts[e.name] if isinstance(e, profiler.Mark) else e for e in events]

    def _give_up(self, limit: str) -> None:
        self._stop()
        self._exceeded, self.record = limit, []

    def _start_a_new_piece(self) -> None:
        if profiler.is_capturing_a_graph():
            return
        if self._open_ranges or profiler.may_be_in_a_range(sys._getframe()):
            if self._events > _EVENTS_WITHOUT_A_PAUSE:
                self._give_up(
                    "about 30,000 operators inside one `record_function`, optimizer step or checkpoint"
                )
            return
        with no_collections():  # a tensor that was freed between two pieces would be in neither
            self._stop()
            self._start()
        if len(self.record) > MOST_RECORDS:
            self._give_up(f"about {MOST_RECORDS // 5:,} operators")

    def _mark(self, fact: Fact) -> None:
        if self._profile is not None:
            self._facts[name := str(next(self._numbers))] = fact
            with self._range(profiler.MARK + name):
                self._events += 1

    def _on_event(self, event: str, line: Line | None, value: Any) -> None:
        seconds = clock.now() - self._left
        if self._profile is None or autograd.backward_id() >= 0:
            return
        slow = seconds > _NO_OPERATOR_S
        self._events += min(seconds / _EVENT_S, _EVENTS_OF_A_STEP) * slow
        if line != self._line:
            self._lines += 1
            if slow or self._lines < _ALWAYS_MARKED:
                self._mark(Ran(self._line))
            self._line = line
        if event == "call":
            self._open_ranges += profiler.range_depth_change(value)
        elif event == "return":
            parts = value.values() if isinstance(value, dict) else value if type(value) is tuple else [value]
            self._note_graph([part for part in itertools.islice(parts, 16) if isinstance(part, Tensor)])
        if event != "call" and self._events > _EVENTS_OF_A_PIECE:
            self._start_a_new_piece()
        self._left = clock.now()

    def _note_graph(self, tensors: list[Tensor]) -> None:
        if self._profile is not None and (saved := saved_behind(tensors, self._walked)):
            self._mark(Are("saved activations", saved))

    @contextmanager
    def _backward(self, outputs: Any) -> Iterator[None]:
        if self._profile is not None and autograd.backward_id() < 0 and threading.get_ident() == self._thread:
            self._note_graph(tensors := tensors_in(outputs))
            self.met_imaginary |= not dynamo.is_being_traced() and any(map(is_imaginary, tensors))
            size = len(nodes.nodes_behind(nodes.roots_of(tensors)))
            if size > MOST_NODES:
                self._give_up(f"{MOST_NODES:,} operators in one backward pass")
            elif self._events + size * _EVENTS_OF_A_NODE > _EVENTS_OF_A_PIECE:
                self._start_a_new_piece()
            self._events += size * _EVENTS_OF_A_NODE
        yield

    def _gradient(self, leaf: Tensor) -> None:
        self._mark(Are("gradients", addresses_of(tensors_in(leaf.grad))))
