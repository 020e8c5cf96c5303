"""The bytes that each operator of an eager call has to read and write."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from labkit.core.trees import tensors_in
from labkit.internals.dispatch import DispatchMode


@dataclass(frozen=True)
class Pass:
    """A lower bound: a library may copy its operands again inside one operator."""

    operator: str
    read: int
    written: int

    @property
    def moved(self) -> int:
        return self.read + self.written


def _distinct_bytes(tensors: list[Tensor]) -> int:
    """An expanded dimension repeats the same memory, and so does an operand that is passed twice."""
    return sum(
        t.element_size() * math.prod(size for size, step in zip(t.shape, t.stride(), strict=True) if step)
        for t in {id(t): t for t in tensors}.values()
    )


class _Recorder(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.passes: list[Pass] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        name = op.overloadpacket.__name__
        if not (op.is_view or "empty" in name or name == "_unsafe_view"):
            # These overwrite their first argument, or take only its shape and dtype.
            unread = name in ("copy_", "fill_", "zero_") or name.startswith("new_") or name.endswith("_like")
            operands = [args[unread:], [value for key, value in kwargs.items() if key != "out"]]
            read, written = _distinct_bytes(tensors_in(operands)), _distinct_bytes(tensors_in(result))
            self.passes.append(Pass(name, read, written))
        return result


def passes(fn: Callable[..., Any], *args: Any) -> list[Pass]:
    """Call `fn(*args)` once and list the operators that touch data. Views touch none."""
    with _Recorder() as recorder:
        fn(*args)
    return recorder.passes
