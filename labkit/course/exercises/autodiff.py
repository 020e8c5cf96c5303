"""Exercises of lesson 10. All three use the energy -sqrt(rho), which the lesson does not differentiate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from labkit.core.trees import tensor_bytes
from labkit.course.scoring import Judge, exercise
from labkit.graphs import autograd_graph
from labkit.memory import footprint
from labkit.units import format_bytes
from labkit.workloads.eam import density
from labkit.workloads.traffic import passes

_CHAIN_RULE = "The derivative of `-sqrt(rho)` is `-0.5 / sqrt(rho)`, and that of each term `e` is `-3 * e`."


def _energy(x: Tensor) -> Tensor:
    return -density(x).sum(-1).sqrt()


def _gradient(x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(_energy(x).sum(), x)[0]


def _exponentials(fn: Callable[..., Any], *args: Any) -> int:
    return sum(done.operator.startswith("exp") for done in passes(fn, *args))


@exercise(
    "gradient-into-a-buffer",
    hints=[
        _CHAIN_RULE,
        "Build `e` in `out` with `torch.add(..., out=out)` and in-place methods. Then scale it.",
    ],
    solution="""
        def gradient_into(x, out):
            torch.add(x, 1, out=out).mul_(-3).exp_()
            out *= 1.5 / out.sum().sqrt()
    """,
    explanation="The gradient is the exponentials times one number, so `out` can hold both in turn.",
    returns=False,
)
def _gradient_into_a_buffer(answer: Any, judge: Judge) -> None:
    for length in (1000, 4096):
        original = torch.rand(length, dtype=torch.float64)
        x, stale = original.clone(), torch.rand_like(original)
        out, zeroed = stale.clone(), torch.zeros_like(stale)
        answer(x, out)
        answer(original.clone(), zeroed)
        judge.require("Leaves `x` as it was", torch.equal(x, original), "An in-place method wrote to `x`.")
        advice = "`out` is unchanged. `out = ...` only rebinds the name: use `out=out` and in-place methods."
        if not judge.require("Writes into `out`", not torch.equal(out, stale), advice):
            return
        advice = "The result depends on what `out` held before the call. Overwrite it first."
        if not judge.require("Overwrites `out`", torch.allclose(out, zeroed, equal_nan=True), advice):
            return
        advice = _CHAIN_RULE
        if torch.allclose(out, density(original)):
            advice = (
                "`out` holds `e` and was never scaled. `out = out * k` makes a new vector: use `out *= k`."
            )
        judge.same("Fills `out` with the gradient", out, _gradient(original), advice)
    used, limit = footprint(answer, x, out).allocated_bytes, tensor_bytes(x) // 8
    advice = "An expression such as `x + 1` makes a new vector."
    judge.at_most("Allocates no vector", used, limit, advice, format_bytes)
    judge.at_most("Takes the exponential once", _exponentials(answer, x, out), 1, "Keep it in `out`.")


@exercise(
    "energy-in-one-node",
    hints=[
        "Subclass `torch.autograd.Function`, and have `root_energy` return `YourClass.apply(x)`.",
        "`forward` saves what `backward` needs with `ctx.save_for_backward`. "
        "`backward` multiplies the derivative by the gradient that it is given.",
    ],
    solution="""
        class RootEnergy(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                e = torch.exp(-3 * (x + 1))
                root = e.sum().sqrt()
                ctx.save_for_backward(e, root)
                return -root

            @staticmethod
            def backward(ctx, upstream):
                e, root = ctx.saved_tensors
                return 1.5 * upstream / root * e


        def root_energy(x):
            return RootEnergy.apply(x)
    """,
    explanation="Autograd records nothing inside `forward`, so the whole function is one node. "
    "The factor `upstream` is what lets it stand in the middle of a larger model.",
)
def _energy_in_one_node(answer: Any, judge: Judge) -> None:
    original = torch.rand(200, dtype=torch.float64)
    x = original.clone().requires_grad_()
    energy = answer(x)
    if not judge.require(
        "Leaves `x` as it was", torch.equal(x, original), "An in-place method wrote to `x`."
    ):
        return
    if not judge.same("Gives the energy", energy, _energy(x), "The energy here is `-sqrt(rho)`."):
        return
    if not judge.require("Can be differentiated", energy.requires_grad, "The result is cut off from `x`."):
        return
    nodes = sum(node.name != "AccumulateGrad" for node in autograd_graph(energy).nodes)
    judge.at_most("Records one node", nodes, 1, "Each operator outside the Function adds a node.")
    if judge.same("Gives the gradient", torch.autograd.grad(energy, x)[0], _gradient(x), _CHAIN_RULE):
        weight = 2 + torch.rand((), dtype=torch.float64)
        got = torch.autograd.grad(weight * answer(x), x)[0]
        advice = "Multiply by the upstream gradient that `backward` is given."
        judge.same("Works inside a larger expression", got, weight * _gradient(x), advice)
    count = _exponentials(lambda: torch.autograd.grad(answer(x), x))
    judge.at_most("Takes the exponential once", count, 1, "Compute it once in `forward`, and save it.")


@exercise(
    "gradient-of-each-row",
    hints=[
        "Write the energy of one row as a function, then let `torch.func` do the rest.",
        "By hand works too: the sum must run along each row alone, with `keepdim=True`.",
    ],
    solution="""
        def gradients(batch):
            def energy(x):
                return -torch.exp(-3 * (x + 1)).sum().sqrt()

            return torch.func.vmap(torch.func.grad(energy))(batch)
    """,
    explanation="Under `vmap` each operator handles all the rows, so its toll is paid once for the batch.",
)
def _gradient_of_each_row(answer: Any, judge: Judge) -> None:
    counts = {}
    # One row tests the formula alone. Then a square batch, where a missing keepdim raises no error.
    mixed = "Each row has its own `rho`: sum along the last dimension, with `keepdim=True`."
    for rows, advice in ((1, f"The energy here is `-sqrt(rho)`. {_CHAIN_RULE}"), (50, mixed), (3, mixed)):
        original = torch.rand(rows, 50, dtype=torch.float64)
        batch = original.clone()
        if not judge.same("Gives each row's gradient", answer(batch), _gradient(original), advice):
            return
        judge.require("Leaves `batch` as it was", torch.equal(batch, original), "It was written to.")
        counts[rows] = len(passes(answer, original.clone()))
    advice = f"3 rows take {counts[3]} operators and 50 take {counts[50]}, so there is a loop over the rows."
    judge.require("More rows take no more operators", counts[50] <= counts[3], advice)
