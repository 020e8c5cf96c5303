"""The capstone's model, forward and backward, before and after its five repairs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from labkit.reproduce.rows import Row
from labkit.timing import compare
from labkit.workloads import capstone

CASE = "Capstone, forward and backward"


def run(device: torch.device, budget_s: float) -> Iterator[Row]:
    batch = capstone.batch(device=device)
    variants: dict[str, Callable[[], Any]] = {
        "starting model": partial(capstone.step, capstone.Classifier().to(device), *batch),
        "all five repairs": partial(capstone.step, capstone.repaired().to(device), *batch),
    }
    race = compare(variants | {"floor": capstone.floor(device=device)}, budget_s=budget_s, floors=["floor"])
    yield Row.of(CASE, race, "all five repairs", at_least=3, note="logits and gradients agree")
    yield Row.of(CASE, race, "floor", note="the matrix products alone")
