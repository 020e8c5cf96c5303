"""Does a step do the same under a remedy? Each tensor may differ as rounding moves it, up to a cap."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from labkit.core.devices import about
from labkit.core.settings import assigned
from labkit.edits.proof import Value, Values, differences, error_of, typical_size
from labkit.internals.base import replaced
from labkit.tuning.survey import Survey
from labkit.units import format_share

STEPS = 3
OUTPUTS, GRADIENTS, BUFFERS, WEIGHTS = "outputs", "gradients", "buffers", "weights"

#: Relative errors that always pass. One ReLU that rounds to the other side of zero moves a gradient by 0.1%.
ALWAYS_WITHIN = {OUTPUTS: 1e-3, GRADIENTS: 1e-2, BUFFERS: 1e-3, WEIGHTS: 2e-2}
NEVER_BEYOND = {OUTPUTS: 1e-2, GRADIENTS: 5e-2, BUFFERS: 1e-2, WEIGHTS: 2e-2}
TIMES_ROUNDING = 8  # a remedy rounds differently in every operator, and a nudge only in the weights
PURE_ROUNDING = 0.25  # a gradient that a nudge changes by this much is zero, but for rounding

_DROPOUT = nn.Dropout.__mro__[1]  # the base class of every kind

#: For each aspect, its tensors. Gradients and buffers are those of the first step, and weights of the last.
Observation = dict[str, Values]


class Judgement(NamedTuple):
    status: Literal["agrees", "differs", "not checked"]
    reason: str
    errors: dict[str, float]  # by aspect, of its worst tensor. An aspect that no side touched is left out


class Judge:
    """`nudged` is the plain step once more, with its weights moved by a rounding error."""

    def __init__(self, start: Observation, plain: Observation, nudged: Observation) -> None:
        self._start, self._plain = start, plain
        self._floors: dict[str, float] = {}
        self._noise = self._errors(nudged)
        typical = typical_size(plain[GRADIENTS].values())
        for label, gradient in plain[GRADIENTS].items():
            is_noise = self._noise[GRADIENTS].get(label, 0) > PURE_ROUNDING and gradient.size < typical / 10
            if is_noise or not gradient.size:  # as for a bias in front of a BatchNorm
                self._floors[label] = typical
        self._noise = self._errors(nudged)

    def _start_of(self, aspect: str) -> Values | None:
        """An update is small beside its weight, so the updates are compared, and not the weights."""
        return self._start[WEIGHTS] if aspect == WEIGHTS else None

    def _errors(self, got: Observation) -> dict[str, dict[str, float]]:
        errors = {}
        for aspect, want in self._plain.items():
            start = self._start_of(aspect)
            _, errors[aspect] = differences(got[aspect], want, lambda _: math.inf, start, self._floors)
        return errors

    def _rounding(self, aspect: str, label: str) -> float:
        return TIMES_ROUNDING * self._noise[aspect].get(label, 0.0)

    def _limit(self, aspect: str, label: str) -> float:
        return max(ALWAYS_WITHIN[aspect], min(self._rounding(aspect, label), NEVER_BEYOND[aspect]))

    @property
    def limits(self) -> dict[str, float]:
        """By aspect, the widest that any of its tensors has."""
        return {
            aspect: max((self._limit(aspect, label) for label in self._plain[aspect]), default=least)
            for aspect, least in ALWAYS_WITHIN.items()
        }

    def _is_touched(self, aspect: str, label: str, got: Observation) -> bool:
        before = self._start.get(aspect, {}).get(label)
        return before is None or any(error_of(side[aspect][label], before) for side in (got, self._plain))

    def of(self, got: Observation, most_error: float | None = None) -> Judgement:
        """A lossy remedy is held to `most_error` in its outputs and gradients, and the rest is measured."""
        errors, unclear = {}, ""
        for aspect, want in self._plain.items():

            def limit_of(label: str, aspect: str = aspect) -> float:
                if most_error is None:
                    return self._limit(aspect, label)
                return most_error if aspect in (OUTPUTS, GRADIENTS) else math.inf

            beyond, each = differences(got[aspect], want, limit_of, self._start_of(aspect), self._floors)
            if touched := [error for label, error in each.items() if self._is_touched(aspect, label, got)]:
                errors[aspect] = max(touched)
            for found in beyond:
                if not found.error <= self._rounding(aspect, found.label) or found.error == math.inf:
                    return Judgement("differs", str(found), errors)
                rounding = format_share(self._noise[aspect][found.label])
                unclear = (
                    unclear
                    or f"{found}. Rounding alone moves it by {rounding}, so the step is too noisy to tell"
                )
        return Judgement("not checked" if unclear else "agrees", unclear, errors)


def rounds_to_tf32(step: Survey) -> bool:
    convolves = ["convolution"] * bool(step.layers(nn.Conv1d | nn.Conv2d | nn.Conv3d))
    return about(step.device).rounds_to_tf32(lambda: [*convolves, "aten::mm"])


def nudge(weights: list[Tensor], step: Survey) -> None:
    """Move each weight by about the rounding error of the step's arithmetic."""
    # TF32 has the digits of float16.
    narrow = step.autocast_to or (torch.float16 if rounds_to_tf32(step) else None)
    generator = torch.Generator().manual_seed(0)
    for weight in weights:
        if weight.is_floating_point() and weight.layout == torch.strided:
            # A float32 sum rounds at each of its terms, and one of narrower numbers only at its end.
            own = torch.finfo(weight.dtype).eps * (4 if weight.itemsize >= 4 else 1)
            size = torch.finfo(narrow).eps / 4 if narrow else own
            noise = torch.randn(weight.shape, generator=generator, device="cpu").to(weight)
            weight.data.addcmul_(weight.data, noise, value=size)


def without_nudge(ends: Values, nudged: Values, start: Values) -> Values:
    """The weights after a nudged run, as if it had begun at `start`. The nudge is no part of an update."""

    def moved_back(label: str, end: Value) -> Value:
        parts = zip(end.parts, nudged[label].parts, start[label].parts, strict=True)
        return replace(end, parts=tuple(now - (moved - before) for now, moved, before in parts))

    return {label: moved_back(label, end) for label, end in ends.items()}


@contextmanager
def steadied(step: Survey) -> Iterator[None]:
    """Without dropout, and with all of float32's digits in a GPU's convolutions.

    Attention and recurrent layers keep their rate of dropout under a name like `dropout`.
    """
    with ExitStack() as undo:
        for layer in step.layers():
            rates = [n for n, value in vars(layer).items() if "drop" in n and isinstance(value, float)]
            rates += ["p"] * isinstance(layer, _DROPOUT)
            undo.enter_context(assigned(vars(layer), **dict.fromkeys(rates, 0.0)))
        if rounds_to_tf32(step):
            undo.enter_context(replaced(torch.backends.cudnn, "allow_tf32", lambda _: False))
        yield
