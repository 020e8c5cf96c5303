"""Which out-of-place operations in a program can safely go in place.

`tracing` records one call, `census` counts how often each line runs, and `rules` judges each operand against
the record. `expressions` and `rewriting` make the edits, and `verification` runs the edited source before
anything is offered. `batches` tries the edits at another batch size.
"""

from labkit.inplace.advising.advisor import advise
from labkit.inplace.advising.results import Advice, Edit, Obstacle, Refusal

__all__ = ["Advice", "Edit", "Obstacle", "Refusal", "advise"]
