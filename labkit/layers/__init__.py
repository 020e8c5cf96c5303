"""`xray`: one call seen at all five layers, and the ceilings that it is held against.

`examine` puts the picture together from the passes in `measuring`. `interpreter` watches Python,
`kernel_stats` adds up the profiler's events, and `costs` counts their FLOPs and bytes. `verdict` judges the
`evidence`, and `explaining` finds the words for it.
"""

from labkit.layers.examine import xray
from labkit.layers.result import XRay
from labkit.machine.ceilings import Ceilings, ceilings
from labkit.machine.system import caches, page_faults

__all__ = ["Ceilings", "XRay", "caches", "ceilings", "page_faults", "xray"]
