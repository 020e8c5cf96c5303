"""Do the variants of a race do the same thing? And what, exactly, was compared to find out?"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from labkit.core.agreement import Agreement, Tolerance, agreement, frozen, summary
from labkit.core.call import Call
from labkit.core.devices import about, accelerators_of
from labkit.core.trees import tensors_in
from labkit.core.values import clone_tree, grad_of, identical
from labkit.internals.tensors import plainly

RESULTS, ARGUMENTS, ARGUMENT_GRADIENTS = "results", "arguments", "arguments' gradients"
WEIGHTS, GRADIENTS = "weights", "gradients"

Parts = dict[str, Any]
#: For each of the five above, its parts under the names that an error gives them.
Outcome = dict[str, Parts]

UPDATES_WITHIN = 0.02


class ResultsDiffer(ValueError):
    """A variant's result is not the baseline's, so their times cannot be compared."""


def _gradient(t: Tensor) -> Any:
    """No gradient is a gradient of zeros, so that both ways of `zero_grad` agree."""
    grad = grad_of(t)
    if grad is None and not t.is_nested:
        grad = torch.zeros((), dtype=t.dtype).expand(t.size())
    return None if grad is None else summary(grad)


def _typical_size(parts: Iterable[Any]) -> float:
    tensors = [t.abs().nan_to_num(0, 0, 0) for t in tensors_in(list(parts)) if t.numel() and not t.is_meta]
    return sum(float(t.double().mean()) for t in tensors) / max(len(tensors), 1)


def compare_updates(got: Parts, want: Parts, before: Parts, allowed: Tolerance) -> Agreement:
    """An update is small beside its weight, so the updates are compared, and not the weights.

    They are judged as a whole, because Adam turns a gradient that is pure rounding error into a real step.
    """
    apart, size, rounding = dict[str, float](), 0.0, 0.0
    for label in want:
        parts = [tensors_in(side[label]) for side in (got, want, before)]
        if len({tuple(t.shape for t in side) for side in parts}) > 1:  # a lazy weight has got its shape
            return agreement(got, want, allowed, "the weights")
        for ours, theirs, start in zip(*parts, strict=True):
            if theirs.is_floating_point() and not theirs.is_meta:
                apart[label] = apart.get(label, 0.0) + float((ours.double() - theirs.double()).abs().sum())
                size += float((theirs.double() - start.double()).abs().sum())
                rounding += torch.finfo(theirs.dtype).eps * float(theirs.double().abs().sum())
    total = sum(apart.values())
    error = total / size if size else 0.0
    if allowed.measure_only or total <= max(UPDATES_WITHIN, allowed.rtol or 0) * size + rounding:
        return Agreement(None, len(apart), error)
    worst = max(apart, key=apart.__getitem__)
    return Agreement(f"the updates of the weights differ by {error:.0%}, most of all in {worst}")


@dataclass
class Check:
    """Holds each variant's first call against the reference's, which is the first one that it is given."""

    allowed: Tolerance
    lossy: Collection[str]
    template: Call | None  # the arguments before any call, or None if they cannot be compared
    weights: Mapping[str, Mapping[int, tuple[str, Tensor]]]  # by variant and id. Empty unless restoring
    operators_of: Callable[[str], Iterable[str]]  # runs a variant again

    def __post_init__(self) -> None:
        self.compared: dict[str, tuple[str, ...]] = {}
        self.errors: dict[str, float] = {}
        self.reference: str | None = None
        self._expected: Outcome = {}
        self._tolerances: dict[str, Tolerance] = {}  # of the variants that need another
        everyones = {key: named for own in self.weights.values() for key, named in own.items()}
        self._labels = {
            key: f"`{path}` (weight {n})" for n, (key, (path, _)) in enumerate(everyones.items(), 1)
        }
        self._tensors = {key: t for key, (_, t) in everyones.items()}
        self._before = self._state(self.template)

    @plainly()
    def _state(self, call: Call | None) -> Outcome:
        state: Outcome = {
            WEIGHTS: {self._labels[key]: summary(t) for key, t in self._tensors.items()},
            GRADIENTS: {
                f"the gradient of {self._labels[key]}": _gradient(t) for key, t in self._tensors.items()
            },
        }
        if call is not None and self.template is not None:
            named = replace(call, fn=self.template.fn).named_arguments()
            leaves = [
                (name, t) for name, value in named.items() for t in tensors_in(value) if t.requires_grad
            ]
            state[ARGUMENTS] = {f"the argument {name}": value for name, value in named.items()}
            state[ARGUMENT_GRADIENTS] = {
                f"the gradient of the argument {name}{f' (tensor {n})' * (len(leaves) > 1)}": _gradient(t)
                for n, (name, t) in enumerate(leaves, 1)
            }
        return state

    def _shared_with(self, name: str) -> set[str]:
        """The labels of the weights to compare. A variant that reaches none is held to all of the other's."""
        ours, theirs = (self.weights.get(variant, {}).keys() for variant in (name, self.reference or name))
        return {self._labels[key] for key in (ours & theirs if ours and theirs else ours | theirs)}

    def outcome_of(self, call: Call, result: Any) -> Outcome:
        """It stays as it is when variants run again, although they may share an output buffer."""
        state = clone_tree(self._state(call)) if result is None else self._state(None)
        return {RESULTS: {"the result": frozen(result)}} | state

    def add(self, name: str, outcome: Outcome, tensors: list[Tensor]) -> None:
        """`tensors` are the call's arguments and results, which tell where it ran."""
        if self.reference is None:
            self.reference, self._expected = name, outcome
        found, compared = self._compare(name, outcome, self._expected, self.allowed)
        if found.problem and name not in self.lossy and self._rounds_to_tf32(name, tensors):
            self._tolerances[name] = replace(self.allowed, tf32=True)
            found, compared = self._compare(name, outcome, self._expected, self._tolerances[name])
        if found.problem:
            against = (
                "cannot be the baseline" if name == self.reference else f"differs from {self.reference!r}"
            )
            cure = (
                "A lossy variant may have other values, but not NaN or another form."
                if name in self.lossy
                else f"Fix the variant or its inputs, or allow for rounding with rtol= and atol=. "
                f"If the difference is intended, pass lossy=[{name!r}] to have it measured, "
                f"or floors=[{name!r}] or check=False to ignore it."
            )
            raise ResultsDiffer(f"Variant {name!r} {against}: {found.problem}. {cure}")
        if name in self.lossy and compared and name != self.reference:
            self.errors[name] = found.error
        elif name != self.reference:
            self.compared[name] = compared

    def add_from_other_contents(self, name: str, outcome: Outcome, expected: Outcome) -> None:
        """Both ran again with other values in a buffer that had held the right result already."""
        found, _ = self._compare(name, outcome, expected, self._tolerances.get(name, self.allowed))
        if found.problem:
            raise ResultsDiffer(
                f"Variant {name!r} agrees with {self.reference!r} only if the buffer that they write to "
                f"holds the result already. With other values in it, {found.problem}. "
                "Does it write every element?"
            )
        if name in self.errors:
            self.errors[name] = max(self.errors[name], found.error)

    def _rounds_to_tf32(self, name: str, tensors: list[Tensor]) -> bool:
        def operators() -> list[str]:
            return [op for variant in {name, self.reference or name} for op in self.operators_of(variant)]

        devices = accelerators_of([*tensors, *self._tensors.values()])
        return any(about(device).rounds_to_tf32(operators) for device in devices)

    def _compare(
        self, name: str, outcome: Outcome, wanted: Outcome, allowed: Tolerance
    ) -> tuple[Agreement, tuple[str, ...]]:
        shared, total, compared = self._shared_with(name), Agreement(), list[str]()
        allowed = replace(allowed, measure_only=name in self.lossy)
        for aspect, expected in wanted.items():
            got, before = outcome.get(aspect, {}), self._before.get(aspect, {})
            if aspect in (WEIGHTS, GRADIENTS):
                expected = {k: v for k, v in expected.items() if k.removeprefix("the gradient of ") in shared}
            # What neither call has touched agrees whatever they do, and so proves nothing.
            moved = [
                any(not identical(side.get(k), before.get(k)) for k in expected) for side in (got, expected)
            ]
            if not any(moved):
                continue
            if aspect == WEIGHTS and not all(moved):
                return Agreement("one of them changes the weights, and the other does not"), ()
            if aspect == WEIGHTS:
                if (found := compare_updates(got, expected, before, allowed)).problem:
                    return found, ()
                total.error, compared = max(total.error, found.error), [*compared, aspect]
                continue
            # A gradient that should be zero is pure rounding error, so it is judged by the others' size.
            least = _typical_size(expected.values()) if aspect in (GRADIENTS, ARGUMENT_GRADIENTS) else 0.0
            for label, want in expected.items():
                found = agreement(got.get(label), want, replace(allowed, least_scale=least), label)
                if found.problem:
                    return found, ()
                total.error = max(total.error, found.error)
                compared += [aspect] * bool(found.compared)
        return total, tuple(dict.fromkeys(compared))
