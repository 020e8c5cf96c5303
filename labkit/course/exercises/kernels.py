"""Exercises of lesson 16."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from labkit.course.scoring import Judge, exercise
from labkit.kernels import Kernel, KernelError
from labkit.machine.load import distrust
from labkit.timing import compare

_SIDE = 4096  # a matrix of 64 MiB, which is more than most caches hold
_UNWRITTEN = 1000.0  # what `y` holds before the call
_GRADES = (
    (0.75, "That is at the roof."),
    (0.4, "Is every core at work?"),
    (0, "Try vectors, and then threads."),
)


def _applied(kernel: Kernel, w: Tensor, x: Tensor) -> Tensor:
    y = torch.full([len(w)], _UNWRITTEN)
    kernel(w, x, y, *w.shape)
    return y


def _distance_to_the_roof(kernel: Kernel, w: Tensor, x: Tensor) -> str:
    variants: dict[str, Any] = {"roof": w.sum, "yours": lambda: _applied(kernel, w, x)}
    race = compare(variants, floors=["roof"], budget_s=0.5, progress=False)
    share = race.speedup("yours")
    grade = next(words for least, words in _GRADES if share.estimate >= least)
    return (
        f"{share.estimate:.0%} of the speed at which `w.sum()` reads the same 64 MiB (95% interval: "
        f"{share.low:.0%} to {share.high:.0%}). {distrust(race.disturbed) or grade}"
    )


@exercise(
    "matvec",
    hints=[
        "Begin with two plain loops: `y[i]` is the sum of `w[i * k + p] * x[p]` over `p`.",
        "Each addition to one `float` waits for the one before it. Add into a `vec`, and call `sum` on it "
        "once at the end of the row. The last `k % LANES` columns need a plain loop.",
        "The rows do not depend on each other, so `#pragma omp parallel for` can share them out.",
    ],
    solution="""
        %%cpp matvec
        void matvec(const float* w, const float* x, float* y, int n, int k) {
          #pragma omp parallel for
          for (int i = 0; i < n; i++) {
            vec sums = {};
            int p = 0;
            for (; p + LANES <= k; p += LANES) sums += load(w + i * k + p) * load(x + p);
            float total = sum(sums);
            for (; p < k; p++) total += w[i * k + p] * x[p];
            y[i] = total;
          }
        }
    """,
    explanation="Each weight is used once, so the roof is the time to read the matrix, and no tile can save "
    "a read. The compiler does not make vectors of this sum by itself, because adding in another order "
    "changes the rounding. Lesson 17 builds on this kernel.",
    returns=False,
)
def _matvec(answer: Any, judge: Judge) -> None:
    if answer is None:  # there is no compiler
        raise NotImplementedError
    if not judge.require("Is a kernel", isinstance(answer, Kernel), "Write it in a `%%cpp matvec` cell."):
        return
    n, k = torch.randint(20, 60, (2,)).tolist()
    cases = {
        "Gives `w @ x`": (
            (n, 64),
            "Row `i` starts at `w + i * k`. Start each sum at zero, and not at `y[i]`.",
        ),
        "Any number of columns": (
            (n, k | 1),
            "After the whole vectors, add the columns that are left.",
        ),
        "A single element": ((1, 1), "No whole vector fits in such a row."),
        "A large matrix": (
            (_SIDE, _SIDE),
            "Do threads share a variable? Declare it in the loop.",
        ),
    }
    for criterion, (shape, advice) in cases.items():
        w, x = torch.rand(shape), torch.randn(shape[1])
        try:
            y = _applied(answer, w, x)
        except KernelError as error:
            judge.require(criterion, False, f"{error} {advice}")
            return
        if not judge.marks[1:] and (y == _UNWRITTEN).all():  # the stub
            raise NotImplementedError
        if not judge.same(criterion, y, w @ x, advice, rtol=1e-3, atol=1e-2):
            return
    judge.remark("Distance to the roof", _distance_to_the_roof(answer, w, x))


def _summary(scores: Tensor) -> tuple[Tensor, Tensor]:
    top = scores.amax(-1)
    return top, (scores - top[..., None]).exp().sum(-1)


@exercise(
    "merge-softmax",
    hints=[
        "The new top is the larger of the two, row by row: `torch.maximum`.",
        "Each total was summed relative to its own top. Multiply it by `exp(its top - the new top)`.",
    ],
    solution="""
        def merge(top_a, total_a, top_b, total_b):
            top = torch.maximum(top_a, top_b)
            return top, total_a * (top_a - top).exp() + total_b * (top_b - top).exp()
    """,
    explanation="Neither exponent is above zero, so nothing overflows. Since two summaries merge into one of "
    "the same kind, the pieces of a row can be worked on in any order, and by different cores.",
)
def _merge_softmax(answer: Any, judge: Judge) -> None:
    cases = {
        "Merges two summaries": (
            0,
            "Scale each total by `exp(its top - the new top)`, for each row on its own.",
        ),
        "Survives large scores": (500, "`exp(500)` overflows. Subtract the new top before you take `exp`."),
    }
    for criterion, (offset, advice) in cases.items():
        scores = 3 * torch.randn(16, 20) + offset
        got = answer(*_summary(scores[:, :7]), *_summary(scores[:, 7:]))
        if not judge.same(criterion, got, _summary(scores), advice, rtol=1e-3):
            return
