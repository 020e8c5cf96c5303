"""Whether a changed tensor matters: run the operator that reads it on the old values too, and compare."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from labkit.core.trees import map_tensors, tensors_in
from labkit.core.values import identical
from labkit.inplace.blaming.write_log import Held, Window, Write, memory_of
from labkit.internals.autograd import schema_of
from labkit.internals.dispatch import written_tensors

#: Why PyTorch's own check misses a write, or one of the `RAISING` routes where it does not.
Route = Literal[
    "counted",
    "compiled",
    "uncounted",
    "rebound",
    "hooks",
    "checkpoint",
    "replay",
    "attribute",
    "gradient",
    "unrecorded",
]
RAISING = ("counted", "compiled")

_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_", "exponential_"}


@dataclass
class Damage:
    """A tensor that backward relied on, and the write that changed it."""

    route: Route
    held: Held
    write: Write | None
    found_version: int | None = None
    carried: bool = False


def tensors_read(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The arguments whose values the operator uses."""
    schema = schema_of(op)
    if schema.is_view or schema.name.endswith("_like") or schema.name.startswith("new_"):
        return []
    inputs = [value for name, value in kwargs.items() if name != "out"]
    return tensors_in([args[1:] if schema.name in _OVERWRITES else args, inputs])


@dataclass
class Suspect:
    """Damage that counts only if an operator's result depends on it.

    Convolution saves its weight even when only the weight's own gradient is wanted, and ReLU needs only
    signs, so a changed tensor is not yet a wrong gradient.
    """

    damage: Damage
    memory: Any
    window: Window
    before: Tensor
    _old: Tensor | None = field(default=None, init=False)

    def covers(self, t: Tensor) -> bool:
        if memory_of(t) is not self.memory or t.dtype != self.window.dtype:
            return False
        (start, end), (first, last) = self.window.span, Window.of(t).span
        return start <= first and last <= end

    def as_it_was(self, t: Tensor) -> Tensor:
        """The same view as `t`, over the old values."""
        if self._old is None:
            flat = Window(self.window.dtype, self.window.offset, (self.window.length,), (1,)).over(
                self.memory
            )
            assert flat is not None
            self._old = flat.clone()
            self._old.as_strided(self.before.shape, self.window.stride, 0).copy_(self.before)
        old = self._old.as_strided(t.shape, t.stride(), t.storage_offset() - self.window.offset)
        return old.conj() if t.is_conj() else old

    def affects(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if not any(map(self.covers, tensors_read(op, args, kwargs))):
            return False
        if schema_of(op).is_random or "batch_norm" in schema_of(op).name and "backward" not in str(op):
            return True  # a second call would draw numbers, or update running statistics
        now = _outcome(op, args, kwargs, lambda t: t)
        then = _outcome(op, args, kwargs, lambda t: self.as_it_was(t) if self.covers(t) else t)
        return not identical(now, then)


def _outcome(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], swap: Callable[[Tensor], Tensor]
) -> list[Any]:
    scratch = {id(t): swap(t).clone() for t in written_tensors(op, args, kwargs)}
    args, kwargs = map_tensors(lambda t: scratch[id(t)] if id(t) in scratch else swap(t), (args, kwargs))
    result = op(*args, **kwargs)
    return [*(result if isinstance(result, tuple | list) else [result]), *scratch.values()]


def suspect(damage: Damage) -> Suspect:
    held = damage.held
    assert held.window is not None and held.before is not None
    return Suspect(damage, held.log.memory(), held.window, held.before)
