"""Arguments for each call of a race, made outside the clock."""

from __future__ import annotations

import enum
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.core.call import Call
from labkit.core.interrupts import run_interruptibly
from labkit.core.objects import slots_of
from labkit.core.settings import preserved_rng
from labkit.core.trees import leaves_in, tensor_bytes, tensors_in
from labkit.internals.tensors import storage_key

Arguments = tuple[Any, ...] | Mapping[str, Any]

BATCH_BYTES = 16 * 2**20  # the most that the fresh inputs of one sample may take, unless one set is larger
BATCH_CALLS = 128


def _cannot_copy(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return not leaf.is_leaf  # a copy would be cut off from the graph behind it
    if callable(leaf) or isinstance(leaf, torch.optim.Optimizer | types.ModuleType | enum.Enum):
        return False  # shared on purpose
    kinds = set | deque | bytearray | Iterator | torch.Generator | np.random.Generator | np.random.RandomState
    return hasattr(leaf, "__dict__") or bool(slots_of(type(leaf))) or isinstance(leaf, kinds)


class Inputs:
    """Hands out copies of what `inputs()` made, so that no variant ever sees the user's own tensors."""

    def __init__(self, inputs: Callable[[], Arguments], baseline: Callable[..., Any]) -> None:
        self._inputs, self._baseline = inputs, baseline
        with preserved_rng():
            self.template = self._make()
        leaves = leaves_in(self.template.arguments)
        #: The arguments that cannot be copied. With any, `inputs()` is called again for each call.
        self.objects = list(filter(_cannot_copy, leaves))
        size = sum(map(tensor_bytes, tensors_in(leaves)))
        size += sum(leaf.nbytes for leaf in leaves if isinstance(leaf, np.ndarray))
        # What an object holds cannot be counted, so only one set lives at a time.
        self.batch_limit = 1 if self.objects else max(1, min(BATCH_CALLS, BATCH_BYTES // max(size, 1)))

    def _make(self) -> Call:
        made = run_interruptibly(self._inputs)
        if isinstance(made, tuple):
            return Call(self._baseline, made)
        if isinstance(made, Mapping) and all(isinstance(key, str) for key in made):
            return Call(self._baseline, (), dict(made))
        raise TypeError(
            "inputs() must return a tuple of arguments or a dict of keyword arguments, and returned a "
            f"{type(made).__name__}. For one argument write `lambda: (x,)`."
        )

    def fresh(self, fn: Callable[..., Any]) -> Call:
        if not self.objects:
            return replace(self.template.copy(), fn=fn)
        call = self._make()
        if any(new is old for new in call.iterators() for old in self.template.iterators()):
            raise TypeError(
                "inputs() returns the same iterator each time, and the first call would use it up. "
                "Make it inside, as in `inputs=lambda: (iter(batches),)`."
            )
        known = set(map(storage_key, tensors_in(self.template.arguments)))
        reused = known.intersection(map(storage_key, tensors_in(call.arguments)))
        return replace(call.copy() if reused else call, fn=fn)

    def watch(self, call: Call) -> Callable[[], bool]:
        """Call the result later to learn whether these fresh arguments were changed, or may have been."""
        return (lambda: True) if self.objects else call.watch(self.template)
