"""Which out-of-place operations in a program can safely go in place.

`tracing` records one call, `rules` judges each operand against the record, `expressions` and `rewriting`
edit the source text, and `verification` runs the edited source before anything is offered. `batches` tries
the edits at another batch size.
"""

from labkit.inplace.advising.advisor import advise
from labkit.inplace.advising.results import Advice, Edit, Obstacle, Refusal

__all__ = ["Advice", "Edit", "Obstacle", "Refusal", "advise"]
