"""What labkit needs to know about a device, with the answers that hold for any accelerator."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from labkit.core import limits


class Device:
    """An accelerator that has no class of its own, such as XPU. It can be timed, and little else."""

    is_accelerator = True
    has_data = True
    has_float64 = True
    reports_allocations = False  # to the profiler, where `footprint` reads them
    reports_kernel_times = False
    profiler_activity: str | None = None  # the profiler's `use_device`
    replays_graphs = False  # whether launches can be recorded once and replayed
    tunes_convolutions = False  # whether `torch.backends.cudnn.benchmark` has an effect
    compiler_cure = "It needs a build of torch that can compile for this device."

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def _module(self) -> Any:
        return torch.get_device_module(self.device.type)

    def count(self) -> int:
        """How many devices of this kind torch can use here."""
        return self._module.device_count() if self._module.is_available() else 0

    def why_absent(self) -> str:
        return ""

    def why_unusable(self) -> str:
        """For a device that is there: why this build of torch cannot run on it, with the cure, or ""."""
        return ""

    def started(self) -> bool:
        """Whether this process has begun to use this kind of device. Asking does not start it."""
        return bool(getattr(self._module, "is_initialized", self._module.is_available)())

    def in_use(self) -> list[torch.device]:
        """The devices of this kind on which this process holds memory."""
        if not self.started():
            return []
        devices = [torch.device(self.device.type, index) for index in range(self.count())]
        reserved = getattr(self._module, "memory_reserved", lambda device: 1)
        return [device for device in devices if reserved(device)]

    def numbered(self) -> torch.device:
        """The device with its index, as a tensor on it reports it."""
        return torch.empty(0, device=self.device).device

    def synchronize(self) -> None:
        """Wait until the device has finished what was queued on it."""
        self._module.synchronize(self.device)

    def own_seconds(self, work: Callable[[], object]) -> float | None:
        """The time of `work` by the device's own clock, or None if it has none."""
        return None

    def random_state(self) -> Tensor:
        return self._module.get_rng_state(self.device)

    def set_random_state(self, state: Tensor) -> None:
        self._module.set_rng_state(state, self.device)

    def allocations(self) -> int:
        """A number that changes when a tensor is allocated on the device."""
        statistics: dict[str, int] = getattr(self._module, "memory_stats", lambda device: {})(self.device)
        return statistics.get("allocation.all.allocated", 0)

    def bytes_in_use(self) -> int:
        """By this process, just now."""
        return getattr(self._module, "memory_allocated", lambda device: 0)(self.device)

    def free_memory(self) -> int:
        return limits.free_host_memory()

    def total_memory(self) -> int:
        return limits.memory_limit()

    def release_cached_memory(self) -> None:
        self._module.empty_cache()

    def set_up_libraries(self) -> None:
        """Let libraries take the memory that they keep for good, so that no call is charged for it."""

    def name(self) -> str:
        return getattr(self._module, "get_device_name", lambda device: str(device))(self.device)

    def versions(self) -> dict[str, str]:
        return {}

    def instruction_set(self) -> str:
        return self.device.type.upper()

    def caches(self) -> dict[str, int]:
        return {}

    def matrix_library(self) -> str:
        return self.device.type.upper()

    def product_precision(self) -> str:
        """The setting that decides how float32 products are rounded."""
        return ""

    def has_tf32(self) -> bool:
        return False

    def rounds_to_tf32(self, operators: Callable[[], Iterable[str]]) -> bool:
        """Whether any of these operators rounds its float32 operands to TF32, which keeps 3 digits."""
        return False

    def emulates_bfloat16(self) -> bool:
        return False

    def may_compile(self) -> bool:
        """A quick guess at whether `torch.compile` works. `host().compile` really tries, which is slow."""
        return True
