"""The timeline of a live run: a lane for its steps, its loop, each thread and worker, and the GPU."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, pairwise

from labkit.diagnosis.lanes import Activity, Bar, Lane
from labkit.diagnosis.others import is_waiting
from labkit.diagnosis.places import ACTIVITIES, Place, Places, Seen
from labkit.diagnosis.result import PHASE_NAMES, Phase
from labkit.diagnosis.stages import Stages
from labkit.recording.data import Recording, Sample
from labkit.recording.sources import Sources

FEW_STEPS = 3


class Lanes:
    """`phases` corrects a place's phase: a line that computes the loss is forward too."""

    def __init__(
        self, recording: Recording, places: Places, sources: Sources, phases: Mapping[Place, Phase]
    ) -> None:
        self._recording, self._places, self._sources, self._phases = recording, places, sources, phases

    def _described(self, seen: Seen, is_the_loop: bool) -> tuple[str, Activity]:
        """A line's place and not its text, since a saved result holds only the lines that it shows."""
        phase = self._phases.get(seen.place, seen.place.phase)
        where = self._sources.locate(seen.place.line).place if seen.place.lines else ""
        doing = seen.called if seen.called in ACTIVITIES or not where else ""
        task = seen.place.task if seen.place.task != "training" else None
        usual = "loading data" if phase == "data" and not is_the_loop else PHASE_NAMES[phase]
        return ", ".join(filter(None, [task, doing or usual, where])), phase

    def _bars(self, samples: Iterable[Sample], is_the_loop: bool) -> Iterator[Bar]:
        def described(sample: Sample) -> tuple[str, Activity] | None:
            seen = self._places(sample.stack)
            return self._described(seen, is_the_loop) if is_the_loop or not is_waiting(sample, seen) else None

        end = 0.0
        for what, group in groupby(samples, described):
            for run in _unbroken(list(group)) if what else ():
                start = max(run[0].time - run[0].seconds - self._recording.started, end)
                end = max(run[-1].time - self._recording.started, start)
                yield Bar(start, end - start, *what)  # type: ignore[misc]

    def of_the_whole_run(self, stages: Stages) -> list[Lane]:
        recording, origin = self._recording, self._recording.started
        steps = [
            Bar(a.time - origin, b.time - a.time, _steps_in_words(a.step + 1, b.step), "step")
            for a, b in pairwise(stages.beats if stages.counted else ())
        ]
        lanes = [Lane("steps", "steps", tuple(steps))]
        lanes.append(Lane("the loop", "loop", tuple(self._bars(recording.samples, is_the_loop=True))))
        for name, samples in recording.threads.items():
            if any(self._places(sample.stack).place.lines for sample in samples) or _ran(samples):
                lanes.append(Lane(name, "thread", tuple(self._bars(samples, is_the_loop=False))))
        for name, samples in recording.workers.items():
            lanes.append(Lane(name, "worker", tuple(self._bars(samples, is_the_loop=False))))
        return [lane for lane in lanes if lane.bars]

    def early_steps(self, stages: Stages) -> tuple[float, float] | None:
        """The first few in a row that labkit did not slow down. Early samples are the closest together."""
        steps = stages.plain_steps() if stages.has_steady_state else []
        runs = [steps[n : n + FEW_STEPS] for n in range(len(steps))]
        whole = (run for run in runs if all(a[1] == b[0] for a, b in pairwise(run)))
        chosen = max(whole, key=len, default=None)
        origin = self._recording.started
        return (chosen[0][0].time - origin, chosen[-1][1].time - origin) if chosen else None


def _unbroken(samples: list[Sample]) -> Iterator[list[Sample]]:
    """Split where time is missing, as during labkit's own work or between two workers of one number."""
    breaks = [n for n, (a, b) in enumerate(pairwise(samples), 1) if b.time - b.seconds > a.time + b.seconds]
    return (samples[start:end] for start, end in pairwise([0, *breaks, len(samples)]))


def _ran(samples: Iterable[Sample]) -> bool:
    """Whether a library's thread did enough to deserve a lane. Jupyter has several that only listen."""
    return sum(s.cpu_seconds or 0 for s in samples) > 0.05 * sum(s.seconds for s in samples)


def _steps_in_words(first: int, last: int) -> str:
    return f"step {last:,}" if first == last else f"steps {first:,} to {last:,}"
