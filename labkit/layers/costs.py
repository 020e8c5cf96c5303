"""FLOPs and bytes of one kernel, from the shapes of its arguments.

`FlopCounterMode` is not used because it watches through a dispatch mode, under which compiled code runs
eagerly and composite operators take other paths. It also counts neither fused attention nor recurrent
layers on a CPU. The tests check these formulas against it where it has one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from labkit.internals.kernels import TensorSpec, schema_of

# Position of the left factor. The right factor follows it.
PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), 0),
    **dict.fromkeys(("addmm", "_addmm_activation", "baddbmm", "addbmm", "addmv"), 1),
}
# Pointwise operators that are about one instruction an element.
CHEAP = frozenset(
    "add sub rsub mul div neg abs sign sgn reciprocal sqrt rsqrt square relu relu6 leaky_relu hardtanh "  # noqa: SIM905
    "threshold clamp clamp_min clamp_max clip maximum minimum where masked_fill addcmul addcdiv lerp eq ne "
    "lt le gt ge floor ceil round trunc isnan logical_and logical_or logical_not bitwise_and bitwise_or "
    "bitwise_xor bitwise_not threshold_backward sigmoid_backward tanh_backward".split()
)
# FLOPs for each element of the largest operand.
PER_ELEMENT = {
    **dict.fromkeys(("sum", "mean", "amax", "amin", "prod"), 1),
    **dict.fromkeys(("linalg_vector_norm", "_transform_bias_rescale_qkv"), 2),
    **dict.fromkeys(("mse_loss", "mse_loss_backward"), 3),
}
# The same, where exponentials, branches or scalar code can cost far more than the count suggests.
PER_ELEMENT_AT_LEAST = {
    **dict.fromkeys(("max", "min", "argmax", "argmin", "all", "any", "cumsum"), 1),
    **dict.fromkeys(("max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d"), 1),
    **dict.fromkeys(("max_pool2d_with_indices_backward", "avg_pool2d_backward"), 1),
    **dict.fromkeys(("var", "std", "var_mean", "_softmax_backward_data", "_log_softmax_backward_data"), 3),
    **dict.fromkeys(("_softmax", "_log_softmax", "_masked_softmax", "_thnn_fused_lstm_cell"), 4),
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm"), 2),
    **dict.fromkeys(("native_layer_norm", "native_group_norm"), 5),
    **dict.fromkeys(("native_layer_norm_backward", "native_group_norm_backward"), 8),
    **dict.fromkeys(("native_batch_norm_backward", "cudnn_batch_norm_backward"), 8),
}
OVERWRITE = frozenset(("copy", "fill", "zero", "arange", "scalar_tensor"))
RANDOM = frozenset(("uniform", "normal", "bernoulli", "random", "exponential"))
GATHER = frozenset(("index", "index_select", "gather", "take", "nll_loss_forward"))
SCATTER = frozenset(("_index_put_impl", "index_add", "index_copy", "scatter", "scatter_add"))
MOVE = frozenset(("cat", "flip", "roll", "tril", "triu", "nll_loss_backward", "embedding_dense_backward"))


@dataclass(frozen=True)
class KernelCall:
    name: str  # without "aten::" and without the underscore of an in-place form
    in_place: bool
    tensors: list[list[TensorSpec]]
    options: dict[str, Any]
    result_bytes: int

    def tensor(self, position: int) -> TensorSpec:
        return self.tensors[position][0]

    @functools.cached_property
    def operands(self) -> list[TensorSpec]:
        return [operand for argument in self.tensors for operand in argument]


@dataclass(frozen=True)
class Cost:
    flops: int
    nbytes: int
    exact: bool = True  # False if the FLOPs are only a lower bound
    counted: bool = True  # False if there is no formula for the FLOPs


def _product(call: KernelCall) -> int:
    left, right = call.tensor(PRODUCTS[call.name]), call.tensor(PRODUCTS[call.name] + 1)
    return 2 * left.numel * (right.shape[-1] if len(right.shape) > 1 else 1)


def _convolution(call: KernelCall) -> int:
    image, weight = call.tensor(0), call.tensor(1)
    sizes = image.shape[2:]
    if not call.options["transposed"]:
        stride, padding, dilation = (
            call.options[key] * len(sizes) for key in ("stride", "padding", "dilation")
        )
        sizes = tuple(
            (size + 2 * padding[i] - dilation[i] * (weight.shape[2 + i] - 1) - 1) // stride[i] + 1
            for i, size in enumerate(sizes)
        )
    return 2 * image.shape[0] * math.prod(sizes) * weight.numel


def _convolution_backward(call: KernelCall) -> int:
    positions = call.tensor(1 if call.options["transposed"] else 0).shape
    forward = 2 * positions[0] * math.prod(positions[2:]) * call.tensor(2).numel
    return forward * sum(call.options["output_mask"][:2])


def _attention(call: KernelCall) -> int:
    backward = call.name.endswith("backward")
    query, key, value = (call.tensor(backward + i) for i in range(3))
    width, value_width = query.shape[-1], value.shape[-1]
    # Backward computes the scores again, and then four products.
    per_score = 3 * width + 2 * value_width if backward else width + value_width
    flops = 2 * math.prod(query.shape[:-1]) * key.shape[-2] * per_score
    return flops // 2 if call.options.get("is_causal") else flops


def _recurrent(call: KernelCall) -> int:
    """Every weight matrix meets every time step of every sequence once, and twice on the way back."""
    weights = call.tensors[1] if "cudnn" in call.name else [call.tensor(1), call.tensor(2)]
    flops = 2 * math.prod(call.tensor(0).shape[:-1]) * sum(w.numel for w in weights if len(w.shape) == 2)
    return 2 * flops if call.name.endswith("backward") else flops


def _elements(call: KernelCall) -> int:
    """The size of the broadcast result."""
    shapes = [operand.shape[::-1] for operand in call.operands]
    rank = max(map(len, shapes), default=0)
    return math.prod(max(shape[i] for shape in shapes if i < len(shape)) for i in range(rank))


def _largest(call: KernelCall) -> int:
    return max((operand.numel for operand in call.operands), default=0)


def base_name(name: str) -> str:
    return name.removeprefix("aten::").removesuffix("_")


def is_matrix_work(name: str) -> bool:
    """Whether the kernel is made of matrix products, whose speed in each dtype `ceilings` measures."""
    return base_name(name) in PRODUCTS or any(word in name for word in ("convolution", "attention", "rnn"))


@functools.cache
def flop_formula(name: str) -> tuple[Callable[[KernelCall], int], bool] | None:
    """The formula for the operator that the profiler calls `name`, and whether it is exact."""
    short = base_name(name)
    if not name.startswith("aten::") or short == "clone":  # tagged pointwise, but its `copy_` does the work
        return None
    if short in PRODUCTS:
        return _product, True
    if short in ("convolution", "_convolution"):
        return _convolution, True
    if short == "convolution_backward":
        return _convolution_backward, True
    if short.startswith(tuple(f"_scaled_dot_product_{kind}" for kind in ("flash", "efficient", "cudnn"))):
        return _attention, True
    if short.removesuffix("_backward") in ("mkldnn_rnn_layer", "_cudnn_rnn"):
        return _recurrent, True
    if short in OVERWRITE | GATHER | SCATTER | MOVE:
        return (lambda call: 0), True
    if short in RANDOM:
        return _largest, False
    if each := PER_ELEMENT.get(short) or PER_ELEMENT_AT_LEAST.get(short):
        return (lambda call: each * _largest(call)), short in PER_ELEMENT
    if short in CHEAP or schema_of(f"aten::{short}").pointwise:
        return _elements, short in CHEAP
    return None


def _bytes(call: KernelCall) -> int:
    """The least traffic: each operand is read once, and each result is written once."""
    has_out = not call.in_place and not call.result_bytes  # which is written, even if it is read too
    sizes = [operand.nbytes for operand in call.operands if has_out or not operand.is_repeat]
    if call.name in GATHER:
        return 2 * call.result_bytes + sum(sizes[1:])
    if call.name in SCATTER and call.in_place:
        return 2 * sum(sizes[1:])
    updated = call.in_place and call.name not in OVERWRITE | RANDOM
    return sum(sizes) + call.result_bytes + (sizes[0] if updated and sizes else 0)


def cost_of(name: str, tensors: list[list[TensorSpec]], values: list[Any], result_bytes: int) -> Cost:
    options = dict(zip(schema_of(name).arguments, values, strict=False))
    call = KernelCall(base_name(name), name.endswith("_"), tensors, options, max(0, result_bytes))
    unknown = Cost(0, _bytes(call), exact=False, counted=False)
    formula = flop_formula(name)
    sparse = any(len(operand.strides) != len(operand.shape) for operand in call.operands)
    if formula is None or sparse:
        return unknown
    try:
        return Cost(formula[0](call), unknown.nbytes, exact=formula[1])
    except (LookupError, TypeError):  # the profiler records no shape for nested and quantized tensors
        return unknown
