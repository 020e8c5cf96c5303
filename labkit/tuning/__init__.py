"""`tune`: try the usual remedies on a step, and say which to keep.

`instrument` is the entry. `survey` finds out what the step runs, `remedies/` holds the menu, and `choices`
combines remedies and writes their code, with the variable names that `naming` finds. `bench` runs that code
and the step, `checking` and `updates` hold that against the plain step, and `search` decides what to try
next. `result` holds the answer. `programs/` does the same for a whole program, with the same menu.
"""

from labkit.tuning.instrument import tune
from labkit.tuning.result import Trial, Tuning

__all__ = ["Trial", "Tuning", "tune"]
