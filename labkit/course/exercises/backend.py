"""Exercises of lesson 03."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from labkit.core.agreement import difference
from labkit.core.settings import using_threads
from labkit.course.scoring import Judge, exercise
from labkit.memory import footprint
from labkit.units import format_bytes


def likely_slip(got: Any, slips: Mapping[str, torch.Tensor], otherwise: str) -> str:
    """The advice that goes with the wrong result which `got` equals."""
    return next((advice for advice, wrong in slips.items() if not difference(got, wrong)), otherwise)


def _shape_advice(got: torch.Tensor, want: torch.Tensor) -> str:
    shapes = f"Yours has shape {list(got.shape)}, and it should have {list(want.shape)}."
    if got.squeeze().shape != want.squeeze().shape:
        return f"{shapes} The result has the shape of `q`: heads, tokens, features."
    if got.dim() > want.dim():
        return f"{shapes} Take the dimension that you added off the result again."
    return f"{shapes} With one head, a bare `squeeze()` removes the heads too. Name the dimension to remove."


@exercise(
    "reach-the-fused-kernel",
    hints=[
        "`F.scaled_dot_product_attention` does the whole job, but may silently use the `MATH` backend.",
        "The fused kernel wants four dimensions: batch, heads, tokens and features.",
    ],
    solution="""
        import torch.nn.functional as F

        def attend(q, k, v):
            return F.scaled_dot_product_attention(q[None], k[None], v[None])[0]
    """,
    explanation="A batch dimension of 1 costs nothing, and meets the fused kernel's conditions. "
    "That kernel works through the scores in tiles, so the whole matrix never exists.",
)
def _reach_the_fused_kernel(answer: Any, judge: Judge) -> None:
    criterion = "Gives the attention"
    for shape in [(1, 24, 8), (4, 512, 16)]:
        q, k, v = torch.randn(3, *shape)
        scores = q @ k.mT / shape[-1] ** 0.5
        got, want = answer(q.clone(), k.clone(), v.clone()), scores.softmax(-1) @ v
        if isinstance(got, torch.Tensor) and got.shape != want.shape:
            judge.require(criterion, False, _shape_advice(got, want))
            return
        slips = {
            "Divide the scores by the square root of the number of features.": (q @ k.mT).softmax(-1) @ v,
            "Take the softmax over the last dimension of the scores.": scores.softmax(-2) @ v,
            "The scores go through a softmax before they multiply `v`.": scores @ v,
            "Every token attends to every other here, so leave out `is_causal`.": (
                F.scaled_dot_product_attention(q, k, v, is_causal=True)
            ),
        }
        advice = likely_slip(got, slips, "Attention is `softmax(q @ k.mT / sqrt(features)) @ v`.")
        if not judge.same(criterion, got, want, advice, atol=1e-4):
            return
    with using_threads(1):  # the fused kernel has one tile for each thread
        peak = footprint(answer, q, k, v).peak_bytes
    built = "The whole score matrix was built" if peak >= scores.nbytes else "A head's scores were all built"
    advice = f"{built}, so the fused kernel did not run. How many dimensions does it want?"
    judge.at_most("Never holds all the scores", peak, scores[0].nbytes, advice, format_bytes)


@exercise(
    "layer-into-buffer",
    hints=[
        "Most operators take `out=`, and most pointwise ones have an in-place twin that ends in `_`.",
        "`torch.addmm(b, x, w)` is `x @ w + b` in one call to the library.",
    ],
    solution="""
        def layer_into(x, w, b, out):
            return torch.addmm(b, x, w, out=out).relu_()
    """,
    explanation="The library writes the product straight into your buffer, and the ReLU stays there. "
    "Autograd refuses `out=`, so this is a technique for inference.",
    returns=False,
)
def _layer_into_buffer(answer: Any, judge: Judge) -> None:
    args = [torch.randn(shape) for shape in [(48, 32), (32, 40), (40,)]]
    x, w, b = (t.clone() for t in args)
    old, product = torch.randn(48, 40), x @ w
    out, expected = old.clone(), (product + b).relu()
    answer(x, w, b, out)
    slips = {
        "`out` is unchanged. `out = ...` only rebinds the name: write into the tensor itself.": old,
        "The ReLU is missing. `relu()` makes a new tensor, and `relu_()` works in place.": product + b,
        "The bias `b` is missing.": product.relu(),
        "Add `b` before the ReLU, not after it.": product.relu() + b,
        "The old values of `out` were added in. Overwrite them.": (old + product + b).relu(),
    }
    advice = likely_slip(out, slips, "Write the product into `out`, then add `b` and apply the ReLU there.")
    if not judge.same("Leaves `relu(x @ w + b)` in `out`", out, expected, advice):
        return
    judge.require(
        "Leaves `x`, `w` and `b` as they were",
        all(map(torch.equal, (x, w, b), args)),
        "An in-place operator wrote into one of the caller's tensors.",
    )
    used = footprint(answer, x, w, b, out).allocated_bytes
    # A Python scalar, as in `clamp_(min=0)`, may be wrapped in a tensor of a few bytes.
    advice = "Some step makes a temporary. Give it `out=`, or use its in-place form."
    judge.at_most("Allocates no tensor", used, 64, advice, format_bytes)
