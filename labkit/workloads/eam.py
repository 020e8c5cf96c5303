"""A toy embedded-atom (EAM) energy, and a ladder of ways to take its gradient.

    rho = sum(exp(-3 (x + 1)))        f = rho^2 + rho^3 + rho^4 / 4

The function comes from the Julia forum thread "Zygote Performance". Every rung maps distances `x`
to df/dx of the same shape, and leaves `x` as it was.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from labkit.core.agreement import difference
from labkit.timing import Comparison, ResultsDiffer, compare

Gradient = Callable[[Tensor], Tensor]

BATCH = 4096
ONE_AT_A_TIME, FLOOR = "autograd, one at a time", "floor: exp alone"
_LOOPED_ROWS = 32  # enough that the loop runs with warm caches, as a long one would


def distances(*shape: int, dtype: torch.dtype = torch.float64, device: torch.device | str = "cpu") -> Tensor:
    """Seeded distances in [0, 1), the same on every device."""
    return torch.rand(shape, dtype=dtype, generator=torch.Generator().manual_seed(0)).to(device)


def density(x: Tensor) -> Tensor:
    return torch.exp(-3 * (x + 1))


def embedding(rho: Tensor) -> Tensor:
    return rho**2 + rho**3 + rho**4 / 4


def slope(rho: Tensor) -> Tensor:
    """The derivative of `embedding`."""
    return rho * (2 + rho * (3 + rho))


def energy(x: Tensor) -> Tensor:
    return embedding(density(x).sum())


def _reverse_mode(f: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(f(x), x)[0]


def scalar_autograd(x: Tensor) -> Tensor:
    """The Julia code word for word: one element at a time."""
    return _reverse_mode(lambda x: embedding(sum((density(r) for r in x), x.new_zeros(()))), x)


def vector_autograd(x: Tensor) -> Tensor:
    return _reverse_mode(energy, x)


def by_hand(x: Tensor) -> Tensor:
    """The chain rule as it comes off the page, which takes the exponential twice."""
    return -3 * slope(density(x).sum(-1, keepdim=True)) * density(x)


def by_hand_reusing(x: Tensor) -> Tensor:
    e = density(x)
    return -3 * slope(e.sum(-1, keepdim=True)) * e


def preallocated(like: Tensor) -> Gradient:
    """A gradient function for inputs shaped `like`. Each call overwrites the result of the last."""
    out = torch.empty_like(like)
    rho, scale = like.new_empty((2, *like.shape[:-1], 1))
    # A Python number is wrapped in a new tensor on every call, so the constants are made once too.
    one, two, three, minus_three = like.new_tensor([1, 2, 3, -3])

    def gradient(x: Tensor) -> Tensor:
        if x.shape != out.shape:
            raise ValueError(
                f"These buffers hold shape {tuple(out.shape)}, not {tuple(x.shape)}. "
                "Call preallocated(x) again for the new shape."
            )
        torch.add(x, one, out=out).mul_(minus_three).exp_()
        torch.sum(out, -1, keepdim=True, out=rho)
        torch.add(rho, three, out=scale).mul_(rho).add_(two).mul_(rho).mul_(minus_three)
        return out.mul_(scale)

    return gradient


class Energy(torch.autograd.Function):
    """`energy` as one autograd node, with the derivative written by hand."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        e = density(x)
        rho = e.sum()
        ctx.save_for_backward(e, rho)
        return embedding(rho)

    @staticmethod
    @torch.autograd.function.once_differentiable  # what forward saved has no history
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        e, rho = ctx.saved_tensors
        return -3 * upstream * slope(rho) * e


def custom_function(x: Tensor) -> Tensor:
    return _reverse_mode(Energy.apply, x)


def forward_mode(x: Tensor) -> Tensor:
    """One directional derivative for each element, so the work grows with the square of the length."""
    return torch.func.jacfwd(energy)(x)


def vmapped(batch: Tensor) -> Tensor:
    """One gradient for each row."""
    return torch.func.vmap(torch.func.grad(energy))(batch)


def ladder(like: Tensor) -> dict[str, Gradient]:
    """Every way to take one gradient of a vector shaped `like`, the usual way first."""
    return {
        "vector autograd": vector_autograd,
        "scalar autograd": scalar_autograd,
        "by hand": by_hand,
        "by hand, one exp": by_hand_reusing,
        "preallocated": preallocated(like),
        "custom Function": custom_function,
        "forward mode": forward_mode,
    }


def race_per_gradient(variants: Mapping[str, Gradient], batch: Tensor, budget_s: float = 2.0) -> Comparison:
    """Race batched gradients against a loop of eager autograd, in the same dtype, with times for one row.

    Every row is checked against float64 autograd first. The last entry is a floor and no gradient.
    """
    exact = _reverse_mode(lambda x: embedding(density(x).sum(-1)).sum(), batch.cpu().double())
    for name, variant in variants.items():
        if problem := difference(variant(batch), exact):
            raise ResultsDiffer(f"Variant {name!r} differs from autograd in float64: {problem}.")
    rows, out = batch[:_LOOPED_ROWS].unbind(), torch.empty_like(batch)
    everyone: dict[str, Callable[[Tensor], Any]] = {
        ONE_AT_A_TIME: lambda _: [vector_autograd(row) for row in rows],
        **variants,
        FLOOR: lambda x: torch.exp(x, out=out),
    }
    title = f"Per gradient, in a batch of {len(batch):,} rows of {str(batch.dtype).removeprefix('torch.')}"
    race = compare(everyone, inputs=lambda: (batch,), budget_s=budget_s, check=False, title=title)
    timings = {}
    for name, timing in race.timings.items():
        count = len(rows) if name == ONE_AT_A_TIME else len(batch)
        samples = tuple(seconds / count for seconds in timing.samples)
        timings[name] = replace(timing, samples=samples, first_call=timing.first_call / count)
    return replace(race, timings=timings, checked=True)
