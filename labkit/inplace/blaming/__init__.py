"""`blame`: find the line that broke autograd.

`investigation` runs the step under a `watcher`, which sees every operator. `saves` sees what autograd saves,
`write_log` who has written to it since, `replays` what a checkpoint runs again, and `sites` where the program
is. `evidence` decides whether a change matters, `search` places a write that no operator made, `errors` reads
what PyTorch raises itself, and `explaining` finds the words.

`gradients` watches writes to incoming gradients, `unrecorded` those that autograd leaves out, and `origins`
where leaves and inference tensors are made. `uncompiled` places the compiler's errors.

`patching` searches for one patch. `choosing` picks among the `cures`, by the `clues` that `scenes` and
`liveness` give about the program's variables, and `proving` runs the result.
"""

from labkit.inplace.blaming.investigation import blame
from labkit.inplace.blaming.result import Blame, Event, Finding, Overwritten

__all__ = ["Blame", "Event", "Finding", "Overwritten", "blame"]
