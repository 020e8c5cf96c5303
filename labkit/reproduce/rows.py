"""One line of the `reproduce` table."""

from __future__ import annotations

from dataclasses import dataclass

from labkit.core.devices import out_of_memory
from labkit.machine.load import distrust
from labkit.timing import Comparison, Speedup
from labkit.units import format_ratio


@dataclass(frozen=True)
class Row:
    case: str
    variant: str = ""
    over: str = ""
    seconds: float | None = None
    speedup: Speedup | None = None
    at_least: float | None = None  # the target for the speedup, set for a CPU
    note: str = ""
    peak_bytes: int | None = None
    gpu_seconds: float | None = None

    @classmethod
    def of(
        cls,
        case: str,
        comparison: Comparison,
        variant: str,
        *,
        over: str | None = None,
        at_least: float | None = None,
        note: str = "",
    ) -> Row:
        if comparison.interrupted:
            raise KeyboardInterrupt  # `compare` absorbed it, and the remaining experiments should not start
        over = comparison.baseline if over is None else over
        speedup = comparison.speedup(variant, over)
        note = " ".join(filter(None, [distrust(comparison.disturbed), note]))
        return cls(case, variant, over, comparison.seconds(variant), speedup, at_least, note)

    @classmethod
    def skipped(cls, case: str, reason: str) -> Row:
        return cls(case, note=f"skipped: {reason}")

    @classmethod
    def for_lack_of_memory(cls, case: str, error: Exception) -> Row:
        """A skipped row if that is what the error says. Any other error is raised again."""
        if (refusal := out_of_memory(error)) is None:
            raise error
        return cls.skipped(case, str(refusal).partition("\n")[0][:300])

    @property
    def met(self) -> bool | None:
        """Whether the whole interval reaches the target, or None without a target."""
        return None if self.at_least is None or self.speedup is None else self.speedup.low >= self.at_least

    @property
    def target(self) -> str:
        if self.at_least is None or self.speedup is None:
            return ""
        missed = self.speedup.high < self.at_least
        return f"{format_ratio(self.at_least)} {'met' if self.met else 'MISSED' if missed else 'not shown'}"
