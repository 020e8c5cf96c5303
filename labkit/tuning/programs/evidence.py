"""What a run of a program saw and computed, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from labkit.edits.proof import Values
from labkit.tuning.checking import Observation
from labkit.tuning.programs.stopwatch import Times


class Where(NamedTuple):
    """One tensor among the arguments of one call of a model."""

    step: int
    call: int  # within that step
    argument: str


class Glimpse(NamedTuple):
    """Enough of a tensor to tell it from another batch."""

    shape: tuple[int, ...]
    elements: np.ndarray  # a few, evenly spaced
    newest: np.ndarray | None = None  # of integers, the last in each row: all that a model with a cache gets


@dataclass
class Evidence:
    times: Times = Times(0)
    first_steps: Observation = field(default_factory=dict)  # losses or outputs, gradients, buffers, weights
    start: Values = field(default_factory=dict)  # each weight before its first update
    sizes: dict[str, float] = field(default_factory=dict)  # of each weight's made-up gradient
    data: dict[Where, Glimpse] = field(default_factory=dict)
    losses: dict[int, float] = field(default_factory=dict)  # by step
    rates: dict[int, set[float]] = field(default_factory=dict)  # the learning rates, by step
    random_state: int = 0  # a digest of the global generators at the end
    peak_bytes: int = 0  # the most in use at the end of any model call
