"""The costs that no rule has claimed yet, and what a rule may ask about the run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from labkit.core.frames import Line
from labkit.diagnosis.costs import Cost
from labkit.diagnosis.findings.lessons import lesson_on
from labkit.diagnosis.result import Finding, Growth
from labkit.diagnosis.trend import Slowdown
from labkit.recording.data import Recording
from labkit.recording.frames import Framework
from labkit.recording.sources import Sources

K = TypeVar("K", bound=Hashable)


def grouped(costs: Iterable[Cost], key: Callable[[Cost], K]) -> dict[K, list[Cost]]:
    """The costliest group first."""
    groups: dict[K, list[Cost]] = defaultdict(list)
    for cost in costs:
        groups[key(cost)].append(cost)
    return dict(sorted(groups.items(), key=lambda group: -seconds_of(group[1])))


def seconds_of(costs: Iterable[Cost]) -> float:
    return sum(cost.seconds for cost in costs)


def costliest(costs: Iterable[Cost], key: Callable[[Cost], K]) -> K:
    return next(iter(grouped(costs, key)))


@dataclass
class Case:
    costs: list[Cost]
    recording: Recording
    sources: Sources
    files: list[str]  # the user's, as far as they ran. Those with the costliest lines come first
    trains: bool = False
    has_model: bool = False
    on_gpu: bool = False
    step_seconds: float | None = None
    peak_bytes: int = 0
    framework: Framework | None = None
    slowdown: Slowdown | None = None
    growth: tuple[Growth, ...] = ()
    process_growth: float = 0.0  # bytes a step

    def __post_init__(self) -> None:
        self.all_costs, self.seconds = tuple(self.costs), seconds_of(self.costs)

    @property
    def steps(self) -> float:
        """How many steps' worth of time the costs add up to."""
        return self.seconds / self.step_seconds if self.step_seconds else 1

    def where(self, fits: Callable[[Cost], object]) -> list[Cost]:
        return [cost for cost in self.costs if fits(cost)]

    def share(self, costs: Iterable[Cost]) -> float:
        return seconds_of(costs) / (self.seconds or 1)

    def claim(
        self, costs: list[Cost], kind: str, line: Line, evidence: str, fix: str, topic: str = ""
    ) -> Finding:
        """Its lesson is the one on `topic`, or else on `kind`."""
        claimed = set(costs)
        self.costs = [cost for cost in self.costs if cost not in claimed]
        return Finding(
            kind, self.sources.locate(line), self.share(claimed), evidence, fix, lesson_on(topic or kind)
        )

    def lines_matching(self, pattern: str) -> list[Line]:
        return self.sources.lines_matching(self.files, pattern)

    def cause(self, pattern: str, costs: list[Cost]) -> Line:
        """The line whose code matches, such as a setting, if there is one. Else the costliest of these."""
        return next(iter(self.lines_matching(pattern)), None) or costliest(costs, lambda c: c.line)
