"""What `diagnose` returns."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args

from labkit.core.frames import Location
from labkit.core.results import Result, with_text_only_of
from labkit.diagnosis.account import Account
from labkit.diagnosis.lanes import Lane
from labkit.diagnosis.usage import Gpu, Rank, Work
from labkit.machine.load import distrust
from labkit.memory.result import Kind
from labkit.recording.frames import Task
from labkit.units import format_bytes, format_seconds, format_share, listed, plural, text_table, three_digits

Phase = Literal["data", "forward", "backward", "optimizer", "other"]
PHASES: tuple[Phase, ...] = get_args(Phase)
PHASE_NAMES: dict[Phase, str] = {
    "data": "waiting for data",
    "forward": "forward",
    "backward": "backward",
    "optimizer": "optimizer",
    "other": "the rest",
}
NO_LINE = Location("", 0, "")  # of a finding in a trace that has no stacks
WORTH_TELLING = 0.1  # of the time. Curing less gains under 1.11×
_WIDTH = 110
_LEAST = 0.005  # a smaller share would be shown as 0%


@dataclass(frozen=True)
class Stage:
    """A part of the run: "imports", "set-up", "warm-up", "steady state" or "afterwards"."""

    name: str
    seconds: float
    location: Location | None = None  # its costliest line, if that took a third of it or more


@dataclass(frozen=True)
class LineCost:
    """Seconds of the steady state. They include the backward work that the line caused."""

    location: Location
    seconds: float
    share: float
    backward_seconds: float
    outside_seconds: float | None  # in Python, NumPy, I/O or a wait. None if no inspected step ran the line
    operators: float  # in a step, backward's included
    peak_bytes: int


@dataclass(frozen=True)
class ModuleCost:
    """`seconds` includes the modules inside this one, and `own_seconds` does not. Both include backward."""

    name: str  # a * stands for the number of a repeated layer, as in "model.blocks.*.attention"
    kind: str  # its class
    count: int  # of the modules that were folded into it
    seconds: float
    share: float
    own_seconds: float
    backward_seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class Held:
    """Memory of one kind that is live at the peak, with the line that allocated it or else its name."""

    kind: Kind
    nbytes: int
    location: Location | None
    name: str = ""

    @property
    def origin(self) -> str:
        return str(self.location or self.name)


@dataclass(frozen=True)
class Growth:
    """A variable that holds more after each step."""

    variable: str
    location: Location | None  # the line that adds to it
    bytes_per_step: float
    nodes_per_step: float  # of the autograd graph

    @property
    def rate(self) -> str:
        nodes = f"{self.nodes_per_step:,.0f} graph nodes" * (self.nodes_per_step >= 1)
        nbytes = format_bytes(self.bytes_per_step) * (self.bytes_per_step >= 1)
        return " and ".join(filter(None, [nbytes, nodes])) + " a step"


@dataclass(frozen=True)
class Memory:
    """Tensor memory at the highest point of the inspected steps."""

    device: str
    by_kind: dict[Kind, int]
    by_line: tuple[Held, ...]
    growth: tuple[Growth, ...]

    @property
    def peak_bytes(self) -> int:
        return sum(self.by_kind.values())

    @property
    def largest(self) -> tuple[Held, ...]:
        return self.by_line[:4]


@dataclass(frozen=True)
class Counts:
    """Of one step. Unlike times, they come out the same in every run."""

    operators: int
    allocations: int
    allocated_bytes: int
    flops: int = 0  # 0 if they are not known


@dataclass(frozen=True)
class Span:
    """One step of the timeline, or the average of several."""

    first_step: int
    steps: int
    phases: dict[Phase, float]  # seconds a step
    counted: bool  # False for warm-up and inspected steps, which the shares leave out

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())


@dataclass(frozen=True)
class Finding:
    kind: str
    location: Location
    share: float | None  # of the steady state's time. None for a finding about memory
    evidence: str
    fix: str
    lesson: str  # its number, as in "08", or "" if no lesson teaches this
    call: str = ""  # the operator, range or rank that takes the time, if the finding is from a trace

    @property
    def has_line(self) -> bool:
        return self.location != NO_LINE

    @property
    def place(self) -> str:
        return self.location.place if self.has_line else self.call

    @property
    def where(self) -> str:
        """`place`, with the line's text."""
        return str(self.location) if self.has_line else self.call

    @property
    def stake(self) -> str:
        if self.share is None:
            return "costs memory"
        gain = f"gains at most {1 / (1 - self.share):.1f}×" if self.share < 0.95 else "can gain 20× or more"
        return f"{format_share(self.share)} of the time, so a cure {gain}"


