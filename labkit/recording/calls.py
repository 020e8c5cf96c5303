"""What the model was given in its first calls from each line: padding, and sequences of tokens.

No value is kept, only shares and digests.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from labkit.core.frames import Line
from labkit.internals.tensors import has_plain_memory, plainly
from labkit.recording.data import ModelCall, Padding, Tokens

CALLS_OF_A_LINE, MOST_LINES = 12, 40
MOST_ELEMENTS = 2**21  # a larger input would take too long to look through
SHORTEST_ROW = 8

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _values(value: Any) -> np.ndarray | None:
    if type(value) is not torch.Tensor or not has_plain_memory(value) or value.is_complex():
        return None
    if not (1 <= value.dim() <= 3 and 0 < value.numel() <= MOST_ELEMENTS):
        return None
    return (value.detach() != 0 if value.is_floating_point() else value).cpu().numpy()


def _filler(name: str, values: np.ndarray) -> np.ndarray | None:
    """Which positions of a batch of rows could be padding."""
    if values.ndim == 3 and values.dtype == bool:  # a vector at each position, which is zero in padding
        return np.asarray(~values.any(axis=2))
    if values.ndim != 2:
        return None
    if name.endswith("padding_mask"):  # torch's own masks mark the padding, and transformers' mark the rest
        return values != 0
    if re.search("attention_mask|input_mask", name):
        return values == 0
    if values.dtype == bool or re.search("label|target|mask|type|position|segment", name):
        return None
    edges = Counter([*values[:, -2:].flat, *values[:, :2].flat])
    return values == edges.most_common(1)[0][0]


def padding_in(name: str, values: np.ndarray) -> Padding | None:
    """Padding is a run of filler at either end of a row that holds something else too."""
    filler = _filler(name, values)
    if filler is None or filler.shape[1] < SHORTEST_ROW or filler.all(axis=1).any():
        return None
    runs = max(np.argmin(filler, axis=1), np.argmin(filler[:, ::-1], axis=1), key=np.sum)
    length = filler.shape[1]
    if runs.sum() < 0.9 * filler.sum():  # it is common inside the rows too, as an image's background is
        return None
    return Padding(name, values.shape, float(runs.mean()) / length, int(runs.min()) / length)


def tokens_in(values: np.ndarray) -> Tokens | None:
    if values.dtype.kind not in "iu" or values.ndim > 2:
        return None
    row = tuple((values.ravel() if 1 in values.shape or values.ndim == 1 else values[0]).tolist())
    return Tokens(len(row), hash(row), hash(row[1:]), hash(row[:-1])) if len(set(row)) > 1 else None


def _named_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A mask comes first, since it says for certain what is padding."""
    named = {f"argument {number}": value for number, value in enumerate(args, 1)} | kwargs
    for batch in [value for value in args if type(value) is dict]:
        named |= {str(key): value for key, value in batch.items()}
    return dict(sorted(named.items(), key=lambda item: "mask" not in item[0]))


class Calls:
    def __init__(self) -> None:
        self.kept: list[ModelCall] = []
        self._numbers, self._looks = Counter[Line](), Counter[Line]()

    def hear(self, module: nn.Module, line: Line, arguments: Callable[[], Arguments], may_look: bool) -> None:
        """A look runs operators, so none is taken while the profiler records."""
        if line not in self._numbers and len(self._numbers) >= MOST_LINES:
            return
        self._numbers[line] += 1
        if self._looks[line] >= CALLS_OF_A_LINE or not (may_look or self._numbers[line] == 1):
            return
        self._looks[line] += may_look
        with plainly():
            inputs = {name: _values(v) for name, v in _named_inputs(*arguments()).items() if may_look}
        arrays = {name: values for name, values in inputs.items() if values is not None}
        paddings = (padding_in(name, values) for name, values in arrays.items())
        sequences = (tokens_in(values) for name, values in arrays.items() if not re.search("mask|pos", name))
        self.kept.append(
            ModelCall(
                line,
                self._numbers[line],
                torch.is_grad_enabled() and any(p.requires_grad for p in nn.Module.parameters(module)),
                module.training,
                any(kind.__module__.startswith("transformers.") for kind in type(module).__mro__),
                next(filter(None, paddings), None),
                next(filter(None, sequences), None),
            )
        )
