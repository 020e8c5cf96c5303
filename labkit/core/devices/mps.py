"""Apple's GPUs. They share the machine's memory, and report neither allocations nor kernel times."""

from __future__ import annotations

import torch

from labkit.core.devices.base import Device


class Mps(Device):
    has_float64 = False

    def count(self) -> int:
        return int(torch.backends.mps.is_available())

    def started(self) -> bool:
        return torch.backends.mps.is_available()

    def in_use(self) -> list[torch.device]:
        return [torch.device("mps", 0)] if self.started() and self.allocations() else []

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def allocations(self) -> int:
        """There is no counter, so this is the bytes in use. A result that is still alive changes them."""
        return torch.mps.current_allocated_memory()

    def total_memory(self) -> int:
        return torch.mps.recommended_max_memory()

    def name(self) -> str:
        return "Apple GPU"
