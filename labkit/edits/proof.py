"""What a run computed, tensor by tensor, and how far two runs are apart.

Each tensor is judged on its own, so a large one cannot hide a small one. Integers are labels: token 50,001 is
not nearly token 50,002, so their error is the share that changed.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import CellType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from labkit.core.agreement import Tolerance, as_tensor, is_data, parts_of, summary
from labkit.core.objects import attributes_of
from labkit.core.reach import Found, Global
from labkit.core.trees import dtype_name, step_into, tensors_in
from labkit.internals.tensors import plainly
from labkit.units import format_share

_MOST_OBJECTS = 100_000  # in one result
_NO_VALUES = (bool, torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)  # a flag may be the edit


@dataclass(frozen=True, eq=False)
class Value:
    """A copy of one tensor, which later runs cannot change. Of a string or None there is only the `form`."""

    form: str
    parts: tuple[Tensor, ...] = ()  # all of it, or the parts of its `summary`
    dtype: torch.dtype | None = None
    requires_grad: bool = False

    @property
    def is_real(self) -> bool:
        return self.dtype is not None and (self.dtype.is_floating_point or self.dtype.is_complex)

    @property
    def size(self) -> float:
        """The root mean square of its elements."""
        return _norm(self.parts[0]) / math.sqrt(self.parts[0].numel()) if self.parts else 0.0


#: By the name that a message gives each, as in "the gradient of `model.0.weight`".
Values = dict[str, Value]


def _value(obj: Any, t: Tensor, is_whole: bool) -> Value:
    dtype = torch.float32 if isinstance(obj, float) else t.dtype  # it has most likely come from `.item()`
    form, requires_grad = str(list(t.shape)), getattr(obj, "requires_grad", False)
    if t.is_meta or not t.numel():
        return Value(form, (), dtype, requires_grad)
    kept = t.to("cpu", copy=True) if is_whole or not t.is_floating_point() else summary(t)
    return Value(form, tuple(tensors_in(kept)), dtype, requires_grad)


@plainly()
def values_of(label: str, obj: Any, is_whole: bool = False) -> Values:
    """Every tensor, number and string in `obj`. Unless `is_whole`, a large tensor is kept as a summary."""
    found, pending, seen = Values(), [(label, obj)], set[int]()
    for label, obj in pending:
        is_a_row = isinstance(obj, list) and obj and all(type(item) is int for item in obj)  # `.tolist()`
        if (t := as_tensor(np.array(obj) if is_a_row else obj)) is not None:
            found[label] = _value(obj, t, is_whole)
        elif obj is None or isinstance(obj, str | bytes):
            found[label] = Value(repr(obj))
        elif id(obj) not in seen and len(seen) < _MOST_OBJECTS and is_data(obj):
            seen.add(id(obj))
            parts = parts_of(obj) or {}
            pending += [(label[:200] + step_into(obj, key), part) for key, part in parts.items()]
    return found


def state_of(found: list[Found], kinds: Any = Tensor | np.ndarray) -> Values:
    """The values of these `kinds` that the objects of a snapshot hold now."""
    state = Values()
    for item in found:
        if item.nature != "open":
            continue
        if type(item.obj) is Global:
            held = {"": item.obj.namespace.get(item.obj.name)}
        elif type(item.obj) is CellType:
            held = {"": getattr(item.obj, "cell_contents", None) if item.obj != CellType() else None}
        else:
            parts = parts_of(item.obj) if isinstance(item.obj, list | dict) else attributes_of(item.obj)
            held = {step_into(item.obj, key): part for key, part in (parts or {}).items()}
        for step, part in held.items():
            if issubclass(type(part), kinds) and type(part) not in _NO_VALUES:
                label = f"`{item.path}{step}`"
                state |= values_of(label + f" ({len(state)})" * (label in state), part)
    return state


def _wide(t: Tensor) -> Tensor:
    return t.to(torch.complex128 if t.is_complex() else torch.float64)


def _norm(t: Tensor) -> float:
    """With a few huge elements cut down, since the -1e9 of a mask would hide any error in the others."""
    sizes = _wide(t).abs().nan_to_num(0, 0, 0).flatten()
    usual = sizes[sizes > 0].median() if sizes.any() else 0
    return float(sizes.clamp(max=1e6 * usual).norm())


def _distance(got: Tensor, want: Tensor, start: Tensor | None, floor: float) -> float:
    if got.dtype == want.dtype and torch.equal(
        got.view(-1).view(torch.uint8), want.view(-1).view(torch.uint8)
    ):
        return 0.0
    ours, theirs = _wide(got), _wide(want)
    is_finite = theirs.isfinite()
    if not (
        (ours.isfinite() == is_finite) & (is_finite | (ours == theirs) | (ours.isnan() & theirs.isnan()))
    ).all():
        return math.inf
    apart = (ours - theirs).where(is_finite, 0).abs()
    if start is not None:  # the last digit of a weight is no part of its update
        apart = (apart - 2 * torch.finfo(want.dtype).eps * theirs.abs().nan_to_num(0, 0, 0)).clamp(min=0)
    size = max(_norm(theirs if start is None else theirs - _wide(start)), floor * math.sqrt(want.numel()))
    return float(apart.norm()) / size if size else math.inf if apart.any() else 0.0


def error_of(got: Value, want: Value, start: Value | None = None, floor: float = 0.0) -> float:
    """‖got - want‖ / ‖want‖, or with a `start` the same of the change since then. Infinite if forms differ.

    `want` counts as if its elements were at least `floor`.
    """
    if got.form != want.form or len(got.parts) != len(want.parts):
        return math.inf
    if not want.is_real:
        return max(
            (float((a != b).double().mean()) for a, b in zip(got.parts, want.parts, strict=True)), default=0.0
        )
    starts = start.parts if start and start.form == want.form else [None] * len(want.parts)
    pairs = list(zip(got.parts, want.parts, starts, strict=True))
    if start and want.dtype and want.dtype.itemsize < 4:
        del pairs[1:]  # a summary's sums of such weights are rounded by more than an update
    return max((_distance(a.contiguous(), b.contiguous(), c, floor) for a, b, c in pairs), default=0.0)


def typical_size(values: Iterable[Value]) -> float:
    sizes = [value.size for value in values if value.is_real and value.size]
    return statistics.median_high(sizes) if sizes else 0.0


class Difference(NamedTuple):
    label: str
    error: float
    limit: float
    words: str  # what follows the label, as in "is off by 3%"

    def __str__(self) -> str:
        return f"{self.label} {self.words}"


def _words(got: Value, want: Value, error: float, limit: float) -> str:
    if got.form != want.form:
        return f"is {got.form:.60} instead of {want.form:.60}"
    if not math.isfinite(error):
        return "is infinite, NaN or zero on one side only"
    allowed = f", and the limit is {format_share(limit)}" * (limit >= 1e-3)
    if not want.is_real:
        return f"has other values in {error:.1%} of its elements{allowed}"
    return f"is off by {error:.1%}{allowed}" if error >= 1e-3 else "is slightly off"


def differences(
    got: Values,
    want: Values,
    limit_of: Callable[[str], float],
    start: Values | None = None,
    floors: Mapping[str, float] | None = None,
) -> tuple[list[Difference], dict[str, float]]:
    """What is beyond its limit, the worst first, and the error of everything that holds numbers."""
    beyond = [
        Difference(label, math.inf, 0, "is missing on one side") for label in sorted(got.keys() ^ want.keys())
    ]
    errors = {}
    for label in (label for label in want if label in got):
        error = error_of(got[label], want[label], (start or {}).get(label), (floors or {}).get(label, 0.0))
        if want[label].parts:
            errors[label] = error
        if error > (limit := limit_of(label)) or error == math.inf:
            beyond.append(Difference(label, error, limit, _words(got[label], want[label], error, limit)))
    return sorted(beyond, key=lambda difference: -difference.error), errors


def exact_differences(got: Values, want: Values) -> list[Difference]:
    """For an edit that changes no arithmetic: only the order of a sum may differ, and so its rounding."""

    def limit_of(label: str) -> float:
        return Tolerance().relative(want[label].dtype or torch.int64)

    # A gradient that should be zero is pure rounding error, so it is judged by the size of the others.
    gradients = [label for label in want if label.startswith("the gradient of")]
    floors = dict.fromkeys(gradients, 0.1 * typical_size(want[label] for label in gradients))
    found = differences(got, want, limit_of, floors=floors)[0]
    for label, theirs in want.items():
        if (ours := got.get(label, theirs)).dtype != theirs.dtype and ours.dtype and theirs.dtype:
            words = f"is {dtype_name(ours.dtype)} instead of {dtype_name(theirs.dtype)}"
            found.insert(0, Difference(label, math.inf, 0, words))
        elif ours.requires_grad != theirs.requires_grad:
            found.append(Difference(label, math.inf, 0, "requires a gradient on one side only"))
    return found
