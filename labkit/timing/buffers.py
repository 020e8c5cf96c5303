"""Output buffers that hold the right result before a variant has run.

A variant that writes only a part of one would pass the check. So it runs again, with other values in it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from labkit.core.agreement import arrays_in
from labkit.core.call import Call
from labkit.core.reach import Found, instances, is_weight
from labkit.core.trees import tensors_in
from labkit.core.values import grad_of, same_values
from labkit.internals.tensors import has_plain_memory, plainly, version

Array = Tensor | np.ndarray


def _can_be_filled(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.writeable and array.dtype.kind in "biufc"
    return has_plain_memory(array) and 0 not in array.stride() and not is_weight(array)


def _memory_of(array: Array) -> Any:
    if isinstance(array, Tensor):
        return array.untyped_storage()
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.base.untyped_storage() if isinstance(array.base, Tensor) else array


def fill_with_other_values(arrays: Iterable[Any]) -> None:
    """Every element changes. Integers become 0 or 1, which are harmless if they are read as indices."""
    with plainly(), torch.inference_mode():
        for array in arrays:
            is_real = array.is_floating_point() if isinstance(array, Tensor) else array.dtype.kind == "f"
            array[...] = abs(array) * 1.5 + 1 if is_real and array.itemsize > 1 else array == 0


def _loose_tensors(found: list[Found]) -> list[Tensor]:
    """Those that belong to no module or optimizer."""
    owned = [buffer for module in instances(nn.Module, found) for buffer in module.buffers(recurse=False)]
    owned += tensors_in([optimizer.state for optimizer in instances(torch.optim.Optimizer, found)])
    tensors = instances(Tensor, found)
    skipped = {id(t) for t in [*owned, *map(grad_of, tensors)]}
    return [t for t in tensors if id(t) not in skipped and _can_be_filled(t)]


class Buffers:
    """Learns from the first call of each variant. `reached` is what each of them can reach."""

    def __init__(self, reached: dict[str, list[Found]]) -> None:
        with plainly():
            self._reached = {
                name: {id(t): t for t in _loose_tensors(found)} for name, found in reached.items()
            }
        self._versions: dict[int, int] = {}
        self._written: dict[int, Tensor] = {}  # by the variants so far
        self._returned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._forms: list[tuple[int, torch.device]] = []  # the bytes and device of each tensor returned last
        self.arguments: set[int] = set()  # by position among the tensors

    def before(self, name: str, call: Call) -> None:
        watched = [*self._reached[name].values(), *tensors_in(call.arguments)]
        self._versions = {id(t): version(t) for t in watched}
        # `torch.empty` would be handed the very memory in which the last variant left its result.
        spoiled = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size, device in self._forms]
        del spoiled

    def after(self, name: str, call: Call, result: Any, template: Call | None) -> list[Array]:
        """The buffers that an earlier variant had filled, and that this one has returned or can reach."""
        returned = list(filter(_can_be_filled, arrays_in(result)))
        shared = [array for array in returned if id(_memory_of(array)) in self._returned]
        shared += [t for key, t in self._reached[name].items() if key in self._written]
        self._returned.update({id(memory): memory for memory in map(_memory_of, returned)})
        self._forms = [(t.untyped_storage().nbytes(), t.device) for t in returned if isinstance(t, Tensor)]
        self._written |= {
            key: t for key, t in self._reached[name].items() if version(t) != self._versions[key]
        }
        originals = tensors_in(template.arguments) if template else []
        for position, (t, original) in enumerate(zip(tensors_in(call.arguments), originals, strict=False)):
            is_written = version(t) != self._versions.get(id(t), version(t))
            if is_written and _can_be_filled(t) and same_values(t, original):
                self.arguments.add(position)
        return shared
