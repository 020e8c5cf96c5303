"""Exercises of lesson 17."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import torch

from labkit.course.scoring import Judge, exercise


@exercise(
    "token-rate",
    hints=[
        "One step reads the weights once, and the whole cache of every text in the batch.",
        "Steps a second are the bandwidth divided by those bytes. Each step makes one token for each text.",
    ],
    solution="""
        def most_tokens_a_second(bandwidth, weight_bytes, cache_bytes, length, batch):
            return batch * bandwidth / (weight_bytes + batch * length * cache_bytes)
    """,
    explanation="A batch shares the weights, and shares none of the cache. So with long texts a larger batch "
    "soon gains little, which is why models let several heads share their keys and values.",
)
def _token_rate(answer: Any, judge: Judge) -> None:
    bandwidth, weights, cache = ((1 + torch.rand(3)) * torch.tensor([1e12, 8e9, 1e5])).tolist()
    cases = {
        "One text, with an empty cache": (0, 1, "Divide the bytes a second by the bytes that a step reads."),
        "One long text": (20_000, 1, "A step also reads `cache_bytes` for each of the `length` tokens."),
        "A batch, with empty caches": (
            0,
            32,
            "The weights are read once, and the step makes `batch` tokens.",
        ),
        "A batch of long texts": (20_000, 32, "Each text has a cache of its own, and all of them are read."),
    }
    for criterion, (length, batch, advice) in cases.items():
        got = answer(bandwidth, weights, cache, length, batch)
        want = batch * bandwidth / (weights + batch * length * cache)
        if not judge.require("Returns a number", isinstance(got, Real), f"Got a {type(got).__name__}."):
            return
        words = f"Got {got:.4g} where the limit is {want:.4g}. {advice}"
        if not judge.require(criterion, math.isclose(got, want, rel_tol=1e-6), words):
            return


@exercise(
    "speculate",
    hints=[
        "`choices[0]` is right in any case. `choices[1]` is right only if `guesses[0]` was `choices[0]`.",
        "Count the guesses from the front that equal the model's choice. Keep one more choice than that.",
    ],
    solution="""
        def keep(guesses, choices):
            right = 0
            while right < len(guesses) and guesses[right] == choices[right]:
                right += 1
            return choices[: right + 1]
    """,
    explanation="Every token that is kept is the model's own choice after the right text, so the answer is "
    "the same as without guessing. Bad guesses cost some time, and apart from rounding they change no word.",
)
def _speculate(answer: Any, judge: Judge) -> None:
    choices = torch.randperm(1000)[:5].tolist()
    cases = {
        "The first guess is wrong": ([0, 1, 2, 3], 1, "The model's first choice needs no guess, so keep it."),
        "Two guesses are right": (
            [2, 3],
            3,
            "Keep those, and the model's own token in place of the wrong one.",
        ),
        "A guess is right after a wrong one": (
            [1],
            2,
            "All that follows a wrong guess rests on it. Stop there.",
        ),
        "Every guess is right": ([], 5, "The choice after the last guess is right too, and comes free."),
    }
    for criterion, (wrong, count, advice) in cases.items():
        guesses = [token + 1000 * (n in wrong) for n, token in enumerate(choices[:4])]
        got = answer(list(guesses), list(choices))
        if not judge.require("Returns a list", isinstance(got, list), f"Got a {type(got).__name__}."):
            return
        words = f"`keep({guesses}, {choices})` gave {got}. {advice}"
        judge.require(criterion, got == choices[:count], words)
    words = "With no guesses, `choices` holds just the next token. Keep it."
    judge.require("There is no guess", answer([], choices[:1]) == choices[:1], words)
