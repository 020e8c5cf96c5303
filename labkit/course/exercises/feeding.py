"""Exercises of lesson 14."""

from __future__ import annotations

from typing import Any

import torch

from labkit.course.scoring import Judge, exercise
from labkit.workloads.traffic import passes


@exercise(
    "flip-half",
    hints=[
        "Draw one random number for each photo: `torch.rand(len(photos))`.",
        "`torch.where(chosen, flipped, photos)` picks from two batches. Give `chosen` the shape "
        "(batch, 1, 1, 1).",
    ],
    solution="""
        def flip_half(photos):
            chosen = torch.rand(len(photos), 1, 1, 1, device=photos.device) < 0.5
            return torch.where(chosen, photos.flip(-1), photos)
    """,
    explanation="Each photo gets a coin of its own, and the whole batch takes a few operators. With one coin "
    "for the batch the code would still run, but the model would see less varied batches.",
)
def _flip_half(answer: Any, judge: Judge) -> None:
    photos, choices = torch.rand(200, 3, 6, 8), []
    for _ in range(2):
        got = answer(given := photos.clone())
        is_batch = isinstance(got, torch.Tensor) and got.shape == photos.shape
        if not judge.require(
            "Returns a batch of the same shape", is_batch, "Return one tensor like `photos`."
        ):
            return
        advice = "The loader may hand out the same tensor in the next epoch, so make a new one."
        judge.require("Leaves its argument as it was", torch.equal(given, photos), advice)
        kept, flipped = ((got == version).flatten(1).all(1) for version in (photos, photos.flip(-1)))
        advice = "Mirror the last dimension, which is the width, and choose once for a whole photo."
        if not judge.require("Each photo is itself or its mirror image", (kept | flipped).all(), advice):
            return
        count = int(flipped.sum())
        advice = f"{count} of 200 were flipped. Toss a fair coin for each photo, and not one for the batch."
        judge.require("About half are flipped", 60 <= count <= 140, advice)
        choices.append(flipped)
    advice = "The same photos were flipped twice. Draw new random numbers in each call."
    judge.require("Chooses anew each time", not torch.equal(*choices), advice)
    advice = "A loop pays for each operator once for each photo. Work on the whole batch."
    judge.at_most("Operators for 200 photos", len(passes(answer, photos.clone())), 20, advice)


@exercise(
    "buckets",
    hints=[
        "Sort the numbers of the texts by length, and cut that list into batches.",
        "Then shuffle the list of batches, and not the texts: `torch.randperm(len(batches))` gives an order.",
    ],
    solution="""
        def buckets(lengths, size):
            order = sorted(range(len(lengths)), key=lambda n: lengths[n])
            batches = [order[start : start + size] for start in range(0, len(order), size)]
            return [batches[n] for n in torch.randperm(len(batches))]
    """,
    explanation="Sorting puts texts of like length together, and shuffling the batches keeps the model from "
    "seeing all the short ones first. Each batch still holds the same texts in every epoch. To vary that "
    "too, shuffle first, and sort only within groups of a few dozen batches.",
)
def _buckets(answer: Any, judge: Judge) -> None:
    lengths, size = (torch.randn(1003) * 0.7 + 3.3).exp().clamp(1, 128).int().tolist(), 8
    epochs = [answer(list(lengths), size) for _ in range(2)]
    are_lists = all(isinstance(e, list) and all(isinstance(batch, list) for batch in e) for e in epochs)
    if not judge.require("Returns a list of lists", are_lists, "Each batch is a list of the texts' numbers."):
        return
    first, second = epochs
    advice = "Return indices into `lengths`, and not the lengths. Keep the last batch even if it is short."
    if not judge.require("Has every text once", sorted(sum(first, [])) == [*range(len(lengths))], advice):
        return
    is_full = max(map(len, first)) <= size and len(first) == -(-len(lengths) // size)
    if not judge.require("Fills its batches", is_full, "All but one of them must have `size` texts."):
        return
    longest = [max(lengths[n] for n in batch) for batch in first]
    padded = sum(most * len(batch) for most, batch in zip(longest, first, strict=True))
    advice = "Texts of very different lengths share a batch. Sort before you cut, and shuffle afterwards."
    judge.at_most("Padding", 1 - sum(lengths) / padded, 0.2, advice, "{:.0%} of the positions".format)
    advice = "The batches go by length, so training would too. Shuffle the list of batches."
    judge.require(
        "Mixes short and long batches", longest not in (sorted(longest), sorted(longest)[::-1]), advice
    )
    judge.require("Gives another order each time", first != second, "Draw a new order in each call.")
