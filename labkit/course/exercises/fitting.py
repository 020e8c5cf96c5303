"""Exercises of lesson 15."""

from __future__ import annotations

from numbers import Real
from typing import Any

import torch
from torch import nn

from labkit.course.scoring import Judge, exercise


def _kept_by_adamw(model: nn.Module) -> int:
    """Counted after a real step, less the optimizer's counters, which are four bytes a tensor."""
    optimizer = torch.optim.AdamW(model.parameters())
    torch.stack([weight.sum() for weight in model.parameters()]).sum().backward()
    optimizer.step()
    averages = [t for state in optimizer.state.values() for name, t in state.items() if name != "step"]
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    return sum(t.nbytes for t in [*model.parameters(), *gradients, *averages])


@exercise(
    "training-bytes",
    hints=[
        "`weight.nbytes` is the size of one tensor, in whatever dtype it has.",
        "A weight that is trained has three companions of its own size. A frozen one has none.",
    ],
    solution="""
        def training_bytes(model):
            return sum(w.nbytes * (4 if w.requires_grad else 1) for w in model.parameters())
    """,
    explanation="A trained weight needs four tensors of its size: itself, its gradient and AdamW's two "
    "averages. `model.parameters()` lists a weight once, even if two layers share it.",
)
def _training_bytes(answer: Any, judge: Judge) -> None:
    def model() -> nn.Sequential:
        words, width = torch.randint(20, 60, (2,)).tolist()
        return nn.Sequential(nn.Embedding(words, width), nn.Linear(width, width), nn.Linear(width, words))

    frozen, tied = model(), model()
    frozen[0].requires_grad_(False)
    tied[2].weight = tied[0].weight
    cases = {
        "A model in float32": (model(), "Count each weight, its gradient and two averages, in bytes."),
        "A model in bfloat16": (model().bfloat16(), "A number is not always four bytes. Ask the tensor."),
        "A model with a frozen layer": (
            frozen,
            "A frozen weight has no gradient and no averages, but stays.",
        ),
        "A model whose layers share a weight": (tied, "A shared weight is stored once, so count it once."),
    }
    for criterion, (one, advice) in cases.items():
        if not judge.require("Returns a number", isinstance(got := answer(one), Real), "Return the bytes."):
            return
        want = _kept_by_adamw(one)
        if not judge.require(
            criterion, got == want, f"Got {got:,} where a real step keeps {want:,}. {advice}"
        ):
            return


_OTHERS, _PIECES, _TOO_LARGE = "other programs", "fragmentation", "too large"


@exercise(
    "out-of-memory",
    hints=[
        "If `allocated + tried` is more than the capacity, nothing but a smaller step can help.",
        "Otherwise ask whether the request would have fitted in `free + unallocated`, had that been one "
        "piece.",
    ],
    solution="""
        def cause(tried, capacity, free, allocated, unallocated):
            if allocated + tried > capacity:
                return "too large"
            if tried <= free + unallocated:
                return "fragmentation"
            return "other programs"
    """,
    explanation="Each cause has its own cure: a smaller step, `expandable_segments:True`, or a look at "
    "`nvidia-smi`. The CUDA context counts among the others here, so a step that needs nearly the whole card "
    "is in truth too large.",
)
def _out_of_memory(answer: Any, judge: Judge) -> None:
    # Shares of the card: tried, free, allocated, unallocated.
    cases = [
        (_TOO_LARGE, (0.2, 0.03, 0.9, 0.02), "The tensors and the request together are more than the card."),
        (
            _TOO_LARGE,
            (0.72, 0.4, 0.29, 0.29),
            "Much is unallocated, but even an empty card could not hold it.",
        ),
        (_PIECES, (0.1, 0.02, 0.6, 0.35), "PyTorch holds more unallocated memory than the request needs."),
        (_PIECES, (0.3, 0.2, 0.55, 0.2), "Add the free memory to the unallocated: together they would do."),
        (_OTHERS, (0.1, 0.03, 0.3, 0.02), "Most of the card is neither free nor PyTorch's."),
        (_OTHERS, (0.3, 0.05, 0.2, 0.15), "Free and unallocated together are too little. Who has the rest?"),
    ]
    for want, shares, advice in cases:
        capacity = float(torch.randint(8, 81, ()))
        tried, free, allocated, unallocated = (round(share * capacity, 2) for share in shares)
        got = answer(tried, capacity, free, allocated, unallocated)
        words = f'Got {got!r:.40}. Each branch must `return` "{_TOO_LARGE}", "{_PIECES}" or "{_OTHERS}".'
        if not judge.require("Returns one of the three causes", got in (_TOO_LARGE, _PIECES, _OTHERS), words):
            return
        call = f"`cause({tried}, {capacity}, {free}, {allocated}, {unallocated})`"
        judge.require(f'Recognises "{want}"', got == want, f'{call} gave "{got}". {advice}')