@dataclass(frozen=True, repr=False)
class DiagnosedRun(Result):
    """`phases`, `modules` and `lines` all divide `seconds`, the sampled part of the steady state.

    Of a trace they divide its steps, as the thread that runs the loop spent them.
    """

    name: str
    machine: str
    steps: int | None  # None if they were not counted
    step_marker: str  # what ends a step, as in "optimizer step"
    step_seconds: float | None  # the average, in the steady state
    samples: int
    stages: tuple[Stage, ...]
    phases: dict[Phase, float]
    modules: tuple[ModuleCost, ...]
    lines: tuple[LineCost, ...]
    memory: Memory
    findings: tuple[Finding, ...]
    timeline: tuple[Span, ...] = ()
    counts: Counts | None = None
    error: str = ""  # what ended the program, if it failed or was interrupted
    notes: tuple[str, ...] = ()
    disturbed: str = ""  # why the times are not to be trusted, if other programs took cores meanwhile
    gpu: Gpu | None = None  # None if no kernel ran
    ranks: tuple[Rank, ...] = ()  # if several traces were read
    lanes: tuple[Lane, ...] = ()  # of a few steps
    operators: tuple[Work, ...] = ()  # by the host's time in them, the costliest first
    is_trace: bool = False  # read from the profiler's file, so there are no samples and no memory
    account: Account | None = None  # None for a trace, and if no whole step was inspected
    tasks: dict[Task, float] = field(default_factory=dict)  # seconds, inside a framework's `train` or `fit`

    @property
    def floor_seconds(self) -> float | None:
        """The least time that a step's arithmetic and bytes could take on this machine."""
        return self.account.floor_seconds if self.account else None

    @property
    def is_measured(self) -> bool:
        return self.is_trace or self.samples > 0

    @property
    def straggler(self) -> Rank | None:
        """The rank that the others waited for longest, if any waited."""
        return max(
            (r for r in self.ranks if r.delayed_seconds), key=lambda r: r.delayed_seconds, default=None
        )

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())

    @property
    def shares(self) -> dict[Phase, float]:
        return {phase: seconds / (self.seconds or 1) for phase, seconds in self.phases.items()}

    @property
    def healthy(self) -> bool:
        return not self.findings and self.is_measured

    @property
    def next_step(self) -> str:
        """Where `tune` comes in. It cannot help a run that spends its time elsewhere, as on data."""
        if (
            not self.is_measured
            or sum(self.shares[phase] for phase in ("forward", "backward", "optimizer")) < 0.5
        ):
            return ""
        when = "After these" if self.findings else "Next"
        call = "labkit tune SCRIPT" if self.name.endswith(".py") else "labkit.tune(step, batch)"
        return f"{when}, `{call}` tries fused optimizers, compiling and more."

    @property
    def summary(self) -> str:
        if self.findings:
            first = self.findings[0]
            cost = "" if first.share is None else f", {format_share(first.share)} of the time"
            return f"Start with {first.place}: {first.kind}{cost}."
        if not self.is_measured:
            return "The run was too short to say where its time goes."
        if self.account:
            return f"No known cause. {self.account.room}"
        return f"No known cause. {self.gpu.verdict if self.gpu else self._largest_phases}".strip()

    @property
    def _largest_phases(self) -> str:
        shares = sorted(self.shares.items(), key=lambda pair: -pair[1])[:3]
        parts = [f"{PHASE_NAMES[phase]} ({share:.0%})" for phase, share in shares if share >= _LEAST]
        return f"The time goes to {listed(parts)}." if parts else ""

    @property
    def arithmetic(self) -> str:
        """The FLOPs in words, or "" if they are not known."""
        if not (self.counts and self.counts.flops):
            return ""
        power = min((len(str(self.counts.flops)) - 1) // 3, 5)
        amount = f"{three_digits(self.counts.flops / 1000**power)} {' kMGTP'[power].strip()}FLOP"
        return f"{amount} in {'a step' if self.steps else 'all'}"

    @property
    def rank_table(self) -> list[list[str]]:
        """Its first row is the heading."""
        rows = [
            [
                str(rank.rank),
                format_seconds(rank.step_seconds) if rank.step_seconds else "",
                "" if rank.busy is None else format_share(rank.busy),
                f"{rank.came_last:,} of {rank.collectives:,}",
                *(format_seconds(t) if t else "none" for t in (rank.waited_seconds, rank.delayed_seconds)),
                f"{rank.name} (waited for most)" if rank == self.straggler else rank.name,
            ]
            for rank in self.ranks
        ]
        return [["rank", "a step", "GPU busy", "came last", "waited", "was waited for", "trace"], *rows]

    @property
    def pace(self) -> str:
        if self.steps is None or self.step_seconds is None:
            return "its steps were not counted"
        return (
            f"{plural(self.steps, 'step')} of {format_seconds(self.step_seconds)}, one for each "
            f"{self.step_marker}"
        )

    @property
    def costliest_lines(self) -> list[LineCost]:
        return [line for line in self.lines[:8] if line.share >= _LEAST]

    def as_shown(self) -> Self:
        parts: list[Any] = [*self.findings, *self.costliest_lines, *self.memory.largest, *self.memory.growth]
        parts += self.gpu.by_line if self.gpu else ()
        return with_text_only_of((part.location for part in parts), self)

    @property
    def costliest_modules(self) -> list[ModuleCost]:
        """By their own time, so that a model and its blocks do not crowd out the layers."""
        return sorted(
            (m for m in self.modules if m.own_seconds >= _LEAST * self.seconds),
            key=lambda module: -module.own_seconds,
        )

    def percent(self, seconds: float | None) -> str:
        return "?" if seconds is None else f"{seconds / (self.seconds or 1):.0%}"

    def __repr__(self) -> str:
        stages = ", ".join(
            f"{s.name} {format_seconds(s.seconds)}" + (f" (most in {s.location.place})" if s.location else "")
            for s in self.stages
        )
        phases = ", ".join(f"{PHASE_NAMES[phase]} {self.percent(t)}" for phase, t in self.phases.items())
        text = [
            f"{self.name}: {self.pace}",
            *_wrapped(self.error and f"Ended early by {self.error}"),
            *_wrapped(distrust(self.disturbed)),
            *_wrapped(self.summary),
        ]
        for number, finding in enumerate(self.findings[:3], 1):
            text += ["", *_wrapped(f"{number}. {finding.where}")]
            text += _wrapped(
                f"{finding.kind[:1].upper()}{finding.kind[1:]}: {finding.stake}. {finding.evidence}", "   "
            )
            lesson = f" (Lesson {finding.lesson})" if finding.lesson else ""
            text += _wrapped(f"Fix: {finding.fix}{lesson}", "   ")
        text += ["", "More in .findings:"] * (len(self.findings) > 3)
        text += [line for f in self.findings[3:] for line in _wrapped(f"{f.kind} at {f.where}", "   ")]
        text += ["", *_wrapped(stages and f"Run: {stages}"), *_wrapped(f"Phases: {phases}")]
        tasks = ", ".join(f"{task} {self.percent(seconds)}" for task, seconds in self.tasks.items())
        text += _wrapped(tasks and f"Tasks: {tasks}")
        text += _wrapped(str(self.account or self.arithmetic and f"Arithmetic: {self.arithmetic}"))
        return "\n".join(
            [
                *text,
                *_wrapped(self.gpu.verdict if self.findings and self.gpu and self.gpu.is_bound else ""),
                *(_gpu_rows(self.gpu) if self.gpu else []),
                *([text_table(self.rank_table[0], self.rank_table[1:])] if self.ranks else []),
                *self._tables(),
                *self._memory(),
                *_wrapped(self.next_step),
                *(x for n in self.notes for x in _wrapped(f"Note: {n}")),
            ]
        )

    def _tables(self) -> list[str]:
        percent, rows = self.percent, ["Lines:     all  backward  outside operators"] * bool(self.lines)
        for line in self.costliest_lines:
            times = (
                ""
                f"{percent(line.seconds):>14}{percent(line.backward_seconds):>10}{percent(line.outside_seconds):>9}"
            )
            rows += _row(f"{times}  ", line.location)
        rows += ["Modules:   own  with inner modules"] * bool(self.costliest_modules)
        for m in self.costliest_modules[:4]:
            count = f" ×{m.count}" * (m.count > 1)
            rows.append(
                _cut(f"{percent(m.own_seconds):>14}{percent(m.seconds):>10}  {m.name} ({m.kind}{count})")
            )
        rows += ["Operators: all     calls"] * bool(self.operators)
        for work in self.operators:
            rows += _row(f"{percent(work.seconds):>14}{work.calls:>10,}  ", work.name)
        return rows

    def _memory(self) -> list[str]:
        memory = self.memory
        kinds = ", ".join(
            f"{kind} {format_bytes(nbytes)}" for kind, nbytes in memory.by_kind.items() if nbytes
        )
        rows = _wrapped(
            kinds and f"Memory at the peak: {format_bytes(memory.peak_bytes)} on {memory.device}: {kinds}"
        )
        for held in memory.largest:
            rows += _row(f"{format_bytes(held.nbytes):>14}  ", f"{held.kind}, {held.origin}")
        for growth in memory.growth:
            rows += _row(
                "    grows  ", f"{growth.variable} by {growth.rate}, {growth.location or 'in a library'}"
            )
        return rows


def _gpu_rows(gpu: Gpu) -> list[str]:
    idle = ", ".join(f"{cause} {share:.0%}" for cause, share in gpu.idle_shares.items())
    rows = [*_wrapped(f"{gpu.name or 'GPU'}: {gpu.overview}"), f"Idle, by cause: {idle}"]
    for title, table in gpu.tables.items():
        rows.append(f"{title}:")
        for work in table:
            name = f"{work.location} ({work.name})" if work.location else work.name
            rows += _row(f"{gpu.percent(work):>14}{work.calls:>9,}×  ", name)
    return rows


def _row(figures: str, rest: object) -> list[str]:
    """A line of source is wrapped and never cut, since a saved result holds all of it."""
    indent = " " * (len(figures) + 2)
    return textwrap.wrap(
        str(rest), _WIDTH, initial_indent=figures, subsequent_indent=indent, break_on_hyphens=False
    )


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent=indent, subsequent_indent=indent or "    ", break_on_hyphens=False
    )


def _cut(text: str) -> str:
    return text if len(text) <= _WIDTH else text[: _WIDTH - 1] + "…"
