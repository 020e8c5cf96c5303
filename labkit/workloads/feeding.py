"""The image files and texts of lesson 14, and what its loaders need."""

from __future__ import annotations

import os
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from labkit.core.settings import using_threads
from labkit.workloads.ranks import by_value

KINDS, WORDS = 4, 1000
# Named, because Python's own choice depends on its version. Only Linux can safely fork.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
CAN_PIN_TO_A_CORE = hasattr(os, "sched_setaffinity")


def write_photos(
    folder: str | Path, count: int, size: tuple[int, int] = (320, 240)
) -> list[tuple[Path, int]]:
    """JPEG files of coloured clouds with some grain, each with its kind, which decides the tint."""
    from PIL import Image  # here, so that the module loads on a server that has only torch

    rng, photos = np.random.default_rng(0), []
    grain = rng.integers(0, 24, (size[1], size[0], 3), dtype=np.uint8)
    for number in range(count):
        kind, clouds = number % KINDS, rng.integers(0, 160, (6, 8, 3), dtype=np.uint8)
        clouds[..., kind : kind + 1] += 48
        smooth = Image.fromarray(clouds).resize(size, Image.Resampling.BILINEAR)
        photos.append((Path(folder) / f"{number:04}.jpg", kind))
        Image.fromarray(np.array(smooth) + np.roll(grain, number, 1)).save(photos[-1][0], quality=90)
    return photos


class Sendable(Dataset[Any]):
    """A data set that can reach a spawned worker even if its class was defined in a notebook."""

    def __init__(self, data: Any) -> None:
        self.data = data

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (by_value(self.data),)


@contextmanager
def on_one_core() -> Iterator[None]:
    """Inside, this thread and the processes that it starts all share one core."""
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(allowed)})
        with using_threads(1):
            yield
    finally:
        os.sched_setaffinity(0, allowed)


def make_texts(count: int, limit: int) -> list[list[int]]:
    """Lists of random words, as numbers. Most are short and a few are long, like reviews or messages."""
    rng = random.Random(0)
    lengths = (min(limit, 1 + int(rng.lognormvariate(0, 0.7) * limit / 5)) for _ in range(count))
    return [rng.choices(range(1, WORDS), k=length) for length in lengths]


def as_batch(
    texts: Sequence[list[int]], rows: Sequence[Sequence[int]], width: int = 0, device: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row lists the numbers of the texts that stand in it. It is padded to `width`, or to the longest.

    For each position this gives its word, the number of its text, and its place in that text. Padding
    belongs to the text `len(texts)`, which does not exist.
    """
    filled = [[(word, n, place) for n in row for place, word in enumerate(texts[n])] for row in rows]
    width = max(width, *map(len, filled))
    padded = [row + [(0, len(texts), 0)] * (width - len(row)) for row in filled]
    words, owners, places = torch.tensor(padded, device=device).permute(2, 0, 1).contiguous()
    return words, owners, places
