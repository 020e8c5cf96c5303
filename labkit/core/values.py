"""Copies of nested values, and whether two values are identical."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from labkit.core.trees import children, map_leaves, tensors_in
from labkit.internals.tensors import has_plain_memory, plainly, storage_key, version

_ALIGNMENT = 64  # a copy keeps its place within a cache line, since that affects speed
INTEGERS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}  # by size in bytes


class _Intermediate(torch.autograd.Function):
    """Makes a tensor the output of a node that leads nowhere: it needs a gradient and may be overwritten."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None]:
        return None, None


def grad_of(t: Tensor) -> Tensor | None:
    """`t.grad`, without the warning that reading it gives for a tensor that keeps none."""
    return t.grad if t.is_leaf or t.retains_grad else None


def dense(t: Tensor) -> Tensor:
    """The values of a sparse, nested or quantized tensor in an ordinary one."""
    t = t.detach()
    if t.is_nested:
        return torch.cat([part.reshape(-1) for part in t.unbind()])
    return t.dequantize() if t.is_quantized else t.to_dense()


def byte_span(t: Tensor) -> tuple[int, int]:
    """Where in its storage the tensor's first byte lies, and the one after its last."""
    first = int(t.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
    return first * t.element_size(), (last + 1) * t.element_size()


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    """A view of a whole storage, with a version counter of its own."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _is_plain(t: Tensor) -> bool:
    ordinary = type(t) in (Tensor, nn.Parameter) and not (t.is_conj() or t.is_neg())
    return ordinary and has_plain_memory(t) and t.numel() > 0


def _copy_aliases(group: list[Tensor]) -> list[Tensor]:
    """Copy the part of one storage that these tensors cover, and lay the same tensors over it."""
    starts, ends = zip(*map(byte_span, group), strict=True)
    start = min(starts) // _ALIGNMENT * _ALIGNMENT
    storage = bytes_of(group[0].untyped_storage())[start : max(ends)].clone().untyped_storage()
    return [
        t.new_empty(0).set_(storage, t.storage_offset() - start // t.element_size(), t.shape, t.stride())
        for t in group
    ]


def as_intermediate(t: Tensor) -> Tensor:
    """A tensor over the same memory that requires a gradient, is no leaf, and has no other history."""
    with torch.enable_grad():
        return _Intermediate.apply(torch.empty(0, requires_grad=True), [t.detach()])


def _with_role_of(original: Tensor, twin: Tensor) -> Tensor:
    if not original.is_leaf:
        return as_intermediate(twin)
    if isinstance(original, nn.Parameter):
        twin = nn.Parameter(twin, original.requires_grad)
    vars(twin).update(vars(original) if _is_plain(original) else {})
    if original.grad is not None:
        twin.grad = original.grad.detach().clone()
    return twin.requires_grad_(original.requires_grad)


def clone_tree(obj: Any) -> Any:
    """An independent copy that behaves the same: strides, aliasing, `.grad` and leafness are kept.

    NumPy arrays are copied too. Modules and other objects are shared with the original.
    """
    originals = {id(t): t for t in tensors_in(obj)}
    twins: dict[int, Any] = {}
    groups: dict[int, list[Tensor]] = {}
    with torch.no_grad():
        for t in originals.values():
            if _is_plain(t):
                groups.setdefault(storage_key(t), []).append(t)
            else:
                twins[id(t)] = t.detach().clone()
        for group in groups.values():
            twins.update(zip(map(id, group), _copy_aliases(group), strict=True))
    twins = {key: _with_role_of(originals[key], twin) for key, twin in twins.items()}

    def clone(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and id(leaf) not in twins:
            twins[id(leaf)] = leaf.copy(order="K")
        return twins.get(id(leaf), leaf)

    return map_leaves(clone, obj)


def same_values(a: Tensor, b: Tensor) -> bool:
    """Exact equality, with NaN equal to itself."""
    if a.dtype != b.dtype or a.layout != b.layout or a.is_meta or b.is_meta:
        return a.is_meta and b.is_meta and a.shape == b.shape
    if a.layout == torch.sparse_coo:
        a, b = a.detach().coalesce(), b.detach().coalesce()
        return same_values(a.indices(), b.indices()) and same_values(a.values(), b.values())
    if not (has_plain_memory(a) and has_plain_memory(b)):
        a, b = dense(a), dense(b)
        return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
    if a.is_complex():
        a, b = torch.view_as_real(a.resolve_conj()), torch.view_as_real(b.resolve_conj())
    a, b, bits = a.resolve_neg(), b.resolve_neg(), INTEGERS[a.element_size()]
    return torch.equal(a.view(bits), b.view(bits)) or (a.element_size() > 1 and torch.equal(a, b))


def fingerprint(t: Tensor) -> object:
    """Changes when the tensor is updated, at the cost of reading a few hundred of its bytes."""
    with plainly():
        if not has_plain_memory(t) or not t.numel():
            return version(t)
        # Fused optimizers bump no version. The first byte of a number is the one that changes most easily.
        (start, end), step = byte_span(t), t.element_size() * max(1, t.numel() // 256)
        return version(t), t.data_ptr(), bytes_of(t.untyped_storage())[start:end:step].tolist()


def _same_leaf(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor):
        return same_values(a, b)
    if isinstance(a, np.ndarray):
        return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
    return isinstance(a, int | float | complex | str | bytes | np.generic | torch.dtype) and bool(a == b)


def identical(a: Any, b: Any) -> bool:
    """Whether two nested values are exactly equal. Objects that are no containers must be the very same."""
    pending, seen = [(a, b)], set()
    while pending:
        a, b = pending.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        if type(a) is not type(b):
            return False
        ours, theirs = children(a), children(b)
        if ours is None or theirs is None:
            if not _same_leaf(a, b):
                return False
        elif list(ours) != list(theirs):
            return False
        else:
            seen.add((id(a), id(b)))
            pending += zip(ours.values(), theirs.values(), strict=True)
    return True
