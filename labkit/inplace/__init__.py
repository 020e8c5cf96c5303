"""In-place operations: which one broke autograd, and which ones are safe to add."""

from labkit.inplace.advising import advise
from labkit.inplace.blaming import blame

__all__ = ["advise", "blame"]
