"""Private attributes of tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from labkit.internals.base import private


def version(t: Tensor) -> int:
    """How often the tensor was written in place. Inference tensors keep no count, and give 0."""
    return 0 if t.is_inference() else t._version


def set_version(t: Tensor, number: int) -> None:
    with private("Putting tensors back"):
        torch._C._autograd._unsafe_set_version_counter((t,), (number,))


def base(t: Tensor) -> Tensor | None:
    """The tensor that `t` is a view of."""
    return t._base


def storage_key(t: Tensor) -> int:
    """Equal for tensors that share a storage, for as long as that storage lives."""
    return t.untyped_storage()._cdata if t.layout == torch.strided else t._cdata


def hook_tables(t: Tensor) -> tuple[dict[int, Any] | None, ...]:
    """The hooks on the tensor's gradient, and those after its accumulation. None until there is one."""
    return t._backward_hooks, t._post_accumulate_grad_hooks


def has_plain_memory(t: Tensor) -> bool:
    """Whether the tensor's values can be read from its storage, given its dtype and strides."""
    if t.layout != torch.strided or t.is_nested or t.is_meta or t.is_quantized or t._is_zerotensor():
        return False
    own_dispatch = type(t).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not own_dispatch and not torch._C._functorch.is_functorch_wrapped_tensor(t)


def is_fake(t: object) -> bool:
    return type(t).__name__ == "FakeTensor"


def is_imaginary(t: Tensor) -> bool:
    """Whether it has a shape and no memory, as a tensor on the meta device or a fake one has."""
    return t.is_meta or is_fake(t)


def blocks_of(t: Tensor) -> list[Tensor]:
    """The tensors whose storages hold this one's data: a sparse tensor's indices and values, say."""
    with private("footprint"):
        if (is_fake(t) and t.layout == torch.strided) or has_plain_memory(t) or t.is_quantized:
            return [t]
        if hasattr(t, "__tensor_flatten__"):  # it wraps others, as a DTensor or torchao's weights do
            inner = (getattr(t, name) for name in t.__tensor_flatten__()[0])
            return [block for part in inner if isinstance(part, Tensor) for block in blocks_of(part)]
        if t.layout == torch.sparse_coo:
            return [t._indices(), t._values()]
        if t.layout in (torch.sparse_csr, torch.sparse_bsr):
            return [t.crow_indices(), t.col_indices(), t.detach().values()]
        if t.layout in (torch.sparse_csc, torch.sparse_bsc):
            return [t.ccol_indices(), t.row_indices(), t.detach().values()]
        return [t.detach().values()] if t.is_nested else []


def packed_tensors(obj: Any) -> list[Any]:
    """New copies of what a quantized layer keeps in a library's own layout, or [] for any other object."""
    with private("footprint"):
        is_packed = type(obj) is torch.ScriptObject and "PackedParams" in obj._type().qualified_name()
    return [obj.__getstate__()] if is_packed else []


@contextmanager
def plainly() -> Iterator[None]:
    """Inside, no mode sees labkit's own operators, and no `__torch_function__` intercepts them."""
    with ExitStack() as stack:
        with private("Putting tensors back"):
            stack.enter_context(torch._C.DisableTorchFunction())
            if torch._C._len_torch_dispatch_stack():
                stack.enter_context(torch.utils._python_dispatch._disable_current_modes())
        yield


@contextmanager
def without_accumulation_hooks(leaf: Tensor) -> Iterator[None]:
    """Set aside the hooks from `register_post_accumulate_grad_hook`."""
    with private("A backward pass of labkit's own"):
        hooks = leaf._post_accumulate_grad_hooks or {}
    aside = dict(hooks)
    try:
        hooks.clear()
        yield
    finally:
        hooks.update(aside)
