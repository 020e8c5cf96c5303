"""A backward pass of labkit's own, which leaves every `.grad` alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from labkit.core.devices import CPU, about
from labkit.core.interrupts import run_interruptibly
from labkit.core.trees import tensors_in
from labkit.internals.nodes import leaves_behind
from labkit.internals.tensors import without_accumulation_hooks


def differentiable(result: Any) -> list[Tensor]:
    return [t for t in tensors_in(result) if not t.is_leaf and t.layout == torch.strided and not t.is_nested]


def seeds_for(outputs: list[Tensor]) -> list[Tensor]:
    """The gradients from which `run_backward` starts. They are random, and the same in every run."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(t.shape, generator=generator, device="cpu").to(t.device, t.dtype) for t in outputs]


def run_backward(
    outputs: list[Tensor],
    leaves: Iterable[Tensor] = (),
    take: Callable[[Tensor, Tensor], object] = lambda leaf, gradient: None,
    retain_graph: bool = False,
) -> None:
    """Back-propagate a fixed random gradient, and hand each leaf's to `take` as it arrives.

    It is then dropped, so the gradients never take the model's size together. A reentrant checkpoint hides
    its weights from the graph, so pass those as `leaves`. It also rejects `autograd.grad`, hence `backward`.
    """

    def hand_over(leaf: Tensor) -> None:
        if leaf.grad is not None:
            take(leaf, leaf.grad)
        leaf.grad = None
        if leaf.numel() > 2**18:  # malloc seldom fits the next gradient into the hole that this one leaves
            about(CPU).release_cached_memory()

    with ExitStack() as undo:
        for leaf in {
            id(t): t for t in (*leaves, *leaves_behind(outputs)) if t.is_leaf and t.requires_grad
        }.values():
            undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
            undo.enter_context(without_accumulation_hooks(leaf))  # the user's may step an optimizer
            undo.enter_context(leaf.register_post_accumulate_grad_hook(hand_over))
        if outputs:
            run_interruptibly(torch.autograd.backward, outputs, seeds_for(outputs), retain_graph)
