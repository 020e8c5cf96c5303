"""Do two values agree, up to the rounding that their precision allows?"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Number
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.core.objects import slots_of
from labkit.core.trees import children, leaves_in, step_into
from labkit.core.values import dense

# Loose enough for sums taken in another order, which fusion and threads both cause.
_RTOL = {torch.float64: 1e-8, torch.complex128: 1e-8, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_FLOAT32_RTOL, _TF32_RTOL, _FLOAT8_RTOL = 1e-4, 5e-3, 0.25
_CHUNK = 2**20  # elements compared at once, which bounds the temporaries
_SUMMARY = 8192


@dataclass(frozen=True)
class Tolerance:
    """`rtol` and `atol` default to what suits the dtype. No value counts as smaller than `least_scale`."""

    rtol: float | None = None
    atol: float | None = None
    least_scale: float = 0.0
    tf32: bool = False  # float32 operands were rounded to TF32 on the way
    nan_agrees: bool = False
    measure_only: bool = False  # values may differ by any amount, and only NaN or another form is a problem

    def relative(self, dtype: torch.dtype) -> float:
        if self.rtol is not None:
            return self.rtol
        if not (dtype.is_floating_point or dtype.is_complex):
            return 0.0
        if dtype.itemsize == 1:
            return _FLOAT8_RTOL
        return _RTOL.get(dtype, _TF32_RTOL if self.tf32 else _FLOAT32_RTOL)


@dataclass
class Agreement:
    """`compared` counts the tensors, numbers and strings that were looked at, so 0 proves nothing."""

    problem: str | None = None
    compared: int = 0
    error: float = 0.0  # the largest ‖got - want‖ / ‖want‖ of any tensor or number


def _fits_float32(value: Any) -> bool:
    return isinstance(value, float) and abs(value) < 1e38 and float(np.float32(value)) == value


def _came_from_float32(got: Any, want: Any) -> bool:
    """`.item()` widens a float32 exactly, while the result of float64 arithmetic has more digits."""
    fitting = [value for value in (got, want) if _fits_float32(value)]
    # A count or a round number such as 0.5 fits too, and tells nothing.
    counts = [value for value in fitting if value.is_integer() and abs(value) < 2**20]
    return any(math.frexp(value)[0] * 2**12 % 1 for value in fitting if value not in counts)


def _typical(values: Tensor) -> float:
    """The mean magnitude, unless a few huge values set it, as the -1e9 of a mask would."""
    sizes = values.abs().double()
    usual = float(sizes[sizes > 0].median()) if sizes.any() else 0.0
    return min(float(sizes.mean()), 1000 * usual)


def as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, np.ndarray | Number | np.bool_):
        array = np.array(value, order="C")
        return torch.from_numpy(array) if array.dtype.kind in "biufc" else None
    return dense(value) if isinstance(value, Tensor) else None


def _chunks(t: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    return (chunk.cpu().to(dtype) for chunk in t.reshape(-1).split(_CHUNK))


def _compare_tensors(got: Tensor, want: Tensor, rtol: float, allowed: Tolerance) -> tuple[str | None, float]:
    dtypes = [torch.float32 if t.is_floating_point() and t.itemsize < 4 else t.dtype for t in (got, want)]
    common = torch.promote_types(*dtypes)
    if rtol or allowed.atol:
        common = torch.promote_types(common, torch.float32)
    problem, apart, size = None, 0.0, 0.0
    for ours, theirs in zip(_chunks(got, common), _chunks(want, common), strict=True):
        if not allowed.nan_agrees and ours.isnan().any():
            return "contains NaN", math.nan
        finite = theirs.nan_to_num(0, 0, 0) + 0.0
        size = math.hypot(size, float(finite.norm()))
        if torch.equal(ours, theirs):
            continue
        apart = math.hypot(apart, float((ours + 0.0 - (theirs + 0.0)).nan_to_num(0, math.inf).norm()))
        # An element near zero is what is left of larger terms, and carries their rounding error.
        typical = max(_typical(finite), allowed.least_scale)
        slack = rtol * typical if allowed.atol is None else allowed.atol
        wrong = ~torch.isclose(ours, theirs, rtol, slack, allowed.nan_agrees)
        if problem is None and not allowed.measure_only and wrong.any():
            problem = f"has {ours[wrong][0].item():.6g} where {theirs[wrong][0].item():.6g} is expected"
    return problem, apart / size if size else math.inf if apart else 0.0


def summary(t: Tensor) -> Any:
    """Stands in for a tensor in a comparison, so that a model's weights need not be copied whole.

    A small tensor is copied. Of a large one there are evenly spaced elements, and the sums of blocks that
    cover all of it.
    """
    t = dense(t)
    if t.is_meta or t.numel() <= 2 * _SUMMARY:
        return t if t.is_meta else t.to("cpu", copy=True)
    flat, block = t.reshape(-1), t.numel() // _SUMMARY
    wide = flat.float() if t.is_floating_point() and t.itemsize == 1 else flat  # float8 has no sum
    sums = [wide[: block * _SUMMARY].view(_SUMMARY, block).sum(1), wide[block * _SUMMARY :].sum()[None]]
    return {"sample": flat[::block].to("cpu", copy=True), "sums": torch.cat(sums).cpu()}


@dataclass(eq=False)
class _Kept:
    """A container or an object, with its parts as they were when it was `frozen`."""

    original: Any
    parts: dict[Any, Any]


def parts_of(obj: Any) -> dict[Any, Any] | None:
    """The children of a container, or an object's attributes, unless its own `==` can tell more.

    That of an object which holds tensors cannot: it gives a tensor, or raises, and allows for no rounding.
    """
    if isinstance(obj, _Kept):
        return obj.parts
    if (held := children(obj)) is not None or isinstance(obj, Mapping):
        return dict(obj) if held is None else held
    if isinstance(obj, deque):
        return dict(enumerate(obj))
    slots = {slot.__name__: getattr(obj, slot.__name__, None) for slot in slots_of(type(obj))}
    if isinstance(obj, Tensor | np.ndarray) or not (slots or hasattr(obj, "__dict__")):
        return None
    attributes = getattr(obj, "__dict__", {}) | slots
    holds_arrays = any(isinstance(leaf, Tensor | np.ndarray) for leaf in leaves_in(attributes))
    return attributes if holds_arrays or type(obj).__eq__ is object.__eq__ else None


def is_data(obj: Any) -> bool:
    """Unlike a function, a module or an optimizer, which a result only refers to."""
    return not (callable(obj) or isinstance(obj, ModuleType | torch.optim.Optimizer))


def arrays_in(result: Any) -> list[Tensor | np.ndarray]:
    """The tensors and arrays, also those in the attributes of an object."""
    found, pending, seen = [], [result], set()
    for item in pending:
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Tensor | np.ndarray):
            found.append(item)
        elif is_data(item):
            pending += (parts_of(item) or {}).values()
    return found


def frozen(value: Any) -> Any:
    """Stands for `value` in `agreement`, and stays as it is when a later call writes to the same memory."""
    twins: dict[int, tuple[Any, Any]] = {}
    unfilled: list[_Kept] = []

    def twin_of(obj: Any) -> Any:
        if id(obj) not in twins:
            if isinstance(obj, Tensor | np.ndarray):
                twins[id(obj)] = obj, obj.detach().clone() if isinstance(obj, Tensor) else obj.copy()
            elif is_data(obj) and (parts := parts_of(obj)) is not None:
                unfilled.append(_Kept(obj, parts))
                twins[id(obj)] = obj, unfilled[-1]
            else:
                return obj
        return twins[id(obj)][1]

    root = twin_of(value)
    for kept in unfilled:
        kept.parts = {key: twin_of(part) for key, part in kept.parts.items()}
    return root


def _are_equal(got: Any, want: Any) -> bool | None:
    """None if their `==` gives no single answer, as when it compares tensors that lie deep inside them."""
    try:
        equal = got == want
        return bool(equal.all() if isinstance(equal, Tensor) else np.all(equal))
    except (RuntimeError, ValueError):
        return None


def agreement(got: Any, want: Any, allowed: Tolerance, path: str = "the result") -> Agreement:
    """Walk two nested values side by side, as far as the first place where they disagree."""
    found, pending, seen = Agreement(), [(got, want, path)], set()
    while pending and not found.problem:
        got, want, path = pending.pop()
        ours, theirs, problem = as_tensor(got), as_tensor(want), None
        new, old = (side.original if isinstance(side, _Kept) else side for side in (got, want))
        if ours is not None and theirs is not None:
            if ours.shape != theirs.shape:
                problem = f"has shape {list(ours.shape)} instead of {list(theirs.shape)}"
            elif ours.numel() and not (ours.is_meta or theirs.is_meta):
                dtypes = [ours.dtype, theirs.dtype, *[torch.float32] * _came_from_float32(got, want)]
                problem, error = _compare_tensors(ours, theirs, max(map(allowed.relative, dtypes)), allowed)
                found.compared, found.error = found.compared + 1, max(found.error, error)
        elif (got is want and children(got) is None) or (id(got), id(want)) in seen:
            found.compared += isinstance(got, str | bytes)  # any other object proves nothing against itself
        elif type(new) is not type(old) and None in (children(new), children(old)):
            problem = f"is a {type(new).__name__} instead of a {type(old).__name__}"
        elif (mine := parts_of(got)) is not None and (wanted := parts_of(want)) is not None:
            seen.add((id(got), id(want)))
            if mine.keys() != wanted.keys():
                problem = f"holds {list(mine)[:8]} instead of {list(wanted)[:8]}"
            else:
                pending += [(mine[k], wanted[k], path[:200] + step_into(old, k)) for k in reversed(wanted)]
        elif (equal := _are_equal(new, old)) is None:
            problem = f"is a {type(new).__name__}, whose `==` gives no single answer"
        else:
            found.compared += 1
            problem = None if equal else f"is {new!r:.60} instead of {old!r:.60}"
        found.problem = problem and f"{path} {problem}"
    return found


def difference(
    got: Any, want: Any, rtol: float | None = None, atol: float | None = None, path: str = "the result"
) -> str | None:
    """Where and how `got` departs from `want`, in words, or None if it does not. NaN never agrees."""
    return agreement(got, want, Tolerance(rtol, atol), path).problem
