"""What the operating system says about the machine. A counter that is missing gives None."""

from __future__ import annotations

import sys

import psutil
import torch

from labkit.core.devices import about


def page_faults() -> int | None:
    """How many page faults this process has taken so far, on all of its threads."""
    if sys.platform == "win32":
        return getattr(psutil.Process().memory_info(), "num_page_faults", None)
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    # No process starts without faulting, so zero means a sandbox that keeps no count.
    return usage.ru_minflt + usage.ru_majflt or None


def caches(device: torch.device | str = "cpu") -> dict[str, int]:
    """The data caches that one core sees, in bytes, smallest first. Empty where the system does not say."""
    return about(device).caches()
