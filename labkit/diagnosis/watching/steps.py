"""Finds the steps of a program from what it does again and again."""

from __future__ import annotations

import enum
import gc
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

MOST_BEATS = 4096  # of each marker. Past this, every second one is kept, then every fourth, and so on
WARM_UP = 2  # steps
PATIENCE = 256  # model calls or backward passes, for an optimizer that exists and has not stepped yet


class Marker(enum.IntEnum):
    """What marks a step. The highest that a program has is used, so accumulated passes are one step."""

    LOOP = 0
    MODEL = 1
    BACKWARD = 2
    OPTIMIZER = 3

    def __str__(self) -> str:
        return ("turn of the loop", "call of the model", "backward pass", "optimizer step")[self]


class Beat(NamedTuple):
    step: int
    time: float


class StepsDone(SystemExit):
    """Ends the program after `--steps` steps, through its `finally` and `with` blocks, with status 0."""


class Limit(NamedTuple):
    steps: int
    reached: Callable[[], None]  # called just before `StepsDone` is raised


class Series:
    """The beats of one marker. A GAN has two optimizers and one step, so only one source is counted.

    That is the first source, until another comes twice with none of the first in between.
    """

    def __init__(self, marker: Marker, source: Hashable) -> None:
        self.marker, self._source = marker, source
        self.count = 0
        self.last = Beat(0, 0.0)
        self._kept: list[Beat] = []
        self._stride = 1
        self._others: dict[Hashable, float] = {}

    def hear(self, source: Hashable, time: float) -> bool:
        """Whether this was a beat."""
        if source != self._source:
            if source not in self._others:
                if len(self._others) > MOST_BEATS:
                    self._others.clear()
                self._others[source] = time
                return False
            if self.count == 1 or self.marker is Marker.LOOP:  # a trial run, or a loop that only prepared
                self.count, self._kept, self._stride = 0, [], 1
            self._source = source
            self._beat(self._others[source])
        self._others.clear()
        self._beat(time)
        return True

    def _beat(self, time: float) -> None:
        self.count += 1
        self.last = Beat(self.count, time)
        if self._keeps(self.count):
            self._kept.append(self.last)
            if len(self._kept) > MOST_BEATS:
                self._stride *= 2
                self._kept = [beat for beat in self._kept if self._keeps(beat.step)]

    def _keeps(self, step: int) -> bool:
        return step <= WARM_UP or step % self._stride == 0

    @property
    def beats(self) -> list[Beat]:
        return self._kept if self._kept[-1] == self.last else [*self._kept, self.last]

    @property
    def seconds(self) -> float:
        return self.last.time - self._kept[0].time


class Steps:
    def __init__(self) -> None:
        self.series: dict[Marker, Series] = {}
        self.leading = Marker.LOOP  # the highest marker so far
        self._awaits_optimizer: bool | None = None

    def hear(self, marker: Marker, source: Hashable, time: float) -> bool:
        """Whether this was a beat of the leading marker."""
        if marker not in self.series:
            self.series[marker] = Series(marker, source)
            self.leading = max(self.leading, marker)
        return self.series[marker].hear(source, time) and marker is self.leading

    @property
    def count(self) -> int:
        return self.series[self.leading].count if self.series else 0

    def have_reached(self, limit: int) -> bool:
        if self.count < limit or self.leading is Marker.OPTIMIZER:
            return self.count >= limit
        if self._awaits_optimizer is None:
            kinds = set(map(type, gc.get_objects()))
            self._awaits_optimizer = any(issubclass(kind, torch.optim.Optimizer) for kind in kinds)
        return not self._awaits_optimizer or self.count >= limit + PATIENCE

    def chosen(self) -> Series | None:
        """The highest marker, unless it ended early, as with a short fit before a long evaluation."""
        real = [series for series in self.series.values() if series.marker is not Marker.LOOP]
        real = real or list(self.series.values())
        start = min((series.beats[0].time for series in real), default=0)
        end = max((series.last.time for series in real), default=0)
        lasting = [s for s in real if s.count <= WARM_UP or s.last.time - start >= (end - start) / 4]
        return max(lasting, key=lambda series: series.marker, default=None)
