"""An operator's arithmetic, from the shapes that the profiler recorded.

As in torch's `FlopCounterMode`, which needs the running program, products, convolutions and attention count,
and a multiplication with its addition counts as two.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any

Shapes = list[list[int]]


def _value(argument: Any) -> Any:
    """A file has each argument as text, such as "[2, 2]" or "False". A recording has the value itself."""
    return json.loads(argument.lower()) if isinstance(argument, str) else argument


def _product(first: int, shapes: Shapes, arguments: list[Any]) -> int:
    return 2 * prod(shapes[first]) * shapes[first + 1][-1]


def _convolution(shapes: Shapes, arguments: list[Any]) -> int:
    (batch, _, *sizes), weight = shapes[:2]
    *settings, is_transposed = map(_value, arguments[3:7])
    if not is_transposed:
        strides, paddings, dilations = (values * (len(sizes) // len(values)) for values in settings)
        sizes = [
            (size + 2 * padding - dilation * (width - 1) - 1) // stride + 1
            for size, width, stride, padding, dilation in zip(
                sizes, weight[2:], strides, paddings, dilations, strict=True
            )
        ]
    return 2 * batch * prod(sizes) * prod(weight)


def _convolution_backward(shapes: Shapes, arguments: list[Any]) -> int:
    gradient, given, weight = shapes[:3]
    batch, _, *sizes = given if _value(arguments[7]) else gradient
    return 2 * batch * prod(sizes) * prod(weight) * sum(_value(arguments[10])[:2])


def _attention(shapes: Shapes, arguments: list[Any]) -> int:
    query, key, value = shapes[:3]
    return 2 * prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _attention_backward(shapes: Shapes, arguments: list[Any]) -> int:
    """It computes the scores again, and then two gradients for each product."""
    query, key, value = shapes[1:4]
    return 2 * prod(query[:-1]) * key[-2] * (3 * query[-1] + 2 * value[-1])


_ATTENTION = [
    f"aten::_scaled_dot_product_{kind}"
    for kind in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
]
#: None stands for an operator that does much arithmetic, and whose shapes do not say how much.
FORMULAS: dict[str, Callable[[Shapes, list[Any]], int] | None] = {
    **dict.fromkeys(["aten::mm", "aten::bmm", "aten::_scaled_mm"], partial(_product, 0)),
    **dict.fromkeys(["aten::addmm", "aten::baddbmm", "aten::_addmm_activation"], partial(_product, 1)),
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    **dict.fromkeys(_ATTENTION, _attention),
    **dict.fromkeys([f"{name}_backward" for name in _ATTENTION], _attention_backward),
    **dict.fromkeys(["aten::_cudnn_rnn", "aten::miopen_rnn", "aten::mkldnn_rnn_layer"]),
}


def flops_of(name: str, args: Mapping[str, Any]) -> int | None:
    """The profiler's own count if it made one. None if the event does not hold what the formula needs."""
    if args.get("flops"):
        return int(args["flops"])
    if name not in FORMULAS:
        return 0
    formula, shapes = FORMULAS[name], args.get("Input Dims") or args.get("Input dims")
    if not (formula and shapes):
        return None
    try:
        return int(formula(shapes, args.get("Concrete Inputs", [])))
    except (IndexError, TypeError, ValueError, ZeroDivisionError):  # such as strides before torch 2.1
        return None
