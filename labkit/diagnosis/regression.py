"""`check`: whether a later result is worse than an earlier one, for a test or a CI job."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Literal

from labkit.core.results import Result
from labkit.diagnosis.result import DiagnosedRun
from labkit.machine.load import distrust
from labkit.memory.result import Footprint
from labkit.units import format_bytes, format_seconds, format_share, listed, text_table

FLOPS, OPERATORS, MEMORY = 0.01, 0.05, 0.05  # the growth that is allowed by default


class CannotCheck(ValueError):
    pass


@dataclass(frozen=True)
class Measure:
    name: str
    unit: Literal["count", "bytes", "seconds"]
    base: float | None  # None if that result does not hold it
    new: float | None
    limit: float

    @property
    def growth(self) -> float | None:
        if self.base is None or self.new is None:
            return None
        return self.new / self.base - 1 if self.base else math.inf if self.new else 0.0

    @property
    def has_failed(self) -> bool:
        return self.growth is not None and self.growth > self.limit + 1e-9

    @property
    def cells(self) -> list[str]:
        show = {"count": "{:,.0f}".format, "bytes": format_bytes, "seconds": format_seconds}[self.unit]
        values = ["not recorded" if value is None else show(value) for value in (self.base, self.new)]
        growth = (
            "" if self.growth is None else "from none" if math.isinf(self.growth) else f"{self.growth:+.1%}"
        )
        verdict = "too much" if self.has_failed else "not checked" if self.growth is None else "ok"
        return [self.name, *values, growth, f"+{format_share(self.limit)}", verdict]


@dataclass(frozen=True, repr=False)
class Check(Result):
    name: str
    measures: tuple[Measure, ...]
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return not any(measure.has_failed for measure in self.measures)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        failed = [measure.name for measure in self.measures if measure.has_failed]
        head = f"Past the limit: {listed(failed)}." if failed else "All that was checked is within its limit."
        table = text_table(["", "base", "new", "change", "limit", ""], (m.cells for m in self.measures))
        return "\n".join([f"{self.name}: {head}", table, *self.notes])


def _values(result: DiagnosedRun | Footprint) -> dict[str, float | None]:
    if isinstance(result, Footprint):
        return {
            "allocations": result.allocations,
            "peak memory": result.high_water_bytes or None,
            "peak of new memory": result.peak_bytes,
        }
    counts = result.counts
    return {
        "FLOPs": (counts.flops or None) if counts else None,
        "operators": counts.operators if counts else None,
        "peak memory": result.memory.peak_bytes or None,
        "time of a step": result.step_seconds,
    }


def _require_comparable(base: object, new: object, limits: dict[str, float | None]) -> None:
    for name, limit in limits.items():
        if limit is not None and (
            isinstance(limit, bool) or not isinstance(limit, int | float) or not limit >= 0
        ):
            raise CannotCheck(f"{name} must be the growth that is allowed, such as 0.05. Got {limit!r}.")
    for result in (base, new):
        if not isinstance(result, DiagnosedRun | Footprint):
            cure = " Read a file with `load` first." * isinstance(result, str | os.PathLike)
            raise CannotCheck(
                f"check takes two diagnoses or two footprints, and got a {type(result).__name__}.{cure}"
            )
        if isinstance(result, DiagnosedRun) and result.error:
            raise CannotCheck(
                f"The run of {result.name} ended early by {result.error}. Mend that, and save it again."
            )
    if type(base) is not type(new):
        raise CannotCheck("One result is a diagnosis and the other a footprint. Give two of one kind.")
    if isinstance(base, Footprint) and limits["time"] is not None:
        raise CannotCheck("A footprint holds no time. To judge time, give two diagnoses.")


def check(
    base: DiagnosedRun | Footprint,
    new: DiagnosedRun | Footprint,
    *,
    flops: float = FLOPS,
    operators: float = OPERATORS,
    memory: float = MEMORY,
    time: float | None = None,
) -> Check:
    """Compare two diagnoses or two footprints. The result is false if a measure grew too much.

    Each limit is the growth that is allowed, as a fraction. Time is judged only if it has one.
    """
    _require_comparable(base, new, {"flops": flops, "operators": operators, "memory": memory, "time": time})
    rules: dict[str, tuple[Literal["count", "bytes", "seconds"], float | None]] = {
        "FLOPs": ("count", flops),
        **dict.fromkeys(["operators", "allocations"], ("count", operators)),
        **dict.fromkeys(["peak memory", "peak of new memory"], ("bytes", memory)),
        "time of a step": ("seconds", time),
    }
    before, after = _values(base), _values(new)
    measures = tuple(
        Measure(name, unit, before[name], after[name], limit)
        for name, (unit, limit) in rules.items()
        if name in before and limit is not None
    )
    unknown = [measure.name for measure in measures if measure.growth is None]
    if len(unknown) == len(measures) or "time of a step" in unknown:
        raise CannotCheck(
            f"The results do not both hold {listed(unknown)}. Diagnose runs of ten steps or more."
        )
    notes: list[str] = []
    if time is not None and isinstance(base, DiagnosedRun) and isinstance(new, DiagnosedRun):
        notes += filter(None, [distrust(base.disturbed or new.disturbed)])
        notes += ["The times come from different machines or settings."] * (base.machine != new.machine)
    return Check(new.name, measures, tuple(notes))
