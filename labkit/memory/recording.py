"""Runs a call under the profiler, and marks in its record what the allocator cannot know.

The marks say which line has just run, which blocks are gradients or are saved for backward, and when a block
from before the call is freed. Saved-tensor hooks would tell too, but they switch the version check off, so
the saved tensors are read from the graph.
"""

from __future__ import annotations

import itertools
import weakref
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
from labkit.core.trees import tensors_in
from labkit.internals import autograd, nodes, profiler
from labkit.memory.inventory import Address, Inventory, addresses_of
from labkit.memory.result import Kind

# The profiler takes about 2 KB for each event when it stops, and an operator makes about ten events.
MOST_EVENTS = 300_000
_EVENTS_OF_A_NODE = 14
# It does not say how many it holds, so they are estimated: a step of Python that is quicker than this ran no
# operator, and a slower one made about one event a microsecond, up to what a line usually makes.
_NO_OPERATOR_S, _EVENT_S, _EVENTS_OF_A_STEP = 2.5e-6, 1e-6, 30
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


class Recorder:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory, self._range = inventory, profiler.named_range()
        self._facts: dict[str, Fact] = {}
        self._numbers = itertools.count()  # a GPU's backward pass marks from another thread
        self._profiling, self._recording = ExitStack(), False
        self._line: Line | None = None
        self._events, self._left = 0.0, 0.0
        self._walked: set[int] = set()
        self.process_growth = 0
        self._nodes = 0  # made since the last backward pass

    def record(self, call: Call) -> tuple[list[profiler.AllocatorEvent | Fact], Any]:
        """Run the call. Returns the record, and its result."""
        process = psutil.Process()
        with profiler.without_profiler_chatter(), ExitStack() as watching, self._profiling:
            watching.enter_context(autograd.around_backward(self._backward))
            for address, known in self._inventory.blocks.items():
                watching.callback(weakref.finalize(known.storage(), self._mark, Freed(address)).detach)
            self._watch_gradients(watching)
            profile = self._profiling.enter_context(profiler.profiler_for(memory=True))
            resident = process.memory_info().rss
            self._recording, self._left = True, clock.now()
            result = follow_lines(call.job, self._on_event)
            self.process_growth = process.memory_info().rss - resident
            self._note_graph(tensors_in(result))
            self._mark(Ran(self._line))
            complete, self._recording = self._recording, False
        require_work_done(result, call.name)
        if not complete:
            raise TooLarge("footprint", f"about {MOST_EVENTS // 10:,} operators")
        events = profiler.allocator_events(profile)
        return [self._facts[e.name] if isinstance(e, profiler.Mark) else e for e in events], result

    def _watch_gradients(self, watching: ExitStack) -> None:
        for ref in self._inventory.trainable:
            if (leaf := ref()) is not None:
                watching.enter_context(leaf.register_post_accumulate_grad_hook(self._gradient))

    def _mark(self, fact: Fact) -> None:
        if self._recording:
            self._facts[name := str(next(self._numbers))] = fact
            with self._range(profiler.MARK + name):
                self._events += 1

    def _spend(self, events: float) -> None:
        """Past the limit the recording stops. The call goes on to its end, since its effects are real."""
        self._events += events
        if self._events > MOST_EVENTS:
            self._recording = False
            self._profiling.close()

    def _on_event(self, event: str, line: Line | None, value: Any) -> None:
        seconds = clock.now() - self._left
        if not self._recording or autograd.backward_id() >= 0:
            return
        slow = seconds > _NO_OPERATOR_S
        if line != self._line:
            if slow or len(self._facts) < _ALWAYS_MARKED:
                self._mark(Ran(self._line))
            self._line = line
        if event == "return":
            parts = value.values() if isinstance(value, dict) else value if type(value) is tuple else [value]
            self._note_graph([part for part in itertools.islice(parts, 16) if isinstance(part, Tensor)])
        self._spend(min(seconds / _EVENT_S, _EVENTS_OF_A_STEP) * slow)
        self._left = clock.now()

    def _note_graph(self, tensors: list[Tensor]) -> None:
        if self._recording and (roots := nodes.roots_of(tensors)):
            new = nodes.nodes_behind(roots, lambda node: nodes.position_of(node) in self._walked)
            self._walked.update(map(nodes.position_of, new))
            self._nodes += len(new)
            if saved := addresses_of(t for node in new for t in nodes.saved_by(node)):
                self._mark(Are("saved activations", saved))

    @contextmanager
    def _backward(self, outputs: Any) -> Iterator[None]:
        self._note_graph(tensors_in(outputs))
        if self._recording and autograd.backward_id() < 0:
            self._spend(self._nodes * _EVENTS_OF_A_NODE)
            self._nodes = 0
        yield

    def _gradient(self, leaf: Tensor) -> None:
        self._mark(Are("gradients", addresses_of(tensors_in(leaf.grad))))
