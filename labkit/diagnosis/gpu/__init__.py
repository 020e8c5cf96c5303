"""What a GPU did and why it was idle, as pure functions of a `Trace`.

track      a value that changes over time
frames     which line of Python a thread was in
waits      which runtime calls made the host wait for the GPU
host       what each thread was doing, and the steps and phases of the loop
idle       the gaps between device events, each with its cause
account    all of that for one trace, and the `Gpu` that sums it up
findings   the causes that are worth telling, with their cures
"""

from __future__ import annotations

from labkit.diagnosis.gpu.account import Account
from labkit.diagnosis.gpu.findings import findings_of
from labkit.diagnosis.gpu.host import Locate
from labkit.diagnosis.result import Finding
from labkit.diagnosis.usage import Gpu
from labkit.recording.trace import Trace

__all__ = ["gpu_findings", "gpu_of"]


def gpu_of(trace: Trace, locate: Locate | None = None) -> Gpu | None:
    """None if no kernel ran. `locate` gives the user's line at a host time, in place of the trace's own."""
    return Account(trace, locate).gpu


def gpu_findings(trace: Trace, locate: Locate | None = None) -> tuple[Finding, ...]:
    """What keeps the GPU from computing, the costliest first. There are none if no kernel ran."""
    account = Account(trace, locate)
    return findings_of(account) if account.gpu else ()
