"""The dispatcher: watching operators and reading their schemas."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from labkit.internals.base import Unavailable, private
from labkit.internals.dynamo import hide_from_dynamo

try:
    with private("Tracing operators"):
        from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
except Unavailable as error:
    _reason = str(error)

    class DispatchMode:  # type: ignore[no-redef]
        """Fails when used and not when subclassed, so that whatever traces nothing still works."""

        def __init__(self) -> None:
            raise Unavailable(_reason)


__all__ = ["DispatchMode", "OperatorCounter", "TooManyOperators", "op_name", "written_tensors"]


class TooManyOperators(BaseException):
    """Ends a call from inside. It is no Exception, so that the call does not catch it."""


class OperatorCounter(DispatchMode):
    """Raises `TooManyOperators` past `limit`. Compiled code stays compiled."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's way imports the compiler, which takes seconds. `hide_from_dynamo` does not

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.left = limit
        hide_from_dynamo(self.__torch_dispatch__.__code__)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.left -= 1
        if self.left == -1:  # only once: clean-up code may run operators too
            raise TooManyOperators
        return op(*args, **(kwargs or {}))


def op_name(op: Any) -> str:
    """The name without its overload: `aten.add_` for `aten.add_.Tensor`."""
    return str(getattr(op, "overloadpacket", op))


@functools.cache
def _written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    arguments = op._schema.arguments if hasattr(op, "_schema") else ()
    return tuple((i, a.name) for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write)


def written_tensors(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> list[Tensor]:
    """The arguments that the operator's schema declares it writes to."""
    written: list[Tensor] = []
    for index, name in _written_arguments(op):
        value = args[index] if index < len(args) else (kwargs or {}).get(name)
        written += [
            t for t in (value if isinstance(value, list | tuple) else [value]) if isinstance(t, Tensor)
        ]
    return written
