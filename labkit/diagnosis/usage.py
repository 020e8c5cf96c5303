"""The parts of a diagnosis that say how a GPU, and the ranks of a job, were used."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from labkit.core.frames import Location
from labkit.diagnosis.lanes import shortened
from labkit.units import format_seconds, format_share, listed, plural

Cause = Literal["loader", "launches", "waits", "communication", "other"]
CAUSES: tuple[Cause, ...] = get_args(Cause)
NO_OPERATOR = "no operator in the trace"  # as for a captured graph, or a launch before the trace began
BOUND = 0.85  # a GPU that computes for this share of the time sets the pace


@dataclass(frozen=True)
class Work:
    """The calls of one kernel, one operator or one line, taken together."""

    name: str  # for a line, the operator that takes most of its time
    seconds: float
    calls: int
    location: Location | None = None


@dataclass(frozen=True)
class Gpu:
    """`busy` and `idle` divide `seconds`, the span from the first kernel, copy or memset to the last."""

    name: str  # of the card, or "" if it is not known
    kernels: int
    kernel_seconds: float  # their sum, in which kernels that overlap count twice
    seconds: float
    busy: float  # a share
    idle: dict[Cause, float]  # seconds
    communication_seconds: float  # the part of the busy time in which only collectives ran
    copy_seconds: float  # the part in which only copies to or from the host ran
    traced_seconds: float  # `seconds`, with what the steps hold before the first event and after the last
    by_kernel: tuple[Work, ...] = ()  # these three have the costliest first
    by_operator: tuple[Work, ...] = ()
    by_line: tuple[Work, ...] = ()

    @property
    def idle_shares(self) -> dict[Cause, float]:
        return {cause: seconds / (self.seconds or 1) for cause, seconds in self.idle.items()}

    @property
    def computing(self) -> float:
        """The share of the traced time in which it did more than communicate or copy from and to the host."""
        seconds = self.busy * self.seconds - self.communication_seconds - self.copy_seconds
        return max(seconds, 0) / (self.traced_seconds or 1)

    @property
    def is_bound(self) -> bool:
        return self.computing >= BOUND

    @property
    def overview(self) -> str:
        return (
            f"busy {format_share(self.busy)} of {format_seconds(self.seconds)}, with "
            f"{plural(self.kernels, 'kernel')} of {format_seconds(self.kernel_seconds)} in all"
        )

    @property
    def tables(self) -> dict[str, tuple[Work, ...]]:
        tables = {
            "Kernels by operator": self.by_operator,
            "Kernels by line": self.by_line,
            "Kernels by name": self.by_kernel,
        }
        return {title: table for title, table in tables.items() if table}

    def percent(self, work: Work) -> str:
        """Its share of all kernels' time."""
        return f"{work.seconds / (self.kernel_seconds or 1):.0%}"

    @property
    def verdict(self) -> str:
        has_operators = all(work.name != NO_OPERATOR for work in self.by_operator[:3])
        works = (self.by_operator if has_operators else self.by_kernel)[:3]
        top = listed([f"{shortened(work.name, 48)} ({self.percent(work)})" for work in works])
        top = f"Its top kernels are {'those of ' if has_operators else ''}{top}."
        computes = f"computes for {format_share(self.computing)} of the time"
        if self.is_bound:
            return f"The run is GPU-bound: the GPU {computes}. {top}"
        cause, share = max(self.idle_shares.items(), key=lambda pair: pair[1])
        idle = f", and its largest idle share is {cause} ({share:.0%})" if share >= 0.01 else ""
        return f"The GPU {computes}{idle}. {top}"


@dataclass(frozen=True)
class Rank:
    """One process of a job. A collective ends for all at once, so whoever spends least in it came last."""

    rank: int
    name: str  # of its trace
    step_seconds: float | None
    busy: float | None  # as in `Gpu`
    collectives: int  # those that all the traces have
    came_last: int  # to so many of them
    waited_seconds: float  # in them, for a later rank
    delayed_seconds: float  # what another rank waited for this one, on average
