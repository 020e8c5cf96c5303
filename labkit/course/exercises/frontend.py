"""Exercises of lesson 02."""

from __future__ import annotations

from typing import Any

import torch

from labkit.core.trees import tensor_bytes
from labkit.course.exercises.python_layer import CallCounter
from labkit.course.scoring import Judge, exercise
from labkit.graphs import autograd_graph, compiled_graph
from labkit.internals.dispatch import DispatchMode
from labkit.memory import footprint
from labkit.units import format_bytes


class _Counter(DispatchMode):
    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return op(*args, **(kwargs or {}))


def _centring_advice(got: Any, x: torch.Tensor) -> str:
    mistakes = {
        "You subtracted the mean of the whole matrix.": x.mean(),
        "You subtracted the mean of each column.": x.mean(dim=0),
        "The row means were laid along the columns: they need the shape `(rows, 1)`.": x.mean(dim=1),
    }
    comparable = isinstance(got, torch.Tensor) and (got.shape, got.dtype) == (x.shape, x.dtype)
    made = [
        text
        for text, mean in mistakes.items()
        if comparable and mean.shape in ((), x.shape[1:]) and torch.allclose(got, x - mean, atol=1e-5)
    ]
    return " ".join([*made, "Each row needs its own mean subtracted."])


@exercise(
    "centre-rows",
    hints=[
        "`x.mean(dim=1)` gives the mean of every row in one operator.",
        "To subtract it from `x` it must have shape `(rows, 1)`. Look at `keepdim`.",
    ],
    solution="""
        def centre_rows(x):
            return x - x.mean(dim=1, keepdim=True)
    """,
    explanation="The loop over rows still happens, but inside two kernels. The dispatcher is crossed twice, "
    "however many rows there are.",
)
def _centre_rows(answer: Any, judge: Judge) -> None:
    # Square first: there a mean along the wrong side still broadcasts, and so gets advice and no error.
    for shape in ((24, 24), (50, 7)):
        original = torch.randn(shape)
        x = original.clone()
        with CallCounter() as calls, _Counter() as operators:
            got = answer(x)
        advice = _centring_advice(got, original)
        if not judge.same("Centres each row", got, original - original.mean(dim=1, keepdim=True), advice):
            return
        judge.require(
            "Leaves `x` as it was", torch.equal(x, original), "`-=` writes into the caller's tensor."
        )
        looped = operators.count >= len(x)
        advice = "A Python loop dispatches operators for every row." if looped else "Views count too."
        judge.at_most("Dispatches few operators", operators.count, 4, advice)
        calls.require_torch(judge)


@exercise(
    "lean-swish",
    hints=[
        "Draw `autograd_graph(swish(h))`. Each node saves for itself, so fewer nodes save less.",
        "This is `h * sigmoid(h)`, and `torch.nn.functional` has it as one operator under another name.",
    ],
    solution="""
        def lean_swish(h):
            return torch.nn.functional.silu(h)
    """,
    explanation="`silu` has a backward formula of its own, which saves only `h` and works the sigmoid out "
    "again. A little arithmetic buys a tensor of memory.",
)
def _lean_swish(answer: Any, judge: Judge) -> None:
    x, weights = (3 * torch.randn(64, 128)).requires_grad_(), torch.randn(64, 128)
    h = x.clone()
    got, want = answer(h), x * x.sigmoid()
    advice = "`swish(h)` equals `h * sigmoid(h)`. Functions that only look similar will not do."
    if not judge.same("Gives the same values", got, want, advice):
        return
    advice = "An in-place operator overwrites the caller's tensor, and autograd then saves a copy of it."
    if not judge.require("Leaves `h` as it was", torch.equal(h, x), advice):
        return
    if not judge.require("Has a gradient", got.requires_grad, "Saving nothing this way also learns nothing."):
        return
    graph, size = autograd_graph(got), tensor_bytes(x)
    advice = "Whatever you detach counts as a constant. If you wrote a `backward`, check its formula."
    gradients = [torch.autograd.grad(result, x, weights)[0] for result in (got, want)]
    judge.same("Gives the same gradient", gradients[0], gradients[1], advice, rtol=1e-4, atol=1e-5)
    savers = ", ".join(dict.fromkeys(f"`{tensor.node}`" for tensor in graph.saved if tensor.bytes >= size))
    advice = f"These nodes save tensors: {savers}. Look for one operator that does it all."
    if judge.at_most("Saves one tensor", graph.saved_bytes, size, advice, format_bytes):
        # The graph does not list what a custom Function keeps on its `ctx`. The result is one of the tensors.
        kept = footprint(lambda: answer(x.clone())).retained_bytes // size - 1
        advice = "A tensor that is stored on `ctx` stays in memory just as a saved one does."
        judge.at_most("Saves one tensor", kept * size, size, advice, format_bytes)


@exercise(
    "one-graph",
    hints=[
        "Python's `if` needs the value of `norm` now. A tensor operator can make the choice later.",
        "Use `torch.where(condition, a, b)`, or divide by something that is 1 when the norm is small.",
    ],
    solution="""
        def clip(x):
            return x / x.norm().clamp(min=1)
    """,
    explanation="The choice is now arithmetic, so Dynamo can capture it without knowing the values. On a GPU "
    "the eager version gains too, since Python no longer waits for the norm.",
)
def _one_graph(answer: Any, judge: Judge) -> None:
    direction = torch.nn.functional.normalize(torch.randn(16), dim=0)
    long, short = direction * (2 + torch.rand(())), direction * (0.2 + 0.6 * torch.rand(()))
    shrink = "A vector with a norm above 1 must be divided by its norm, as a whole."
    keep = "A vector with a norm below 1 must come back unchanged."
    cases = [
        ("Shrinks a long vector", long, direction, shrink),
        ("Shrinks a long vector", direction * 1.02, direction, shrink),
        ("Leaves a short vector alone", short, short, keep),
        ("Leaves a short vector alone", direction * 0.98, direction * 0.98, keep),
        ("Leaves a short vector alone", direction * 0, direction * 0, "A vector of zeros has a norm of 0."),
    ]
    for criterion, vector, want, advice in cases:
        x = vector.clone()
        if not judge.same(criterion, answer(x), want, advice):
            return
        judge.require("Leaves `x` as it was", torch.equal(x, vector), "`/=` writes into the caller's tensor.")
    result = compiled_graph(answer, long, backend="eager")
    advice = " ".join(f"`{found.location.text}` breaks it: {found.reason}." for found in result.breaks)
    advice += " Keep the norm a tensor: `if` and `.item()` need its value, which Dynamo does not have."
    if judge.at_most("Has no graph break", len(result.breaks), 0, advice):
        judge.require("Is captured", result.graphs, "Dynamo captured nothing. Do not switch it off.")
