"""Where a tensor got the nature that PyTorch later objects to: being a leaf, or an inference tensor."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from labkit.core.trees import tensors_in
from labkit.inplace.blaming.sites import Site, Sites
from labkit.inplace.blaming.write_log import memory_of
from labkit.internals import autograd


class Origin(NamedTuple):
    site: Site
    position: int
    entered: Site | None = None  # where inference mode was switched on


class Origins:
    def __init__(self, sites: Sites) -> None:
        self._sites, self._entered = sites, list[Site]()
        self._known: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()

    def of(self, t: Tensor) -> Origin | None:
        return None if (memory := memory_of(t)) is t else self._known.get(memory)

    def note(self, result: Any, position: int) -> None:
        for t in tensors_in(result):
            if (memory := memory_of(t)) is not t and memory not in self._known:
                entered = self._entered[-1] if self._entered and t.is_inference() else None
                self._known[memory] = Origin(self._sites.at(sys._getframe()), position, entered)

    @contextmanager
    def watching(self, position: Any) -> Iterator[None]:
        """`position()` counts the operators so far."""

        def made_a_leaf(t: Tensor) -> None:
            self.note(t, position())

        def entered() -> None:
            self._entered[:] = [self._sites.at(sys._getframe())]

        with autograd.before_new_leaves(made_a_leaf), autograd.before_inference_mode(entered):
            yield
