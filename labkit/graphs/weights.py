"""Which saved tensors are a model's weights, or copies of them, and so are no activations.

A frozen weight or a buffer has no node in the graph, and a view or a cast of one does not lead back to it.
So they are recognised among the parameters and modules that are alive in this process.
"""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from labkit.core.reach import is_weight
from labkit.internals.tensors import base, has_plain_memory, plainly, storage_key

_CAST_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_COMPARED = 256  # elements, evenly spaced, so that no weight is copied whole


def _family(kind: type) -> set[type]:
    return {kind}.union(*map(_family, type.__subclasses__(kind)))


def _parameters_and_buffers() -> Iterator[Tensor]:
    kinds = _family(nn.Parameter) | _family(nn.Module)
    for obj in [obj for obj in gc.get_objects() if type(obj) in kinds]:
        if isinstance(obj, Tensor):
            yield obj
        elif "_buffers" in vars(obj):  # a module whose constructor failed has none
            # A buffer with a history is an activation that the module has kept.
            yield from (buffer for buffer in nn.Module.buffers(obj, recurse=False) if buffer.grad_fn is None)


def _whole(t: Tensor) -> Tensor:
    return t if (whole := base(t)) is None else whole


def _can_be_cast(t: Tensor) -> bool:
    return has_plain_memory(t) and t.dtype in _CAST_TYPES and t.numel() > 0


def _some_values(t: Tensor, dtype: torch.dtype) -> tuple[float, ...]:
    positions = torch.arange(0, t.numel(), (t.numel() // _COMPARED) | 1, device=t.device)
    return tuple(t.detach()[torch.unravel_index(positions, t.shape)].to(dtype).tolist())


class Weights:
    """The parameters, trainable or frozen, and the buffers that are alive now."""

    def __init__(self) -> None:
        with plainly():
            # Holding them keeps the keys of their storages from being reused.
            self._alive = [
                t for t in _parameters_and_buffers() if has_plain_memory(t) or t.is_meta or t.is_sparse
            ]
            self._storages = set(map(storage_key, self._alive))
            self._by_form: dict[tuple[torch.Size, torch.device], list[Tensor]] = defaultdict(list)
            for t in self._alive:
                if _can_be_cast(t) and t.dim():
                    self._by_form[t.shape, t.device].append(t)
        self._casts: dict[tuple[torch.Size, torch.device, torch.dtype], set[tuple[float, ...]]] = {}

    def hold(self, t: Tensor) -> bool:
        """Whether `t` lies in the memory of a weight, a buffer or a leaf that requires a gradient."""
        return storage_key(t) in self._storages or is_weight(_whole(t))

    def were_cast_to(self, t: Tensor) -> bool:
        """Whether `t` lies in a copy of a weight in another dtype, such as autocast makes."""
        with plainly():
            copy = _whole(t)
            is_computed = copy.grad_fn is not None and not copy.grad_fn.name().startswith("ToCopy")
            if is_computed or not _can_be_cast(copy) or self.hold(t):
                return False
            if (key := (copy.shape, copy.device, copy.dtype)) not in self._casts:
                others = (weight for weight in self._by_form[key[:2]] if weight.dtype != copy.dtype)
                self._casts[key] = {_some_values(weight, copy.dtype) for weight in others}
            return bool(self._casts[key]) and _some_values(copy, copy.dtype) in self._casts[key]
