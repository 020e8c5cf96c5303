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
