"""A stopwatch that races variants against each other.

`race` has `compare` and `sweep`, `rounds` runs one race, `inputs` makes the arguments for it, and `checking`
holds the variants against each other. `stopping` ends a race, `statistics` turns its samples into intervals,
`results` holds them, and `progress` draws the bar.
"""

from labkit.core.clock import scaled
from labkit.timing.checking import ResultsDiffer
from labkit.timing.race import compare, sweep
from labkit.timing.results import Comparison, Speedup, Sweep
from labkit.timing.rounds import VariantFailed

__all__ = ["Comparison", "ResultsDiffer", "Speedup", "Sweep", "VariantFailed", "compare", "scaled", "sweep"]
