"""Exercises of lesson 07."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from labkit.core.trees import tensor_bytes
from labkit.course.scoring import Judge, exercise
from labkit.inplace.blaming import blame
from labkit.memory import footprint
from labkit.units import format_bytes

_MISSED = "Autograd missed a step. It records nothing under `no_grad`, or through `.data` or `detach()`."


def _trains(judge: Judge, step: Any, *args: Any, clue: str) -> bool:
    findings = blame(step, *args).findings
    clue = _MISSED if findings and findings[0].kind == "silent" and not findings[0].saved else clue
    advice = f"{findings[0].write or 'A write'}. {findings[0].explanation} {clue}" if findings else ""
    return judge.require("No write spoils what backward needs", not findings, advice)


@exercise(
    "gate-in-place",
    hints=[
        "There are four operations. For each, ask what its backward formula needs: input, result or nothing.",
        "Multiplying by a number and adding a number save no tensor. Sigmoid saves its result.",
        "`x * 2` must make a tensor, since `x` is the caller's. So must whatever follows the sigmoid.",
    ],
    solution="""
        def gate(x):
            squashed = (x * 2).add_(1).sigmoid_()
            return squashed * 3
    """,
    explanation="Nothing has saved `x * 2`, so the addition and the sigmoid can both write into it. "
    "The sigmoid then saves that tensor, and the last product has to leave it alone.",
)
def _gate_in_place(answer: Any, judge: Judge) -> None:
    source = torch.randn(64, 256, requires_grad=True)
    want, x = 3 * torch.sigmoid(2 * source + 1), source.clone()
    if not judge.same("Gives `3 * sigmoid(2 * x + 1)`", answer(x), want):
        return
    judge.require("Leaves `x` as it was", torch.equal(x, source), "The first operation must make a tensor.")
    upstream = torch.randn_like(source)
    advice = "Your result has no gradient at all: `detach()`, `.data` and `no_grad` all cut it off from `x`."
    if not judge.require("Is recorded by autograd", answer(source.clone()).requires_grad, advice):
        return
    clue = "Sigmoid saves its result, so look for a write that comes after it."
    if _trains(judge, lambda: answer(source.clone()).backward(upstream), clue=clue):
        expected = torch.autograd.grad(want, source, upstream)[0]
        judge.same("Gives the right gradient", source.grad, expected, _MISSED)
    # Each Python number becomes a tensor of a few bytes, which is not what is being counted.
    count = footprint(answer, source.clone()).allocated_bytes // tensor_bytes(source)
    advice = f"Each takes {format_bytes(tensor_bytes(source))}. Which operations can share one?"
    judge.at_most("New tensors of the size of `x`", count, 2, advice)


def _reference_step(generator: nn.Module, critic: nn.Module, optimizer: Any, noise: Tensor) -> None:
    score = critic(generator(noise))
    F.softplus(-score).mean().backward(inputs=list(generator.parameters()), retain_graph=True)
    F.softplus(score).mean().backward(inputs=list(critic.parameters()))
    optimizer.step()


def _forward_passes(answer: Any, networks: tuple[nn.Module, nn.Module], noise: Tensor) -> int:
    generator, critic = copy.deepcopy(networks)
    scores: list[Tensor] = []
    critic.register_forward_hook(lambda module, args, score: scores.append(score))
    answer(generator, critic, torch.optim.SGD(critic.parameters(), lr=0.5, fused=True), noise)
    return len(scores)


@exercise(
    "critic-step",
    hints=[
        "Run `blame` on the broken step. Which line saved the critic's weights, and which overwrote them?",
        "The generator's gradient flows through the critic, so it needs the weights that made the score.",
        "Keep all the lines, and change their order. Only the last `backward` may free the graph.",
    ],
    solution="""
        import torch.nn.functional as F

        def gan_step(generator, critic, optimizer, noise):
            score = critic(generator(noise))
            F.softplus(score).mean().backward(inputs=list(critic.parameters()), retain_graph=True)
            F.softplus(-score).mean().backward(inputs=list(generator.parameters()))
            optimizer.step()
    """,
    explanation="Both backward passes now see the weights that made the score. With a fused optimizer "
    "nothing would have told you that they did not.",
    returns=False,
)
def _critic_step(answer: Any, judge: Judge) -> None:
    start = nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    mine, theirs, noise = copy.deepcopy(start), copy.deepcopy(start), torch.randn(16, 4)
    optimizers = [torch.optim.SGD(critic.parameters(), lr=0.5, fused=True) for _, critic in (mine, theirs)]
    _reference_step(*mine, optimizers[0], noise)
    clue = "The generator's backward pass needs the critic's weights as they were when it made the score."
    if not _trains(judge, answer, *theirs, optimizers[1], noise, clue=clue):
        return
    advice = "Both losses can be computed from the one `score`."
    if not judge.at_most("Forward passes of the critic", _forward_passes(answer, start, noise), 1, advice):
        return

    criterion = "The generator gets the right gradient"
    got, want = ([p.grad for p in generator.parameters()] for generator, _ in (theirs, mine))
    advice = "Its `.grad` is `None`. It needs a backward pass of its own loss, with no `zero_grad` after it."
    if judge.require(criterion, all(gradient is not None for gradient in got), advice):
        advice = (
            "It must come from `softplus(-score)` alone. Without `inputs=`, the critic's loss adds to it."
        )
        judge.same(criterion, got, want, advice)

    criterion = "The critic takes its step"
    stepped, right, before = (list(critic.parameters()) for _, critic in (theirs, mine, start))
    advice = "Its weights did not move. Call `optimizer.step()` while they hold their gradients."
    if judge.require(criterion, not all(map(torch.equal, stepped, before)), advice):
        advice = (
            "It takes one step, on the gradient of its own loss alone, which is `softplus(score)`. "
            "Without `inputs=`, the generator's loss adds to that gradient."
        )
        judge.same(criterion, stepped, right, advice)
