"""Whether backward's gradient is the derivative of the forward pass.

The leaves are moved a little in one direction and in the opposite one. The loss must then change as the
gradient predicts. A step may build its own model, so a leaf is moved when an operator first uses it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labkit.core.gradients import run_backward, seeds_for
from labkit.core.trees import tensors_in
from labkit.core.values import dense
from labkit.internals import autograd
from labkit.internals.dispatch import DispatchMode
from labkit.internals.tensors import has_plain_memory, plainly

GROUPS = 4  # of leaves, each with a direction of its own
WITHIN = 0.02


class Leaves(DispatchMode):
    """Numbers the leaves that require a gradient in the order of their first use, and adds the `moves`."""

    supports_higher_order_operators = True

    def __init__(self, even_without_gradients: bool = False) -> None:
        super().__init__()
        self.seen: dict[int, Tensor] = {}
        self.moves: Mapping[int, Tensor] = {}
        self.moved: list[tuple[Tensor, Tensor]] = []
        self._always = even_without_gradients

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_forward = torch.is_grad_enabled() or autograd.may_be_in_function_forward() or self._always
        for t in tensors_in((args, kwargs)) if is_forward and autograd.backward_id() < 0 else ():
            is_new = t.requires_grad and id(t) not in self.seen and autograd.is_a_weight_itself(t)
            if is_new and has_plain_memory(t) and t.is_floating_point():
                if (move := self.moves.get(len(self.seen))) is not None:
                    self.moved.append((t.data, t.data.clone()))
                    t.data.add_(move.to(t))
                self.seen[id(t)] = t
        return op(*args, **(kwargs or {}))

    def move_back(self) -> None:
        with plainly():
            for data, values in self.moved:
                data.copy_(values)


class _Reading(NamedTuple):
    loss: float
    noise: float  # that rounding alone can put into the loss
    gradients: dict[int, Tensor]
    sizes: dict[int, float]  # the root mean square of each leaf


class _Arrived(BaseException):
    """Ends the step at the backward pass that is being checked."""


def _read(run: Callable[[Any], Any], number: int, first: int, moves: Mapping[int, Tensor]) -> _Reading | None:
    """Run up to backward pass `number`. Leaves count from pass `first` on, where its forward pass begins."""
    leaves, readings, passes = Leaves(), list[_Reading](), 0
    leaves.moves = {} if first else moves

    def at_backward(request: autograd.BackwardRequest) -> Any:
        nonlocal passes
        if readings or autograd.backward_id() >= 0:
            return request.run()
        if (passes := passes + 1) <= number:
            result = request.run(retain_graph=True)
            if passes == first:
                leaves.seen, leaves.moves = {}, moves
            return result
        outputs, numbered = tensors_in(request.outputs), dict(enumerate(leaves.seen.values()))
        with plainly():
            terms = [
                (t.detach().cpu().double() * s.cpu().double(), t.dtype)
                for t, s in zip(outputs, seeds_for(outputs), strict=True)
            ]
            noise = sum(8 * torch.finfo(dtype).eps * float(term.abs().sum()) for term, dtype in terms)
            sizes = {n: float(t.detach().float().square().mean().sqrt()) for n, t in numbered.items()}
            readings.append(_Reading(sum(float(term.sum()) for term, _ in terms), noise, {}, sizes))
        positions, gradients = {id(t): n for n, t in numbered.items()}, readings[0].gradients

        def take(leaf: Tensor, gradient: Tensor) -> None:
            if (n := positions.get(id(leaf))) is not None:
                gradients[n] = gradients.get(n, 0) + dense(gradient).to("cpu", torch.float32)

        if not moves:
            run_backward(outputs, numbered.values(), take, retain_graph=True)
            gradients.update(
                {n: torch.zeros(t.shape, device="cpu") for n, t in numbered.items() if n not in gradients}
            )
        raise _Arrived

    with ExitStack() as stack:
        stack.callback(leaves.move_back)
        stack.enter_context(suppress(_Arrived))
        stack.enter_context(autograd.without_gradient_hooks())  # which may change a gradient on purpose
        stack.enter_context(autograd.instead_of_backward(at_backward))
        run(leaves)
    return readings[0] if readings else None


def _direction(gradient: Tensor, size: float, generator: torch.Generator) -> Tensor:
    """Mostly along the gradient, where the loss changes enough to be read, and at random within that."""
    weights = 2 * torch.rand(gradient.shape, generator=generator, device="cpu")
    return torch.where(gradient == 0, weights - 1, gradient.sign() * weights) * max(size, 0.01)


def gradient_objection(run: Callable[[Any], Any], number: int = 0, first: int = 0) -> str:
    """Why the gradient of backward pass `number` is not the numerical one, or "" if it is.

    `run(mode)` runs the step from the same state each time, inside that dispatch mode.
    """
    if (base := _read(run, number, first, {})) is None or not base.gradients:
        return "no backward pass reached a weight"
    generator, order, is_resolved = torch.Generator().manual_seed(0), sorted(base.gradients), False
    for group in filter(None, (order[start::GROUPS] for start in range(GROUPS))):
        direction = {n: _direction(base.gradients[n], base.sizes[n], generator) for n in group}
        predicted = sum(float((base.gradients[n].double() * direction[n]).sum()) for n in group)
        if not math.isfinite(predicted + base.loss):
            return "the loss or its gradient is infinite or NaN"
        # A longer step is bent by curvature and kinks, and a shorter one is lost in rounding.
        best = min(max(1000 * base.noise / (predicted or 1e-30), 1e-6), 0.01)
        for step in dict.fromkeys([best, best / 10, min(10 * best, 0.03)]):
            ahead, behind = (
                _read(run, number, first, {n: side * step * move for n, move in direction.items()})
                for side in (1, -1)
            )
            measured = (ahead.loss - behind.loss) / (2 * step) if ahead and behind else math.nan
            if abs(measured - predicted) <= WITHIN * predicted + base.noise / step:
                is_resolved |= base.noise / step <= 0.2 * predicted or not predicted
                break
        else:
            return (
                f"backward gives a slope of {predicted:.3g} where a numerical estimate gives {measured:.3g}"
            )
    return "" if is_resolved else "rounding is too coarse for a numerical estimate of the gradient"
