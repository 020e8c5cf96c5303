"""What a verdict is drawn from."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from labkit.layers.result import Kernel
from labkit.machine.ceilings import Ceilings

GENERATED = "Inductor"  # the library of a kernel that the compiler wrote


@dataclass(frozen=True)
class Evidence:
    seconds: float
    kernels: tuple[Kernel, ...]
    ceilings: Ceilings
    operators: int = 0
    python_seconds: float = 0.0
    page_faults: int | None = None
    layouts: dict[str, int] = field(default_factory=dict)
    saved_bytes: int = 0
    training: bool = False  # backward ran, or a module is in training mode
    may_compile: bool = True
    other_precision: Ceilings | None = None  # this machine's ceilings in the dtype that one might switch to
    # The time outside kernels in the profiled call. Watching only adds to it, so it bounds the overhead
    # even when a busy machine made the unwatched calls slower than the profiled one.
    most_overhead: float = float("inf")
    cache_bytes: float = float("inf")  # of the largest cache, or 0 if the system does not say
    disturbed: bool = False  # the times may be too long, and the ceilings too low

    @property
    def fault_seconds(self) -> float:
        return (self.page_faults or 0) * (self.ceilings.page_fault_s or 0.0)

    @functools.cached_property
    def _allocated_bytes(self) -> int:
        return sum(kernel.allocated_bytes for kernel in self.kernels)

    def fault_seconds_of(self, kernel: Kernel) -> float:
        """Page faults are counted for the whole call, and shared out by what each kernel allocates."""
        return self.fault_seconds * kernel.allocated_bytes / (self._allocated_bytes or 1)


def least_seconds(kernel: Kernel, ceilings: Ceilings) -> tuple[float, float]:
    """The least time that the kernel's bytes need, and the least that its FLOPs need."""
    bandwidth = ceilings.bandwidth(kernel.nbytes / kernel.calls)
    return kernel.nbytes / bandwidth, kernel.flops / ceilings.flops_per_s
