"""Runs a patched step, to find out whether the patch is a cure. Every run is taken back."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    nullcontext,
    redirect_stderr,
    redirect_stdout,
)
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from labkit.core.call import Call
from labkit.core.reach import instances
from labkit.core.repeats import discovering
from labkit.core.settings import preserved_state
from labkit.core.snapshot import Snapshot
from labkit.core.trees import tensors_in
from labkit.core.values import as_intermediate
from labkit.edits import conditions
from labkit.edits.conditions import Condition
from labkit.edits.documents import Document
from labkit.edits.numerical import Leaves, gradient_objection
from labkit.edits.proof import Values, exact_differences, state_of, values_of
from labkit.edits.running import swapped
from labkit.inplace.blaming.clues import Case
from labkit.inplace.blaming.cures import Rebuild
from labkit.inplace.blaming.errors import watch
from labkit.inplace.blaming.sites import Sites
from labkit.inplace.blaming.watcher import Watcher
from labkit.internals import autograd
from labkit.internals.tensors import plainly
from labkit.internals.tensors import version as version_of

_LOSS = "the loss of backward pass"


@dataclass(frozen=True)
class Version:
    """The program with some edits: each edited document's new version, and layers to build again."""

    documents: Mapping[Document, Document] = field(default_factory=dict)
    rebuilds: Sequence[Rebuild] = ()


class Prover:
    def __init__(self, call: Call, snapshot: Snapshot, stays_compiled: bool) -> None:
        self._call, self._snapshot, self._stays_compiled = call, snapshot, stays_compiled
        self.runs = 0
        with plainly():
            held = instances(Tensor, snapshot.found)
            self._overwritten = [t for t in held if not t.is_leaf and version_of(t)]
        self._running = Version()
        self._with_gradients = True
        self._expected: list[tuple[Condition, Values, set[str]]] = []
        self._frees_graph: list[bool] = []  # for each backward pass

    @contextmanager
    def running(self, version: Version) -> Iterator[None]:
        with swapped(version.documents):
            self._running = version
            try:
                yield
            finally:
                self._running = Version()

    @contextmanager
    def _one_run(self, eagerly: bool = True) -> Iterator[None]:
        self.runs += 1
        self._snapshot.restore()
        for rebuild in self._running.rebuilds:
            rebuild(instances(nn.Module, self._snapshot.found))
        stance = torch.compiler.set_stance("force_eager") if eagerly else nullcontext()
        unseen = io.StringIO()
        with (
            stance,
            preserved_state(),
            redirect_stdout(unseen),
            redirect_stderr(unseen),
            self._without_old_writes(),
        ):
            yield

    def _without_old_writes(self) -> AbstractContextManager[Any]:
        """After `x += f(x)`, the history of the caller's `x` holds the broken run. It cannot be put back."""
        twins = {id(t): as_intermediate(t) for t in self._overwritten}
        return conditions.Substituting(self._overwritten, lambda t: twins[id(t)]) if twins else nullcontext()

    def _forward_values(
        self, condition: Condition, also: Callable[[FrameType], None] | None = None
    ) -> Values:
        """Each backward pass is replaced by a fixed gradient, since the original's own fails or is wrong."""
        values, leaves, frees_graph = Values(), Leaves(even_without_gradients=True), list[bool]()

        def instead(request: autograd.BackwardRequest) -> Any:
            frees_graph.append(request.accumulates and not request.keeps_graph)
            values.update(
                values_of(f"{_LOSS} {len(frees_graph)}", tensors_in(request.outputs), is_whole=True)
            )
            if not request.accumulates:
                return tuple(torch.full_like(t, 0.01) for t in request.inputs)
            for leaf in request.inputs or list(leaves.seen.values()):
                leaf.grad = torch.full_like(leaf, 0.01)
            return ()

        with ExitStack() as stack:
            stack.enter_context(self._one_run())
            stack.enter_context(condition.setting())
            stack.enter_context(autograd.instead_of_backward(instead))
            stack.enter_context(nullcontext() if self._with_gradients else torch.no_grad())
            with leaves:
                result = discovering(self._snapshot, self._call.job, also) if also else self._call.run()
        self._frees_graph = self._frees_graph or frees_graph
        values |= values_of("the result", result, is_whole=True) | values_of(
            "the arguments", self._call.arguments
        )
        return values | state_of(self._snapshot.found, Tensor | np.ndarray | float | int)

    def learn_the_original(self) -> str:
        """Returns why no patch can be checked, or ""."""
        as_it_is, modes = Condition("", self._call), set[bool]()
        note_mode = functools.partial(conditions.note_mode, modes)
        try:
            self._forward_values(as_it_is, note_mode)
        except RuntimeError:  # PyTorch refuses the write itself, unless gradients are off
            self._with_gradients = False
            self._forward_values(as_it_is, note_mode)
        first, second = (self._forward_values(as_it_is) for _ in range(2))
        unsteady = {difference.label for difference in exact_differences(second, first)}  # a time, say
        if any(label.startswith(_LOSS) for label in unsteady):
            return "the step computes another loss each time that it runs from the same state"
        self._expected = [(as_it_is, first, unsteady)]
        for condition in conditions.in_other_modes(self._call, modes):
            try:
                self._expected.append((condition, self._forward_values(condition), unsteady))
            except Exception:  # this mode is our choice, and the user's step need not run in it
                continue
        return ""

    def forward_objection(self) -> str:
        for condition, expected, unsteady in self._expected:
            found = exact_differences(self._forward_values(condition), expected)
            if changed := next((each for each in found if each.label not in unsteady), None):
                return " ".join(filter(None, [condition.words, str(changed)]))
        return ""

    def cases(self) -> tuple[list[Case], Watcher]:
        """What a watched run of the running version finds."""

        def keeping_the_graph(request: autograd.BackwardRequest) -> Any:
            return request.run(retain_graph=True)  # a part of it may be the user's, from before the step

        with ExitStack() as stack:
            stack.enter_context(self._one_run(eagerly=not self._stays_compiled))
            if not self._stays_compiled:
                stack.enter_context(autograd.instead_of_backward(keeping_the_graph))
            watcher = Watcher(
                Sites(instances(nn.Module, self._snapshot.found), Watcher.run.__code__), self._call.job
            )
            raised, _ = watch(watcher, self._call.run, [])
        return [*watcher.cases(), *raised], watcher

    def gradient_objection(self, number: int) -> str:
        """`number` counts the backward passes before the one that was broken."""

        def run(mode: AbstractContextManager[Any]) -> None:
            with self._one_run(), mode:
                self._call.run()

        first = max((n for n, frees in enumerate(self._frees_graph[:number], 1) if frees), default=0)
        return gradient_objection(run, number, first)
