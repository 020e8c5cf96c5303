"""This machine and what works on it.

`description` is `host()`, `features` tries the optional parts of torch, `ceilings` measures the best rates,
`load` tells whether other programs disturbed a measurement, `system` reads the operating system's counters,
and `processes` starts other interpreters.
"""

from labkit.core.devices import require_memory
from labkit.machine.description import Host, host
from labkit.machine.features import Feature

__all__ = ["Feature", "Host", "host", "require_memory"]
