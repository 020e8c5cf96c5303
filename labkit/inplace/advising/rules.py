"""When an operand may be overwritten with the result.

The rule is that its memory is dead: the call allocated it, autograd did not save it, nothing touches it
afterwards, and nothing holds it when the call ends. The same must be true of whatever it would share memory
with if a dropout or a `contiguous` did not copy. An edit then only hands dead memory to the result, so edits
cannot harm each other, except through strides, which the rehearsal checks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from labkit.core.trees import describe, tensor_bytes
from labkit.inplace.advising.records import Hazard, Operand, Run
from labkit.internals.advising import is_restricted_view, is_transformed
from labkit.internals.tensors import base, storage_key


def is_ordinary(t: Tensor, *, or_subclass: bool = False) -> bool:
    """Whether `t` is a plain window on one storage. `or_subclass` admits subclasses that are no wrappers."""
    if t.layout != torch.strided or t.is_nested or t.is_quantized or is_transformed(t):
        return False
    plain = type(t) in (Tensor, nn.Parameter)
    return plain or (or_subclass and type(t).__torch_dispatch__ is Tensor.__torch_dispatch__)


def _is_dense(t: Tensor) -> bool:
    expected = 1
    for stride, size in sorted(zip(t.stride(), t.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def stride_change(t: Tensor, result: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    if not (is_ordinary(t) and is_ordinary(result)) or t.shape != result.shape:
        return None
    differs = any(
        size > 1 and a != b for size, a, b in zip(t.shape, result.stride(), t.stride(), strict=True)
    )
    return (result.stride(), t.stride()) if differs else None


def _autograd_objection(t: Tensor, result: Tensor) -> str | None:
    root = base(t)
    root = t if root is None else root
    if t.is_inference() and not torch.is_inference_mode_enabled():
        return "is an inference tensor, which is read-only outside inference_mode"
    if root.is_leaf and root.requires_grad or t.is_leaf and t.requires_grad:
        return "is a leaf that requires grad, or a view of one"
    if (t.requires_grad or root.requires_grad) and not result.requires_grad:
        return "requires grad, and the result must not"
    if result.requires_grad and is_restricted_view(t):
        return "is a view that autograd forbids writing to (from split, no_grad or a custom Function)"
    return None


def misfit(t: Tensor, arguments: Sequence[Any], result: Tensor) -> Hazard | None:
    """Why `t` could not hold `result`, whatever happens to it later."""
    others = [a for a in arguments if isinstance(a, Tensor) and a is not t]
    if not all(map(is_ordinary, [t, result, *others])) or t.is_conj() or t.is_neg():
        return Hazard("opaque", "is, or meets, a sparse, batched or subclassed tensor")
    if not all(
        a is None or isinstance(a, Tensor | int | float | complex | str | np.number) for a in arguments
    ):
        return Hazard("opaque", "meets an operand that is neither a tensor nor a number")
    if t.shape != result.shape:
        return Hazard("broadcast", f"is too small: broadcasting makes {describe(result)} of {describe(t)}")
    if t.dtype != result.dtype or t.device != result.device:
        what = "dtype" if t.dtype != result.dtype else "device"
        return Hazard("dtype", f"has the wrong {what}: it is {describe(t)} and the result {describe(result)}")
    if t.numel() == 0:
        return Hazard("form", "is empty, so there is nothing to save")
    if any(size > 1 and stride == 0 for size, stride in zip(t.shape, t.stride(), strict=True)):
        return Hazard("overlap", "is expanded, so its elements have overlapping memory")
    if any(storage_key(other) == storage_key(t) for other in others):
        return Hazard("overlap", "and another operand have overlapping memory")
    if tensor_bytes(t) < t.untyped_storage().nbytes():
        return Hazard("alias", "is part of a larger tensor, which the result would keep as a live alias")
    if not _is_dense(t):
        return Hazard("overlap", "has elements with overlapping memory")
    if vars(t):
        return Hazard("opaque", "carries Python attributes, which the result would inherit")
    objection = _autograd_objection(t, result)
    return Hazard("autograd", objection) if objection else None


def hazard(run: Run, operand: Operand) -> Hazard | None:
    """The first reason why this run must not overwrite `operand`."""
    memory = operand.memory
    if known := memory.owner or operand.misfit or memory.saved or memory.hidden:
        return known
    if use := memory.first_use_after(run.tick):
        if use.tensor_id == operand.tensor_id:
            return Hazard("read", "is read later at {line}", use.line)
        return Hazard("alias", "has a live alias, which is used later at {line}", use.line)
    if memory.survives:
        return Hazard("escapes", "escapes the call: it, or an alias of it, is returned or stored")
    for twin in memory.possible_aliases():
        other = twin.memory
        is_an_operand = any(each and each.memory is other for each in run.operands)
        if (
            other.owner
            or other.saved
            or other.hidden
            or other.survives
            or is_an_operand
            or other.first_use_after(run.tick)
        ):
            whose = (
                other.owner.text.removeprefix("is ")
                if other.owner and other.owner.kind in ("caller", "parameter")
                else "a tensor that is still needed"
            )
            text = f"may share memory with {whose}: `{twin.operator}` at {{line}} does not always copy"
            return Hazard("alias", text, twin.line)
    return run.result.reshaped
