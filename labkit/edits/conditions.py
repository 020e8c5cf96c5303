"""Other conditions under which an edit must hold. Dropout copies in one mode and not in the other, and
`contiguous`, `reshape` and `to` copy for one input and not for the next.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from labkit.core.call import Call
from labkit.core.devices import about
from labkit.core.trees import dtype_name, map_tensors, tensors_in
from labkit.internals.autograd import module_call_code
from labkit.internals.tensors import has_plain_memory


class Condition(NamedTuple):
    words: str  # as in "in eval mode"
    call: Call
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext


@contextmanager
def in_mode(training: bool) -> Iterator[None]:
    """Every module is in this mode, even one that the call builds or switches itself."""

    def keep(module: nn.Module, mode: bool) -> None:
        vars(module)["training"] = mode

    try:
        nn.Module.training = property(lambda module: training, keep)  # type: ignore[assignment]
        yield
    finally:
        del nn.Module.training


def note_mode(modes: set[bool], frame: FrameType) -> None:
    """Show this every frame that starts, to collect the modes of the modules that run."""
    if frame.f_code is module_call_code():
        modes.add(frame.f_locals["self"].training)


def in_other_modes(call: Call, modes: set[bool]) -> list[Condition]:
    names = {True: "in training mode", False: "in eval mode"}
    return [Condition(names[not mode], call, partial(in_mode, not mode)) for mode in sorted(modes)]


def _with_inputs(call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    twins: dict[int, Tensor] = {}

    def twin_of(t: Tensor) -> Tensor:
        if has_plain_memory(t) and not isinstance(t, nn.Parameter) and id(t) not in twins:
            twins[id(t)] = change(t.detach()).requires_grad_(t.requires_grad)
        return twins.get(id(t), t)

    args, kwargs = map_tensors(twin_of, call.arguments)
    return replace(call, args=args, kwargs=kwargs)


def _in_another_layout(t: Tensor) -> Tensor:
    """Not channels-last: on a CPU, GroupNorm's backward crashes the process on such an input."""
    return t.mT.contiguous().mT if t.dim() > 1 and t.is_contiguous() else t.contiguous()


def in_another_layout(call: Call) -> list[Condition]:
    if all(t.dim() < 2 for t in tensors_in(call.arguments) if has_plain_memory(t)):
        return []
    return [Condition("with inputs in another layout", _with_inputs(call, _in_another_layout))]


def _converted(dtype: torch.dtype, t: Tensor) -> Tensor:
    return t.to(dtype) if t.is_floating_point() else t


class Substituting(TorchFunctionMode):
    """Hands each operator `instead(t)` for each of the `held` tensors, however the code reaches them."""

    def __init__(self, held: list[Tensor], instead: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._held, self._instead = {id(t): t for t in held}, instead

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(
            lambda t: self._instead(t) if id(t) in self._held else t, (args, kwargs or {})
        )
        return func(*args, **kwargs)


@contextmanager
def _with_model_in(dtype: torch.dtype, held: list[Tensor]) -> Iterator[None]:
    """Each operator gets converted copies, so the model is never copied as a whole."""
    with torch.no_grad(), Substituting(held, lambda t: t.to(dtype)):  # autograd would keep every copy
        yield


def in_other_dtypes(call: Call, held: list[Tensor]) -> Iterator[list[Condition]]:
    """For each neighbouring dtype: the inputs alone in it, and then the `held` tensors too."""
    given = [t for t in tensors_in(call.arguments) if has_plain_memory(t) and t.is_floating_point()]
    held = [t for t in held if has_plain_memory(t) and t.is_floating_point() and t.is_leaf]
    if not (tensors := given + held):
        return
    for dtype in (torch.float64, torch.bfloat16) if tensors[0].dtype == torch.float32 else (torch.float32,):
        if dtype == torch.float64 and not about(tensors[0].device).has_float64:
            continue

        name, converted = dtype_name(dtype), _with_inputs(call, partial(_converted, dtype))
        yield [
            *[Condition(f"with inputs in {name}", converted)] * bool(given),
            *[Condition(f"with the model in {name}", converted, partial(_with_model_in, dtype, held))]
            * bool(held),
        ]
