"""What `compare` and `sweep` return."""

from __future__ import annotations

from dataclasses import dataclass, field
from statistics import median
from typing import Any

from labkit.core.results import Result
from labkit.machine.load import distrust
from labkit.timing.statistics import Speedup, Verdict, median_interval, paired_speedup
from labkit.timing.stopping import FAR_BEHIND
from labkit.units import format_seconds, format_share, listed, plural, text_table


@dataclass(frozen=True)
class Timing:
    """One variant's raw measurements."""

    samples: tuple[float, ...]  # seconds a call, one for each round until the variant was dropped
    calls_per_sample: int
    first_call: float
    mutates: bool


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    timings: dict[str, Timing]
    title: str
    device: str
    threads: int
    checked: bool  # every variant that should agree with the baseline was compared with it, and does
    interrupted: bool
    precision: float | None = None  # what was asked for. The intervals then allow for stopping early
    # By variant: "results", "weights" and so on.
    compared: dict[str, tuple[str, ...]] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # of each lossy variant, as a share of the values
    floors: tuple[str, ...] = ()
    restored: bool = False
    changed_weights: int = 0  # how many weight tensors the race left changed
    notes: tuple[str, ...] = ()
    disturbed: str = ""  # why the times are not to be trusted, if other programs took cores meanwhile

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.timings)

    @property
    def baseline(self) -> str:
        return self.names[0]

    @property
    def rounds(self) -> int:
        return len(self.timings[self.baseline].samples)

    @property
    def fastest(self) -> str:
        """The variant with the best estimate, floors aside. Ask `verdict` whether its lead is real."""
        contenders = (name for name in self.names if name not in self.floors)
        return max(contenders, key=lambda name: self.speedup(name).estimate)

    def _timing(self, name: str) -> Timing:
        if name not in self.timings:
            raise KeyError(f"No variant is called {name!r}. Choose from {list(self.timings)}.")
        return self.timings[name]

    def seconds(self, name: str) -> float:
        """The median time of one warm call."""
        return median(self._timing(name).samples)

    def seconds_interval(self, name: str) -> tuple[float, float, float]:
        """The median time of one warm call, and the two ends of its 95% interval."""
        return median_interval(self._timing(name).samples, sequential=self.precision is not None)

    def first_call(self, name: str) -> float:
        """The time of the first call, compilation included."""
        return self._timing(name).first_call

    def speedup(self, name: str, over: str | None = None) -> Speedup:
        """How many times as fast `name` is as the baseline, or as the variant `over`."""
        reference, timing = self._timing(self.baseline if over is None else over), self._timing(name)
        if timing is reference:
            return Speedup(1, 1, 1)
        return paired_speedup(reference.samples, timing.samples, sequential=self.precision is not None)

    def verdict(self, name: str, over: str | None = None) -> Verdict:
        return self.speedup(name, over).verdict

    @property
    def far_behind(self) -> tuple[str, ...]:
        """The variants that a race with a `precision` gave up on. They take over twice as long."""
        if self.precision is None:
            return ()
        return tuple(name for name in self.names if self.speedup(name).high < FAR_BEHIND)

    @property
    def precise(self) -> bool:
        """Whether a `precision` was asked for and reached. Variants that are far behind need not reach it."""
        if len(self.names) == 1:
            intervals = [Speedup(*self.seconds_interval(self.baseline))]
        else:
            intervals = [self.speedup(name) for name in self.names if name not in self.far_behind]
        return self.precision is not None and all(interval.within(self.precision) for interval in intervals)

    def remark(self, name: str) -> str:
        """What a reader must know before trusting this variant's speedup, if anything."""
        if name in self.errors:
            return f"lossy: off by {format_share(self.errors[name])}"
        if name in self.floors:
            return "a floor: not checked"
        return "not checked" if self.compared.get(name) == () and any(self.compared.values()) else ""

    @property
    def check(self) -> str:
        """What was compared, in words."""
        groups: dict[tuple[str, ...], list[str]] = {}
        for name, aspects in self.compared.items():
            groups.setdefault(aspects, []).append(name)
        if not groups:
            alone = len(self.names) == 1 or self.errors
            return "" if alone else "results agree" if self.checked else "results not checked"
        if not any(groups):
            cure = "" if self.restored else ". With restore=True their weights are compared"
            return f"not checked: the variants gave nothing to compare{cure}"
        return "; ".join(
            f"{listed(aspects)} agree" + f" for {listed(names)}" * (len(groups) > 1)
            for aspects, names in groups.items()
            if aspects
        )

    @property
    def effect(self) -> str:
        """What the race did to the state that its variants close over."""
        if self.changed_weights:
            return f"the race changed {plural(self.changed_weights, 'weight tensor')}"
        return "every call from the same state" * self.restored

    @property
    def method(self) -> str:
        parts = [plural(self.rounds, "round"), self.device, plural(self.threads, "thread")]
        if self.precision is not None:
            parts.append(f"±{100 * self.precision:g}% {'reached' if self.precise else 'not reached'}")
        if self.far_behind:
            parts.append(f"far behind, so timed less precisely: {', '.join(self.far_behind)}")
        parts += filter(None, [self.check, self.effect])
        if any(timing.mutates for timing in self.timings.values()):
            parts.append("fresh inputs for every call")
        return " · ".join(parts + ["interrupted"] * self.interrupted)

    def __repr__(self) -> str:
        def row(name: str) -> list[object]:
            against = ["", "baseline"] if name == self.baseline else [self.speedup(name), self.verdict(name)]
            times = [format_seconds(self.seconds(name)), *against, format_seconds(self.first_call(name))]
            return [name, *times, self.remark(name)]

        table = text_table(
            ["variant", "time", "speedup (95%)", "verdict", "first call", ""], map(row, self.names)
        )
        return "\n".join(
            filter(None, [self.title, distrust(self.disturbed), table, *self.notes, self.method])
        )


@dataclass(frozen=True, repr=False)
class Sweep(Result):
    parameter: str
    values: tuple[Any, ...]
    comparisons: tuple[Comparison, ...]
    title: str
    interrupted: bool
    disturbed: str = ""  # that of the first comparison that was disturbed

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for comparison in self.comparisons for name in comparison.names))

    @property
    def device(self) -> str:
        return ", ".join(dict.fromkeys(comparison.device for comparison in self.comparisons))

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(note for comparison in self.comparisons for note in comparison.notes))

    @property
    def method(self) -> str:
        parts = [self.device, *(c.check for c in self.comparisons), *(c.effect for c in self.comparisons)]
        return " · ".join(filter(None, dict.fromkeys(parts + ["interrupted"] * self.interrupted)))

    def at(self, value: Any) -> Comparison:
        if value not in self.values:
            raise KeyError(f"{self.parameter} = {value!r} was not measured. Choose from {list(self.values)}.")
        return self.comparisons[self.values.index(value)]

    def __repr__(self) -> str:
        def cell(comparison: Comparison, name: str) -> str:
            if name not in comparison.names:
                return ""
            time = format_seconds(comparison.seconds(name))
            speedup = "" if name == comparison.baseline else str(comparison.speedup(name))
            return ", ".join(filter(None, [time, speedup, comparison.remark(name)]))

        pairs = zip(self.values, self.comparisons, strict=True)
        rows = [[value, *(cell(comparison, name) for name in self.names)] for value, comparison in pairs]
        table = text_table([self.parameter, *self.names], rows)
        return "\n".join(
            filter(None, [self.title, distrust(self.disturbed), table, *self.notes, self.method])
        )
