"""Fake tensors, which have a shape, a dtype and a device, and no memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any, NoReturn

import torch
from torch import Tensor

from labkit.core.trees import describe, tensors_in
from labkit.internals.base import private, replaced
from labkit.internals.dispatch import DispatchMode
from labkit.internals.dynamo import hide_from_dynamo
from labkit.internals.tensors import blocks_of, plainly, storage_key

# Torch keeps the values of a small tensor that is made from Python's numbers. We add `linspace`, from which
# many vision models read a dropout rate for each layer.
MOST_KNOWN_VALUES = 256

_RECURRENT_LIBRARIES = {"aten::mkldnn_rnn_layer": "mkldnn", "aten::_cudnn_rnn": "cudnn"}

#: Hears of an operator's name, and of the tensors for which a real run would have allocated memory.
Listener = Callable[[str, list[Tensor]], None]


class CannotFake(BaseException):
    """Its message follows the line that ran. It is no Exception, so that no library catches it."""


def _needs_values(operator: str) -> CannotFake:
    return CannotFake(
        f"needs the values in a tensor ({operator}), and in a forecast tensors have only shapes. If the line "
        "only logs, leave it out. If it chooses a branch or a size, write the largest case in its place. If "
        "it loads data, make one batch with `torch.randn` in its place."
    )


def _require_known_size(op: Any, args: Any) -> None:
    """These keep a large workspace for backward, and their fake versions give it no size."""
    library = _RECURRENT_LIBRARIES.get(op.name())
    if library and args[[argument.name for argument in op._schema.arguments].index("train")]:
        raise CannotFake(
            f"trains a recurrent layer with {library}, which alone knows how much it keeps for backward. To "
            "forecast PyTorch's own version, run the layer under "
            f"`torch.backends.{library}.flags(enabled=False)`."
        )


class _Faking(DispatchMode):
    """Stands in front of torch's own mode for fake tensors."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `hide_from_dynamo` does it, at no cost for each call

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        with private("forecast"):
            from torch._subclasses import fake_tensor
            from torch.utils._pytree import tree_map_only

            # A fallback would run an operator that has no fake version on real tensors of the full size.
            self.fake_mode = fake_tensor.FakeTensorMode(
                allow_non_fake_inputs=True, allow_fallback_kernels=False
            )
            self._unsupported = fake_tensor.UnsupportedOperatorException
            self.kind, self._map = fake_tensor.FakeTensor, tree_map_only
            self._of_values = (
                fake_tensor.DataDependentOutputException,
                fake_tensor.DynamicOutputShapeException,
            )
        self._listener, self._asks_device = listener, torch.ops.prim.device.default
        hide_from_dynamo(self.__torch_dispatch__.__code__)

    def _twin(self, t: Tensor) -> Tensor:
        """Left to itself, torch runs some operators on real tensors for real, in-place ones too."""
        if isinstance(t, self.kind):
            return t
        if t.requires_grad:
            raise CannotFake(
                f"uses a real tensor that requires a gradient: {describe(t)}. Make the model inside `build`, "
                "from its sizes or its config, and load no weights."
            )
        return self.fake_mode.from_tensor(t)

    def forgetting_first(self, swap: Callable[[Tensor, Tensor], None]) -> Callable[[Tensor, Tensor], None]:
        """`Module.to` swaps fake weights, which fails while torch's own table has weak references to them."""
        with private("forecast"):
            table = self.fake_mode.fake_tensor_converter.tensor_memo

        def swap_tensors(a: Tensor, b: Tensor) -> None:
            table.clear()
            swap(a, b)

        return swap_tensors

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is self._asks_device and isinstance(args[0], self.kind):  # most calls are this one
            return args[0].fake_device
        if op is torch.ops.aten.linspace.default and args[2] <= MOST_KNOWN_VALUES:
            with plainly():
                op, args, kwargs = torch.ops.aten.lift_fresh.default, (op(*args, **(kwargs or {})),), None
        given = tensors_in([args, kwargs])
        if op is not torch.ops.aten.lift_fresh.default and not all(isinstance(t, self.kind) for t in given):
            args, kwargs = self._map(Tensor, self._twin, (args, kwargs))
            given = tensors_in([args, kwargs])
        _require_known_size(op, args)
        try:
            result = op(*args, **(kwargs or {}))
        except self._of_values:
            raise _needs_values(op.name()) from None
        except self._unsupported:
            raise CannotFake(
                f"runs {op.name()}, which has no version for fake tensors. Use `footprint`."
            ) from None
        older = {storage_key(block) for t in given for block in blocks_of(t)}
        made = {storage_key(block): block for t in tensors_in(result) for block in blocks_of(t)}
        if new := [block for key, block in made.items() if key not in older]:
            self._listener(op.name().partition(".")[0], new)
        return result


def _refuse_numpy(*_: Any, **__: Any) -> NoReturn:
    raise _needs_values("numpy")


def _importing_plainly(load: Callable[..., Any]) -> Callable[..., Any]:
    """A module stays imported, so a tensor that it makes meanwhile must be a real one."""
    with private("forecast"):
        without_modes = torch._C._DisableTorchDispatch  # `plainly` would itself import a module

    def load_plainly(*args: Any) -> Any:
        with without_modes():
            return load(*args)

    return load_plainly


def _copy(t: Tensor, memo: dict[int, Any]) -> Tensor:
    """Torch's own `deepcopy` would also copy the mode that the tensor belongs to."""
    twin = t.detach().clone()
    return torch.nn.Parameter(twin, t.requires_grad) if isinstance(t, torch.nn.Parameter) else twin


@contextmanager
def fake_tensors(listener: Listener) -> Iterator[None]:
    """Inside, every new tensor is a fake one, and a real one is never written to."""
    mode = _Faking(listener)
    with ExitStack() as stack:
        with private("forecast"):
            # On a GPU, optimizers and clipping work on all tensors at once only if they know their type.
            for module in (import_module("torch.optim.optimizer"), torch.utils._foreach_utils):
                stack.enter_context(
                    replaced(module, "_foreach_supported_types", lambda was: [*was, mode.kind])
                )
            limit = torch._subclasses.fake_tensor, "CONSTANT_NUMEL_LIMIT"
        stack.enter_context(replaced(*limit, lambda _: MOST_KNOWN_VALUES))
        # This draws again until all values are in range.
        stack.enter_context(
            replaced(torch.nn.init, "_no_grad_trunc_normal_", lambda _: lambda t, *_, **__: t)
        )
        stack.enter_context(replaced(torch.utils, "swap_tensors", mode.forgetting_first))
        stack.enter_context(replaced(mode.kind, "numpy", lambda _: _refuse_numpy))
        stack.enter_context(replaced(mode.kind, "__deepcopy__", lambda _: _copy))
        stack.enter_context(
            replaced(import_module("importlib._bootstrap"), "_find_and_load", _importing_plainly)
        )
        stack.enter_context(mode.fake_mode)
        stack.enter_context(mode)
        yield
