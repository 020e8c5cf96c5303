"""Whether the steps get slower, or the process larger, as the run goes on."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple, TypeVar

from labkit.core.frames import Line
from labkit.diagnosis.stages import Stages
from labkit.recording.data import Beat
from labkit.recording.seconds import Seconds

T = TypeVar("T")

FEWEST_STEPS = 12
SLOWER = 1.5  # the last third of the steps against the first
LEAST_GROWTH, LEAST_GROWTH_A_STEP = 2**26, 2**16  # bytes


class Slowdown(NamedTuple):
    """Seconds of a step in the first third of the steady state, and in the last."""

    first: float
    last: float
    by_line: dict[Line, tuple[float, float]]

    def cause(self) -> Line | None:
        """The line that has most of the increase, if it has slowed down much more than the others."""
        line, (first, last) = max(self.by_line.items(), key=lambda item: item[1][1] - item[1][0])
        rest = [sum(times[end] for other, times in self.by_line.items() if other != line) for end in (0, 1)]
        stands_out = last - first > 2 * (rest[1] - rest[0]) and last * rest[0] >= SLOWER * first * rest[1]
        return line if stands_out else None


def _parts(items: Sequence[T], count: int) -> list[Sequence[T]]:
    return [items[n * len(items) // count : (n + 1) * len(items) // count] for n in range(count)]


def _by_line(stages: Stages, steps: Sequence[tuple[Beat, Beat]], step_seconds: float) -> Seconds[Line]:
    lines: Seconds[Line] = Seconds()
    for sample in stages.steady:
        if steps[0][0].time <= sample.time <= steps[-1][1].time:
            lines[stages.line_of(sample)] += sample.seconds
    return Seconds({line: step_seconds * seconds / lines.total() for line, seconds in lines.items()})


def slowdown_of(stages: Stages) -> Slowdown | None:
    if not stages.counted or len(steps := stages.plain_steps()) < FEWEST_STEPS:
        return None
    thirds = _parts(steps, 3)
    first, middle, last = (median((b.time - a.time) / (b.step - a.step) for a, b in part) for part in thirds)
    margin = (last - first) / 5  # a machine that became busy at one moment gives a jump, and no slope
    if last < SLOWER * first or not first + margin < middle < last - margin:
        return None
    early, late = _by_line(stages, thirds[0], first), _by_line(stages, thirds[2], last)
    return Slowdown(first, last, {line: (early[line], late[line]) for line in early | late}) if late else None


def growth_of_the_process(stages: Stages) -> float:
    """Bytes a step, or 0. A step's own tensors come and go, so this follows each quarter's lowest level."""
    samples = sorted((sample for sample in stages.steady if sample.resident), key=lambda sample: sample.time)
    if not stages.counted or stages.beats[-1].step < FEWEST_STEPS or len(samples) < 4:
        return 0.0
    lowest = [min(part, key=lambda sample: sample.resident) for part in _parts(samples, 4)]
    gains = [later.resident - earlier.resident for earlier, later in pairwise(lowest)]
    if sum(gains) < LEAST_GROWTH or min(gains) < sum(gains) / 8:
        return 0.0
    rate = sum(gains) / (lowest[-1].time - lowest[0].time) * (stages.step_seconds() or 0)
    return rate if rate >= LEAST_GROWTH_A_STEP else 0.0
