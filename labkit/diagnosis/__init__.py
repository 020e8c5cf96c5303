"""`diagnose`: from one run of a training program to the lines that make it slow.

instrument     `diagnose`, as a call and as a `with` block
program        running a script or a module as Python would. It starts without torch
cutting        ending such a program early, for `--steps`
errors         why a program could not be diagnosed
watching/      everything that happens while the program runs
evidence       what an inspected step says: each line's operators, and the memory at the peak
dataflow       which operators did work that was repeated, oversized or thrown away
operators      the family of an operator, such as "pointwise"
seconds        a Counter of times
stages         imports, set-up, warm-up and the steady state
costs          shares the sampled time out among lines, modules and operators
source         questions to the user's source code, such as which loop a line is in
findings/      the rules that turn costs into findings
reporting      puts the result together
result         `DiagnosedRun` and its parts
pairs          `side_by_side`: two of them in one table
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
