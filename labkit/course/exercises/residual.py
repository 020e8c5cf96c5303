"""Exercises of lesson 06."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from labkit.core.trees import tensor_bytes
from labkit.course.scoring import Judge, exercise
from labkit.memory import footprint
from labkit.units import format_bytes


@exercise(
    "sum-of-four",
    hints=[
        "`a + b + c + d` is three additions, and each makes a tensor. Only one of them has to.",
        "You may not write into `a`, but you may write into the result of `a + b`.",
    ],
    solution="""
        def total(a, b, c, d):
            result = a + b
            result += c
            result += d
            return result
    """,
    explanation="The first addition makes a tensor that nobody else holds, so the others can write into it.",
)
def _sum_of_four(answer: Any, judge: Judge) -> None:
    terms = [torch.randn(64, 256) for _ in range(4)]
    given = [term.clone() for term in terms]
    judge.same("Gives the sum", answer(*given), sum(terms))
    judge.require(
        "Leaves its arguments as they were",
        all(map(torch.equal, given, terms)),
        "`+=` on an argument writes into the caller's tensor. Make one new tensor first.",
    )
    used, one = footprint(answer, *given).allocated_bytes, tensor_bytes(terms[0])
    judge.at_most("Allocates one tensor", used, one, "Each `+` allocates its result.", format_bytes)


@exercise(
    "residual-layout",
    hints=[
        "A sum has the layout of its first operand, and an in-place sum that of the tensor it writes to.",
        "Of `x` and `branch(x)`, which is contiguous, and which does nobody else hold?",
    ],
    solution="""
        def residual(branch, x):
            return branch(x).add_(x)
    """,
    explanation="The branch's output is new and contiguous. Adding `x` into it keeps that layout, "
    "allocates nothing more and does not touch the caller's tensor.",
)
def _residual_layout(answer: Any, judge: Judge) -> None:
    branch = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32))
    original = torch.randn(2, 32, 48).transpose(1, 2)
    x = original.clone()
    with torch.no_grad():
        got = answer(branch, x)
        if not judge.same("Gives `branch(x) + x`", got, branch(original) + original):
            return
        judge.require(
            "Leaves `x` as it was", torch.equal(x, original), "The sum went into the caller's tensor."
        )
        judge.require(
            "The result is contiguous", got.is_contiguous(), f"Its strides are {got.stride()}, as in `x`."
        )
        extra = footprint(answer, branch, x).allocated_bytes - footprint(branch, x).allocated_bytes
    advice = "Write the sum into a tensor that exists already."
    judge.at_most("Allocates nothing beyond the branch", extra, 0, advice, format_bytes)
