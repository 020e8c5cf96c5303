"""Checks an optimizer apart from its gradients.

Adam turns a gradient that is pure rounding error into a full step, so two correct runs update some weights
quite differently. Here each gradient is noted, and the optimizer then gets the same made-up one in every run.
Its updates must then agree closely, tensor by tensor.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from labkit.core import clock
from labkit.core.devices import accelerators_in_use
from labkit.edits.proof import Values, values_of
from labkit.internals.tensors import has_plain_memory, plainly

_PERIOD = 65_521  # a prime, so that no two rows of a weight get the same numbers


def gradient_of(label: str, gradient: Tensor | None) -> Values:
    return {} if gradient is None else values_of(f"the gradient of {label}", gradient)


class SameGradients:
    """It knows a weight by its id. `noted_updates` says of how many updates the real gradients are kept."""

    def __init__(self, labels: dict[int, str], noted_updates: int = 1) -> None:
        self.labels, self._noted_updates = labels, noted_updates
        self.sizes: dict[str, float] = {}  # of the real gradients, in the first run
        self._noise = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0), device="cpu")
        self._updates: Counter[str] = Counter()
        self.real: Values = {}
        self.seconds = 0.0  # that this took, which is no part of the step

    @contextmanager
    def installed(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        self._updates, self.real, self.seconds = Counter(), {}, 0.0
        with ExitStack() as hooks:
            for optimizer in optimizers:
                hooks.enter_context(
                    optimizer.register_step_pre_hook(torch.compiler.disable(self.before_step))
                )
            yield

    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not callable(closure := kwargs.get("closure", args[1] if len(args) > 1 else None)):
            return self._replace(optimizer)
        instead = functools.partial(self._after_closure, optimizer, closure)
        return (
            (args, kwargs | {"closure": instead})
            if "closure" in kwargs
            else ((args[0], instead, *args[2:]), kwargs)
        )

    def _after_closure(self, optimizer: Optimizer, closure: Any) -> Any:
        loss = closure()
        self._replace(optimizer)
        return loss

    @plainly()
    def _replace(self, optimizer: Optimizer) -> None:
        clock.wait(accelerators_in_use())
        began = clock.now()
        # A GradScaler leaves the unscaling to a fused optimizer, and tells it the scale.
        scale = 1.0 if (told := getattr(optimizer, "grad_scale", None)) is None else float(told)
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if (label := self.labels.get(id(weight))) is None or (gradient := weight.grad) is None:
                continue
            if (earlier := self._updates[label]) < self._noted_updates:
                noted = gradient_of(
                    label + f" in step {earlier + 1}" * bool(earlier),
                    gradient if scale == 1 else gradient / scale,
                )
                self.real |= noted
                self.sizes.setdefault(label, max((value.size for value in noted.values()), default=0))
            self._updates[label] += 1
            if has_plain_memory(gradient) and 0 not in gradient.stride():
                noise = self._noise.to(gradient).roll(1000 * self._updates[label]) * self.sizes[label] * scale
                noise = noise.repeat(math.ceil(gradient.numel() / _PERIOD))[: gradient.numel()]
                gradient.data.copy_(noise.view(gradient.shape))
        clock.wait(accelerators_in_use())
        self.seconds += clock.now() - began
