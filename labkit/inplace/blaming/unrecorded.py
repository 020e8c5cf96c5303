"""Writes to an activation that autograd does not record: through `.data` or `detach()`, or under `no_grad`.

Later operators read the new values, and backward goes on as if the write had not happened. That is a finding
once a gradient arrives for an element that the write changed.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labkit.inplace.blaming.evidence import Damage
from labkit.inplace.blaming.write_log import Held, Window, Write, memory_of
from labkit.internals import autograd

_SHIFTS = ("add_", "sub_")  # whose derivative is 1, so that leaving them out changes nothing


class _Changed(NamedTuple):
    held: Held
    write: Write
    marks: Tensor  # for each element of the storage, whether such a write has changed it


class UnrecordedWrites:
    def __init__(self, report: Callable[[Damage], None]) -> None:
        self._report = report
        self._detached: weakref.WeakSet[Any] = weakref.WeakSet()  # the memory of activations with an alias
        self.changed: weakref.WeakKeyDictionary[Any, _Changed] = weakref.WeakKeyDictionary()
        self._reached: dict[Write, Held] = {}

    def note_alias(self, t: Tensor) -> None:
        if autograd.is_activation(t) and (memory := memory_of(t)) is not t:
            self._detached.add(memory)

    def is_one(self, t: Tensor, operator: str) -> bool:
        if autograd.is_activation(t):
            is_unrecorded = not torch.is_grad_enabled() and memory_of(t) is not t
        else:
            is_unrecorded = not t.requires_grad and bool(self._detached) and memory_of(t) in self._detached
        in_autograd = is_unrecorded and (autograd.backward_id() >= 0 or autograd.may_be_in_function_forward())
        return is_unrecorded and not in_autograd and operator not in _SHIFTS

    def after_write(self, held: Held, write: Write, now: Tensor, before: Tensor) -> None:
        if (memory := now.untyped_storage()) not in self.changed:
            marks = torch.zeros(memory.nbytes() // now.element_size(), dtype=torch.bool, device=now.device)
            self.changed[memory] = _Changed(held, write, marks)
        if (known := self.changed[memory]).held.dtype == now.dtype:
            known.marks.as_strided(now.shape, now.stride(), now.storage_offset()).logical_or_(now != before)

    def note_reads(self, tensors: list[Tensor]) -> None:
        for t in filter(autograd.is_activation, tensors) if torch.is_grad_enabled() else ():
            known = None if memory_of(t) is t else self.changed.get(memory_of(t))
            if known is not None and known.held.dtype == t.dtype and t.requires_grad:
                t.register_hook(functools.partial(self._gradient_arrived, known, Window.of(t)))

    def _gradient_arrived(self, known: _Changed, window: Window, gradient: Tensor | None) -> None:
        with autograd.unwatched():
            changed = known.marks.as_strided(window.shape, window.stride, window.offset)
            if (
                gradient is not None
                and gradient.layout == torch.strided
                and ((gradient != 0) & changed).any()
            ):
                self._reached[known.write] = known.held

    def report_new(self) -> None:
        """Call this after a backward pass. A tensor that has a finding already gets no second one."""
        reached, self._reached = self._reached, {}
        for write, held in reached.items():
            if not any(other.blamed for other in (write, *held.log.writes)):
                self._report(Damage("unrecorded", held, write))
