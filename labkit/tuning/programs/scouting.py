"""The first run of a program, under `diagnose`. It says what a step is, and how many steps a trial needs."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple, NoReturn

from labkit.diagnosis.errors import NoTorchWork
from labkit.diagnosis.instrument import Diagnosing
from labkit.diagnosis.result import DiagnosedRun
from labkit.recording.data import Marker
from labkit.recording.frames import Ownership
from labkit.recording.limit import Limit


class Scouted(NamedTuple):
    diagnosis: DiagnosedRun
    marker: Marker
    steps: int
    has_ended: bool  # by itself, so that `steps` are all that it has
    files: tuple[str, ...]  # the user's that ran


@dataclass
class Scout:
    name: str
    steps: int
    least_seconds: float

    def start(self, outside: FrameType, ownership: Ownership, end: Callable[[], NoReturn]) -> None:
        self._watching, self._limit = Diagnosing(self.name), Limit(self.steps, end, self.least_seconds)
        self._watching.start(sys._getframe(1), outside, ownership, self._limit, is_importing=True)

    def finish(self) -> Scouted | None:
        """None if no model ran."""
        try:
            result = self._watching.finish(None)
        except NoTorchWork:
            return None
        assert self._watching.diagnosis
        recording = self._watching.diagnosis.recording
        beats = recording.beats
        files = tuple(map(os.path.realpath, filter(os.path.isfile, recording.sources)))
        if (marker := max(beats, default=Marker.LOOP)) is Marker.LOOP:
            return None
        return Scouted(result, marker, beats[marker][-1].step, not self._limit.was_reached, files)
