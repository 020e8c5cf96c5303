"""An optimizer's state. A fused kernel takes for granted that each moment has the layout of its weight.

If one has not, it pairs each number with another's moments, and raises nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from labkit.tuning.naming import Names
from labkit.tuning.remedies.base import for_each


def shaped_like(weight: Tensor, state: dict[str, Any]) -> list[tuple[str, Tensor]]:
    return [
        (key, v) for key, v in state.items() if isinstance(v, Tensor) and v.dim() and v.shape == weight.shape
    ]


def laid_out_like(weight: Tensor, value: Tensor) -> Tensor:
    if value.layout != torch.strided or value.stride() == weight.stride():
        return value.data
    return torch.empty_like(weight, dtype=value.dtype, device=value.device).copy_(value.data)


def is_aligned(optimizer: Optimizer) -> bool:
    pairs = ((w, value) for w, state in optimizer.state.items() for _, value in shaped_like(w, state))
    return all(value.stride() == weight.stride() for weight, value in pairs)


def align(optimizer: Optimizer) -> None:
    for weight, state in optimizer.state.items():
        for _, value in shaped_like(weight, state):
            value.data = laid_out_like(weight, value)


def aligning_code(names: Names, optimizers: Sequence[Optimizer]) -> list[str]:
    weight, state, value = map(names.unused, ("weight", "state", "value"))

    def lines(optimizer: str) -> list[str]:
        return [
            f"for {weight}, {state} in {optimizer}.state.items():  # after loading any checkpoint",
            f"    for {value} in {state}.values():",
            f"        if torch.is_tensor({value}) and {value}.dim() > 1 and {value}.shape == {weight}.shape:",
            f"            {value}.data = torch.empty_like({weight}, dtype={value}.dtype).copy_({value})",
        ]

    return for_each(names, "optimizer", optimizers, lines)


def in_state_dict(optimizer: Optimizer, saved: dict[str, Any]) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    """Each weight with its state in `saved`, which can be changed without changing the optimizer's own."""
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for weight, number in zip(group["params"], saved_group["params"], strict=True):
            if number in saved["state"]:
                saved["state"][number] = dict(saved["state"][number])
                yield weight, saved["state"][number]
