"""Runs the edited source for real, forward and backward, and compares it with the original."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from contextlib import ExitStack

from torch import Tensor

from labkit.core.agreement import arrays_in
from labkit.core.gradients import differentiable, run_backward
from labkit.core.reach import names_of_tensors
from labkit.core.repeats import Repeats
from labkit.core.trees import tensors_in
from labkit.core.values import grad_of
from labkit.edits import conditions
from labkit.edits.conditions import Condition
from labkit.edits.documents import Document
from labkit.edits.proof import Values, exact_differences, state_of, values_of
from labkit.edits.running import swapped
from labkit.inplace.advising.records import Trace
from labkit.inplace.advising.results import Obstacle
from labkit.inplace.advising.runs import eagerly
from labkit.inplace.advising.tracing import trace_call
from labkit.memory import footprint
from labkit.units import briefly

_ASPECTS = {
    "the result": "results",
    "the argument": "arguments",
    "the gradient": "gradients",
    "": "stored tensors",
}


class Rehearsal:
    def __init__(self, repeats: Repeats, training: bool, trace: Trace) -> None:
        self.repeats, self.training, self.trace = repeats, training, trace
        self.known, self.modules = repeats.tensors, repeats.modules
        self._names = names_of_tensors(repeats.snapshot.found)
        self._expected: list[tuple[Condition, Values]] = []  # the first is the call as it was given
        self.runs_backward = True
        self.backward_error: str | None = None

    @property
    def other_conditions(self) -> tuple[str, ...]:
        return tuple(condition.words for condition, _ in self._expected[1:])

    def _trace(self) -> Trace:
        with eagerly(self.training):
            return trace_call(self.repeats)

    def _gradients(self, outputs: list[Tensor], given: list[Tensor]) -> Values:
        """Those that the call left behind, and then those of a backward pass from its results."""
        names = {id(t): f"argument {n}" for n, t in enumerate(given, 1)}
        names |= {id(t): f"`{self._names.get(id(t), '')}` ({n})" for n, t in enumerate(self.known, 1)}
        leaves, found = [t for t in [*given, *self.known] if t.is_leaf], Values()

        def take(leaf: Tensor, gradient: Tensor | None) -> None:
            if id(leaf) in names and gradient is not None:
                label = f"the gradient of {names[id(leaf)]}"
                found.update(values_of(label + " again" * (label in found), gradient))

        for leaf in leaves:
            take(leaf, grad_of(leaf))
        self.backward_error = None
        if outputs and self.runs_backward:
            try:
                # The graph is retained, because a part of it may be the history of one of the user's tensors.
                run_backward(outputs, leaves, take, retain_graph=True)
            except Exception as error:  # reported, since this backward is ours and not the call's
                self.backward_error = briefly(error)
        return found

    def _values(self, condition: Condition) -> Values:
        with eagerly(self.training):
            call = self.repeats.fresh(condition.call)
            with condition.setting():
                result = call.run()
            stored = [t for module in self.modules for t in vars(module).values() if isinstance(t, Tensor)]
            values = values_of("the result", result, is_whole=True) | state_of(self.repeats.snapshot.found)
            for name, value in call.named_arguments().items():
                values |= values_of(f"the argument {name}", value, is_whole=True)
            outputs = differentiable([arrays_in(result), stored])
            return values | self._gradients(outputs, tensors_in(arrays_in(call.arguments)))

    def peak_bytes(self, versions: Mapping[Document, Document]) -> int:
        with swapped(versions), eagerly(self.training):
            return footprint(self.repeats.fresh().job).peak_bytes

    def run_original(self, instrumented: Mapping[Document, Document]) -> None:
        as_given = Condition("", self.repeats.call)
        with swapped(instrumented):
            self._expected = [(as_given, self._values(as_given))]
        if self.backward_error and self.trace.ran_backward:  # the call has used up its own graph
            self.runs_backward, self.backward_error = False, None

    def run_original_otherwise(self, modes: set[bool], with_other_dtypes: bool) -> None:
        """Of each group of conditions, an edit must hold under the first in which the original runs."""
        call = self.repeats.call
        groups = [
            [each] for each in conditions.in_other_modes(call, modes) + conditions.in_another_layout(call)
        ]
        for group in [*groups, *(conditions.in_other_dtypes(call, self.known) if with_other_dtypes else ())]:
            for condition in group:
                try:
                    values = self._values(condition)
                except Exception:  # this condition is our choice, and the user's code need not run under it
                    continue
                if not self.backward_error:
                    self._expected.append((condition, values))
                    break

    def _difference(self, condition: Condition, expected: Values) -> str:
        found = exact_differences(self._values(condition), expected)
        if self.backward_error:
            return f"backward raised {self.backward_error}"
        for start, what in _ASPECTS.items():
            if first := next((each for each in found if each.label.startswith(start)), None):
                return f"the {what} changed ({first})"
        return ""

    def unsteadiness(self) -> Obstacle | None:
        """Why even the unedited code fails a rehearsal, if it does."""
        if self._trace().outline != self.trace.outline:
            text = "the call took another path when repeated"
        elif differing := self._difference(*self._expected[0]):
            text = f"the call's values differ from call to call, so no edit can be rehearsed: {differing}"
        else:
            return None
        return Obstacle("rehearsal", text)

    def _other_path(self) -> str:
        edited = self._trace()
        if edited.writes_to_saved > self.trace.writes_to_saved:
            return "in a rehearsal a tensor saved for backward was overwritten"
        for ours, theirs in itertools.zip_longest(
            self.trace.outline, edited.outline, fillvalue=("", 0, None)
        ):
            if ours[0] != theirs[0]:
                return "in a rehearsal the call took another path"
            if ours[1] != theirs[1]:
                effect = "share memory instead of copying" if theirs[1] else "copy instead of sharing"
                return f"{ours[0]}{f' at {ours[2].location.place}' if ours[2] else ''} would then {effect}"
        return ""

    def objection(self, versions: Mapping[Document, Document], changes_strides: bool) -> Obstacle | None:
        words = ""
        with ExitStack() as stack:
            try:
                stack.enter_context(swapped(versions))
                if not (why := self._other_path()):
                    for condition, expected in self._expected:
                        words = condition.words
                        if differing := self._difference(condition, expected):
                            why = " ".join(filter(None, ["in a rehearsal", words and f"{words},", differing]))
                            break
            except Exception as error:  # the original ran, so the edit is to blame
                why = " ".join(filter(None, ["a rehearsal", words, f"raised {briefly(error)}"]))
        if changes_strides and why and not words:
            return Obstacle("strides", f"the edit changes the result's strides, and {why}")
        return Obstacle("rehearsal", why) if why else None
