"""Chooses the training loop, and divides the run into stages such as set-up and the steady state."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence

from labkit.core.frames import Line
from labkit.diagnosis.places import IMPORTING, Place, Places
from labkit.diagnosis.result import PHASES, Phase, Span, Stage
from labkit.recording.data import WARM_UP, Beat, Marker, Recording, Sample
from labkit.recording.frames import NOWHERE
from labkit.recording.seconds import Seconds
from labkit.recording.sources import Sources

STEADY = "steady state"
MOST_SPANS = 100


def step_marker(beats: Mapping[Marker, Sequence[Beat]]) -> Marker | None:
    """The highest marker, unless it ended early, as with a short fit before a long evaluation."""
    real = {marker: own for marker, own in beats.items() if marker is not Marker.LOOP} or beats
    start = min((own[0].time for own in real.values()), default=0)
    end = max((own[-1].time for own in real.values()), default=0)
    last = {marker: own[-1] for marker, own in real.items()}
    return max(
        (m for m, b in last.items() if b.step <= WARM_UP or b.time - start >= (end - start) / 4), default=None
    )


class Stages:
    def __init__(self, recording: Recording, places: Places) -> None:
        self.marker = marker = step_marker(recording.beats)
        self._periods, self._samples, self._places = recording.slowed, recording.samples, places
        self.beats = beats = () if marker is None else recording.beats[marker]
        self.counted = marker is not None and (marker > Marker.LOOP or recording.counted_every_turn)
        self.has_steady_state = len(beats) >= 2
        self._work, self.start, self.end = recording.started, recording.started, math.inf
        if self.has_steady_state:
            self.start = beats[min(WARM_UP, len(beats) - 1) - 1].time
            self._work = min(recording.first_work or math.inf, beats[0].time)
            # Calls of the model after the last step, such as a last validation, are work like any other.
            later = [b.time for b in recording.beats.get(Marker.MODEL, ()) if b.time > beats[-1].time]
            self.end = (later[-1] if len(later) > 2 else beats[-1].time) if self.counted else math.inf
        self._by_stage: dict[str, list[Sample]] = {
            name: [] for name in ("imports", "set-up", "warm-up", STEADY, "afterwards")
        }
        for sample in self._samples:
            self._by_stage[self._stage_of(sample)].append(sample)
        self.steady = self._undisturbed(self._by_stage[STEADY])

    def line_of(self, sample: Sample) -> Line:
        return self._places(sample.stack).place.line

    def _stage_of(self, sample: Sample) -> str:
        if self._places(sample.stack).called == IMPORTING:
            return "imports"
        if sample.time < self.start:
            return "set-up" if sample.time < self._work else "warm-up"
        return STEADY if sample.time <= self.end else "afterwards"

    def _was_watched(self, start: float, end: float) -> float:
        """For how long between these times an inspection or other work of labkit's slowed the program."""
        return sum(max(0, min(end, to) - max(start, since)) for since, to in self._periods)

    def _undisturbed(self, samples: list[Sample]) -> list[Sample]:
        """Inspected steps are left out, unless there is little else. A line that ran only in them stays."""
        watched = [any(since <= sample.time <= to for since, to in self._periods) for sample in samples]
        plain = [sample for sample, inside in zip(samples, watched, strict=True) if not inside]
        self.only_inspected = 4 * len(plain) < len(samples) and len(plain) < 200
        if self.only_inspected:
            return samples
        lines = set(map(self.line_of, plain))
        return plain + [
            s for s, inside in zip(samples, watched, strict=True) if inside and self.line_of(s) not in lines
        ]

    def listed(self, earlier_imports: float, sources: Sources) -> tuple[Stage, ...]:
        stages = []
        for name, samples in self._by_stage.items():
            lines: Seconds[Line] = Seconds()
            for sample in samples:
                lines[self.line_of(sample)] += sample.seconds
            seconds = lines.total() + earlier_imports * (name == "imports")
            line, most = max(lines.items(), key=lambda item: item[1], default=(NOWHERE, 0))
            stands_out = name in ("set-up", "afterwards") and line != NOWHERE and most > max(seconds / 3, 0.1)
            if seconds:
                shown = name if self.has_steady_state or name != STEADY else "the work"
                stages.append(Stage(shown, seconds, sources.locate(line) if stands_out else None))
        return tuple(stages)

    def plain_steps(self) -> list[tuple[Beat, Beat]]:
        """The steps of the steady state that labkit did not slow down. A pair may span several."""
        steady = [(a, b) for a, b in itertools.pairwise(self.beats) if a.time >= self.start]
        return [
            (a, b) for a, b in steady if self._was_watched(a.time, b.time) < (b.time - a.time) / 50
        ] or steady

    def step_seconds(self) -> float | None:
        """The average, since a pause in every tenth step is part of what a step costs."""
        if not self.has_steady_state:
            return sum(sample.seconds for sample in self.steady) or None
        plain = self.plain_steps()
        return sum(b.time - a.time for a, b in plain) / sum(b.step - a.step for a, b in plain)

    def timeline(self, phases: Mapping[Place, Phase]) -> tuple[Span, ...]:
        """`phases` corrects a place's phase: a line that computes the loss is forward too."""
        if not self.has_steady_state or not self.counted:
            return ()
        stride = math.ceil(len(self.beats) / MOST_SPANS)
        edges = [Beat(0, self._work), *self.beats[:WARM_UP], *self.beats[WARM_UP + stride - 1 :: stride]]
        times, spans = [sample.time for sample in self._samples], []
        for a, b in itertools.pairwise(edges):
            seconds = dict.fromkeys(PHASES, 0.0)
            for sample in self._samples[bisect_left(times, a.time) : bisect_left(times, b.time)]:
                if (seen := self._places(sample.stack)).called != IMPORTING:
                    seconds[phases.get(seen.place, seen.place.phase)] += sample.seconds
            watched = self._was_watched(a.time, b.time) > (b.time - a.time) / 10
            # Samples divide the time. Its length comes from the clock, unless labkit's own work is in it.
            sampled = sum(seconds.values())
            scale = (1 if watched or not sampled else (b.time - a.time) / sampled) / (b.step - a.step)
            counted = a.time >= self.start and (self.only_inspected or not watched)
            spans.append(
                Span(a.step + 1, b.step - a.step, {p: t * scale for p, t in seconds.items()}, counted)
            )
        return tuple(spans)
