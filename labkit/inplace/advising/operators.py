"""What the names of torch's functions say about them."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch
from torch import Tensor

# Python's operators reach a torch function mode under several names.
_CANONICAL = {
    "__radd__": "add",
    "__rmul__": "mul",
    "__rsub__": "sub",
    "__rdiv__": "div",
    "__rtruediv__": "div",
    "__pow__": "pow",
    "__rpow__": "pow",
    "__floordiv__": "floor_divide",
    "__rfloordiv__": "floor_divide",
    "__rmod__": "remainder",
    "__invert__": "bitwise_not",
    "__eq__": "eq",
    **{f"__{side}{name}__": f"bitwise_{name}" for name in ("and", "or", "xor") for side in ("", "r")},
    "_threshold": "threshold",
}

# Pointwise, but without the tag in some releases.
_UNTAGGED = """absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh celu clip divide elu fix
floor_divide gelu hardsigmoid hardswish hardtanh leaky_relu masked_fill mish multiply negative relu6 selu
silu softplus subtract threshold true_divide"""

_NOT_ARITHMETIC = frozenset({"clone", "max", "min", "positive", "equal"})

COMMUTATIVE = frozenset({"add", "mul", "multiply", "bitwise_and", "bitwise_or", "bitwise_xor"})

# Questions whose answers an in-place operation leaves as they were.
METADATA = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "is_cuda", "is_floating_point"}
)

# These copy in one call, and in another mode or for another layout or dtype return their argument's memory.
MAY_RETURN_INPUT = re.compile(
    r"\w*dropout(\dd)?|contiguous|reshape(_as)?|flatten|ravel|to|type(_as)?|as_?tensor|asarray|cpu|cuda|xpu"
    r"|float|double|half|bfloat16|long|int|short|char|byte|bool|cfloat|cdouble|resolve_(conj|neg)|to_dense"
    r"|pin_memory|sum_to_size|conj_physical|dequantize"
)

# After these, the memory can be reached in ways that a trace does not see.
EXPORTS = frozenset(
    {"numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "data_ptr", "storage"}
    | {"untyped_storage", "share_memory_", "__reduce_ex__", "record_stream"}
)

# These tie something to a tensor's place in the graph, which an in-place operation changes.
GRAPH_TIES = frozenset({"register_hook", "retain_grad", "grad_fn"})

# These change the tensor object itself, and after an edit the operand and the result are one object.
RESHAPES = frozenset(
    {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_", "set_"}
    | {"resize_", "resize_as_", "detach_", "requires_grad_", "__set__"}
)


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    if name == "__get__":  # a property, such as `.shape`
        descriptor = func.__self__
        return getattr(getattr(descriptor, "fget", descriptor), "__name__", name)
    return _CANONICAL.get(name, name)


@functools.cache
def is_pointwise(name: str) -> bool:
    """Whether this is the out-of-place form of a pointwise operation."""
    if not name or name.endswith("_") or name in _NOT_ARITHMETIC:
        return False
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return name in _UNTAGGED.split() or any(torch.Tag.pointwise in getattr(packet, o).tags for o in overloads)


def has_inplace_method(name: str) -> bool:
    return hasattr(Tensor, name + "_")
