"""What `advise` has to know about autograd's bookkeeping and about compiled regions."""

from __future__ import annotations

import os
from types import CodeType

import torch
from torch import Tensor

from labkit.internals.base import private

_TORCH = os.path.dirname(torch.__file__)
_EVAL_FRAME = os.path.join(_TORCH, "_dynamo", "eval_frame.py")
_CHECKPOINT = os.path.join(_TORCH, "utils", "checkpoint.py")
_RELAYS = frozenset(
    os.path.join(_TORCH, *name.split("/"))
    for name in ("overrides.py", "_tensor.py", "_jit_internal.py", "nn/functional.py", "utils/_device.py")
)


def is_restricted_view(t: Tensor) -> bool:
    """Whether `t` is a view from `chunk`, `no_grad` or a custom Function, which must not be written."""
    with private("advise"):
        autograd = torch._C._autograd
        return t._is_view() and autograd._get_creation_meta(t) != autograd.CreationMeta.DEFAULT


def is_transformed(t: Tensor) -> bool:
    """Whether `t` is a wrapper made by `vmap` or another `torch.func` transform."""
    with private("advise"):
        return torch._C._functorch.is_functorch_wrapped_tensor(t)


def is_relay(code: CodeType) -> bool:
    """Whether torch's function only passes a call on, as `F.relu` and `Tensor.__pow__` do."""
    return code.co_filename in _RELAYS


def is_compile_wrapper(code: CodeType) -> bool:
    return code.co_name == "compile_wrapper" and code.co_filename == _EVAL_FRAME


def is_checkpoint(code: CodeType) -> bool:
    return code.co_filename == _CHECKPOINT
