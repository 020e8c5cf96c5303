"""`diagnose`: from one run of a training program to the lines that make it slow.

instrument     `diagnose`, as a call and as a `with` block
program        running a script or a module as Python would. It starts without torch
cutting        ending such a program early, for `--steps`
errors         why a program could not be diagnosed

Each of these is a function of a `Recording`, which `labkit.recording` makes:

reporting      puts the result together
places         reads a stack as the user's lines, the module, the phase and a framework's task
stages         chooses the training loop, and finds set-up, warm-up and the steady state
others         what other threads and workers did while the loop waited
evidence       what an inspected step says: each line's operators, and the memory at the peak
dataflow       which operators did work that was repeated, oversized or thrown away
operators      the family of an operator, such as "pointwise"
costs          shares the sampled time out among lines, modules and operators
accounting     sets a step against the machine's roofs
trend          whether the steps get slower, or the process larger
sampled_lanes  the timeline
gpu_times      each operator's time on a GPU
gpu_step       the GPU's analysis of an inspected step
findings/      the rules that turn costs into findings

gpu/           what a GPU did and why it was idle, from a `Trace`
traces/        the diagnosis of trace files

result         `DiagnosedRun`. More of its parts are in account, usage and lanes
pairs          `side_by_side`: two of them in one table
regression     `check`: whether the later of two is worse than the limits allow
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from labkit.diagnosis.instrument import diagnose
    from labkit.diagnosis.pairs import side_by_side

__all__ = ["diagnose", "side_by_side"]


def __getattr__(name: str) -> Any:
    """Loaded on first use, since a diagnosed script must be the first to import torch."""
    if name not in __all__:
        raise AttributeError(f"module 'labkit.diagnosis' has no attribute {name!r}")
    from labkit.diagnosis import instrument, pairs

    return getattr(instrument if name == "diagnose" else pairs, name)
