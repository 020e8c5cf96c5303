"""Runs a call many times, each time from the same state, and leaves that state as it was."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor, nn

from labkit.core.call import Call
from labkit.core.lines import run_traced
from labkit.core.reach import instances
from labkit.core.results import TooLarge
from labkit.core.settings import preserved_state
from labkit.core.snapshot import Snapshot, restoring
from labkit.core.trees import tensors_in
from labkit.internals import autograd, dynamo, nodes
from labkit.internals.dispatch import OperatorCounter, TooManyOperators
from labkit.internals.dynamo import starts_compiling


def discovering(
    snapshot: Snapshot, job: Callable[[], Any], also: Callable[[FrameType], None] = lambda frame: None
) -> Any:
    """Run `job`, and add each module and optimizer that runs to the snapshot, just before it does.

    This finds those that no walk can, such as one that a library keeps in a registry. It uses a trace
    function, because hooks on all modules would make compiled code compile again. `also` is shown every
    frame that starts.
    """
    module_call = autograd.module_call_code()

    def on_call(frame: FrameType, event: str, _: Any) -> None:
        also(frame)
        if frame.f_code is module_call:
            running = frame.f_locals["self"]
        elif (running := autograd.stepping_optimizer(frame)) is None:
            if starts_compiling(frame.f_code):  # the compiler runs modules of its own
                sys.settrace(None)
            return
        if not snapshot.has(running):
            snapshot.add({type(running).__name__: running})

    with autograd.instead_of_backward(functools.partial(_spare_older_graphs, snapshot.histories())):
        return run_traced(on_call, job)


def _spare_older_graphs(histories: dict[Any, str], request: autograd.BackwardRequest) -> Any:
    """Backward frees what the graph has saved, and that cannot be put back."""
    if histories and not request.keeps_graph and not dynamo.is_being_traced():
        behind = nodes.nodes_behind(nodes.roots_of(tensors_in(request.outputs)))
        for older in (node for node in behind if node in histories):
            if any(map(nodes.saved_by, nodes.nodes_behind([older]))):
                raise ValueError(
                    f"The call runs backward through the graph of `{histories[older]}`, which is older than "
                    "the call. The first of several runs would free it. Move that forward pass into the call."
                )
    return request.run()


class Repeats:
    """Hands out the call for each run. Get one from `repeating`."""

    def __init__(self, call: Call, snapshot: Snapshot) -> None:
        self.call, self.snapshot, self.runs, self.mutates = call, snapshot, 0, True
        self._copy: Call | None = None

    @property
    def tensors(self) -> list[Tensor]:
        """Those that the call reaches without getting copies of them, in a stable order."""
        return instances(Tensor, self.snapshot.found)

    @property
    def modules(self) -> list[nn.Module]:
        return instances(nn.Module, self.snapshot.found)

    def fresh(self, other: Call | None = None) -> Call:
        """Put everything back, and give the call, or one of the `others`, on new copies of its arguments."""
        self._copy = None
        if self.runs:
            self.snapshot.restore()
        self.runs += 1
        return (other or self.call).copy()

    def learn(
        self, run: Callable[[Call], Any] = Call.run, also: Callable[[FrameType], None] = lambda frame: None
    ) -> Any:
        """Run once, to find out what else the call reaches and what it changes. Returns its result."""
        copy = self.fresh()
        changed = copy.watch(self.call)
        result = discovering(self.snapshot, lambda: run(copy), also)
        self.mutates = changed()
        self._copy = None if self.mutates else copy
        return result

    def warm(self) -> Call:
        """Like `fresh`, but touches only what has been seen to change, so the caches stay warm."""
        if self.runs < 3:  # a cache may be filled by the second run too
            self.snapshot.restore()
        else:
            self.snapshot.rewind()
        self.runs += 1
        return self._copy or self.call.copy()


@contextmanager
def at_most(operators: int, instrument: str) -> Iterator[None]:
    """Count the operators that run inside, which takes no memory, and refuse a call that has too many."""
    try:
        with OperatorCounter(operators):
            yield
    except TooManyOperators:
        raise TooLarge(instrument, f"{operators:,} operators") from None


@contextmanager
def repeating(call: Call, *others: Call) -> Iterator[Repeats]:
    """`others` are calls of the same function on other arguments."""
    for each in (call, *others):
        if used_up := each.iterators():
            raise TypeError(
                f"An argument of {call.name} is an iterator ({type(used_up[0]).__name__}), which the "
                "first of several runs would use up. Pass a list, or one batch."
            )
    with preserved_state(), restoring(call.fn, **call.shared()) as snapshot:
        for each in others:
            snapshot.add(each.shared())
        repeats = Repeats(call, snapshot)
        try:
            yield repeats
        except Exception as error:
            if repeats.runs > 1 and not isinstance(error, TooLarge):
                for note in snapshot.notes():
                    error.add_note(f"This was run {repeats.runs} of {call.name}. {note}")
            raise
