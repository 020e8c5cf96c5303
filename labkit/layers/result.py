"""What `xray` found: one record for each layer, and the verdict."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, replace
from typing import Literal, Self

from labkit.core.frames import Location
from labkit.core.results import Result, with_text_only_of
from labkit.core.trees import dtype_name
from labkit.machine.ceilings import Ceilings, format_rate
from labkit.machine.load import distrust
from labkit.units import format_bytes, format_seconds, listed, plural, three_digits

Bound = Literal["overhead", "memory", "compute"]
Verdict = Literal["overhead", "memory", "compute", "unresolved"]

ABOVE_THE_ROOF = 1.15  # a ceiling is itself a measurement, so a call may pass it by a little
MOST_ROWS, MOST_LISTED = 40, 20_000  # that a view shows: of each table, and characters of bytecode
LAYERS = ("Python", "PyTorch frontend", "PyTorch backend", "Hardware abstraction", "Hardware")


@dataclass(frozen=True)
class Kernel:
    """All calls of one kernel on one set of shapes. Times, FLOPs and bytes are totals over those calls."""

    name: str
    library: str
    shapes: str
    calls: int
    seconds: float
    flops: int
    nbytes: int
    allocated_bytes: int = 0
    dispatches: int = 1  # operators in each call, itself included
    exact: bool = True  # False if `flops` is only a lower bound
    counted: bool = True  # False if labkit has no formula for its FLOPs
    dtype: str = ""  # of its largest operand

    @property
    def intensity(self) -> float:
        return self.flops / self.nbytes if self.nbytes else 0.0


@dataclass(frozen=True)
class SourceLine:
    location: Location | None
    operators: dict[str, int]
    seconds: float  # in kernels


@dataclass(frozen=True)
class Python:
    bytecodes: int
    calls: int
    capped: bool  # counting stopped early, so both counts are lower bounds
    seconds: float  # outside every operator
    listing: str


@dataclass(frozen=True)
class Frontend:
    operators: dict[str, int]  # the outermost ones, most frequent first
    lines: tuple[SourceLine, ...]  # slowest first
    saved: tuple[tuple[str, int], ...] | None  # each tensor and its bytes, or None if they were not seen
    saved_bytes: int  # a storage that several saved tensors share counts once
    saved_weight_bytes: int = 0  # the part of that which is weights, and would be alive anyway
    saved_cast_bytes: int = 0  # the part that is copies of weights in another dtype, as autocast makes

    @property
    def activation_bytes(self) -> int:
        """What is saved for backward, without the weights and their copies."""
        return self.saved_bytes - self.saved_weight_bytes - self.saved_cast_bytes

    @property
    def saved_text(self) -> str:
        if not self.saved:
            return "unknown" if self.saved is None else "nothing"
        others = {
            "weights that are alive anyway": self.saved_weight_bytes,
            "weights cast to another dtype": self.saved_cast_bytes,
        }
        besides = listed([f"{format_bytes(nbytes)} of {what}" for what, nbytes in others.items() if nbytes])
        return f"{format_bytes(self.activation_bytes)} of activations" + (
            f", besides {besides}" if besides else ""
        )

    @property
    def dispatched(self) -> int:
        return sum(self.operators.values())


@dataclass(frozen=True)
class Backend:
    kernels: tuple[Kernel, ...]  # slowest first
    allocations: int
    allocated_bytes: int

    @property
    def calls(self) -> int:
        return sum(kernel.calls for kernel in self.kernels)

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)


@dataclass(frozen=True)
class Abstraction:
    instruction_set: str
    threads: int
    busy_cores: float  # the process's CPU time over the wall time
    layouts: dict[str, int]  # bytes of kernel operands in each layout
    inputs: tuple[tuple[str, tuple[int, ...], str], ...]  # each argument, its strides and its layout
    page_faults: int | None


@dataclass(frozen=True)
class Hardware:
    flops: int
    nbytes: int
    working_set: int  # the largest kernel's operands, which decide whether a cache can hold the data
    ceilings: Ceilings
    uncounted: tuple[str, ...]

    @property
    def intensity(self) -> float:
        return self.flops / self.nbytes if self.nbytes else 0.0

    @property
    def bandwidth(self) -> float:
        """The roof in bytes per second for this call's working set."""
        return self.ceilings.bandwidth(self.working_set)

    def share_of_roof(self, seconds: float) -> float:
        """The least time that the ceilings allow, over `seconds`. Above 1, a measurement is at fault."""
        return max(self.flops / self.ceilings.flops_per_s, self.nbytes / self.bandwidth) / seconds


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict
    shares: dict[Bound, float]  # of the call's time; they add up to 1
    bounds: tuple[Bound, ...]  # of each of the backend's kernels
    evidence: tuple[str, ...]
    advice: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class XRay(Result):
    name: str
    machine: str
    samples: tuple[float, ...]  # seconds of each unwatched call
    python: Python
    frontend: Frontend
    backend: Backend
    abstraction: Abstraction
    hardware: Hardware
    diagnosis: Diagnosis
    measured: tuple[str, ...]
    estimated: tuple[str, ...]
    notes: tuple[str, ...]
    disturbed: str = ""  # why the times are not to be trusted, if other programs took cores meanwhile

    @property
    def verdict(self) -> Verdict:
        return self.diagnosis.verdict

    @property
    def verdict_text(self) -> str:
        """As in "memory-bound", or "unresolved"."""
        return self.verdict if self.verdict == "unresolved" else f"{self.verdict}-bound"

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def flops_per_s(self) -> float:
        return self.hardware.flops / self.seconds

    @property
    def bytes_per_s(self) -> float:
        return self.hardware.nbytes / self.seconds

    def as_shown(self) -> Self:
        python = replace(self.python, listing=self.python.listing[:MOST_LISTED])
        shown = (line.location for line in self.frontend.lines[:MOST_ROWS])
        return with_text_only_of(shown, replace(self, python=python))

    def summaries(self) -> dict[str, str]:
        """One line for each layer."""
        python, frontend, backend, system, hardware = (
            self.python,
            self.frontend,
            self.backend,
            self.abstraction,
            self.hardware,
        )
        faults = "page faults not counted"
        if system.page_faults is not None:
            faults = plural(system.page_faults, "page fault")
        lines = (
            f"{'over ' * python.capped}{plural(python.bytecodes, 'bytecode')}, "
            f"about {format_seconds(python.seconds)} outside operators",
            f"{plural(frontend.dispatched, 'operator')}, saved for backward: {frontend.saved_text}",
            f"{plural(backend.calls, 'kernel')} in {format_seconds(backend.seconds)}, "
            f"{plural(backend.allocations, 'allocation')} of {format_bytes(backend.allocated_bytes)}",
            ", ".join([system.instruction_set, plural(system.threads, "thread"), *system.layouts, faults]),
            f"{dtype_name(hardware.ceilings.dtype)}, {format_rate(self.flops_per_s, 'FLOP/s')} of "
            f"{format_rate(hardware.ceilings.flops_per_s, 'FLOP/s')}, "
            f"{format_rate(self.bytes_per_s, 'B/s')} of {format_rate(hardware.bandwidth, 'B/s')}, "
            f"{three_digits(hardware.intensity)} FLOP/B",
        )
        return dict(zip(LAYERS, lines, strict=True))

    def _costliest_lines(self) -> list[str]:
        lines = [line for line in self.frontend.lines[:3] if line.location]
        rows = [
            f"  {line.seconds / (self.backend.seconds or 1):4.0%}  {str(line.location)[:100]}"
            for line in lines
        ]
        return ["Costliest lines, by their share of the kernels' time:", *rows] if rows else []

    def __repr__(self) -> str:
        shares = ", ".join(f"{bound} {share:.0%}" for bound, share in self.diagnosis.shares.items())
        return "\n".join(
            [
                f"xray of {self.name}: {format_seconds(self.seconds)} a call ({self.machine})",
                *filter(None, [distrust(self.disturbed)]),
                *(f"  {n} {layer:<21} {text}" for n, (layer, text) in enumerate(self.summaries().items(), 1)),
                *self._costliest_lines(),
                f"Verdict: {self.verdict_text} ({shares})",
                *(f"  {sentence}" for sentence in self.diagnosis.evidence),
                *(f"  Try: {sentence}" for sentence in self.diagnosis.advice),
                f"Measured: {'; '.join(self.measured)}.",
                f"Estimated: {'; '.join(self.estimated)}.",
                *(f"Note: {note}" for note in self.notes),
            ]
        )
