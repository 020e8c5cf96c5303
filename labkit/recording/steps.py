"""Counts each of the things that may mark a program's steps."""

from __future__ import annotations

from collections.abc import Hashable

from labkit.recording.data import WARM_UP, Beat, Marker

MOST_BEATS = 4096  # of each marker. Past this, every second one is kept, then every fourth, and so on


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

    @property
    def steady_seconds(self) -> float:
        """Since the warm-up ended."""
        return self.last.time - self._kept[: WARM_UP + 1][-1].time


class Steps:
    def __init__(self) -> None:
        self.series: dict[Marker, Series] = {}
        self.leading = Marker.LOOP  # the highest marker so far

    def hear(self, marker: Marker, source: Hashable, time: float) -> bool:
        """Whether this was a beat of the leading marker."""
        if marker not in self.series:
            self.series[marker] = Series(marker, source)
            self.leading = max(self.leading, marker)
        return self.series[marker].hear(source, time) and marker is self.leading

    @property
    def count(self) -> int:
        return self.series[self.leading].count if self.series else 0
