"""A callable with its arguments: fresh copies of them, and whether the call changed them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from labkit.core.frames import callable_name
from labkit.core.interrupts import run_interruptibly
from labkit.core.trees import leaves_in, nodes_in, tensors_in
from labkit.core.values import clone_tree, grad_of, identical
from labkit.internals.tensors import has_plain_memory, version


def require_callable(fn: object, instrument: str) -> None:
    if not callable(fn):
        raise TypeError(
            f"{instrument} needs a function or a module, and got a {type(fn).__name__}. "
            f"Pass the function and then its arguments, as in {instrument}(f, x), not the result f(x)."
        )


def require_work_done(result: Any, name: str) -> None:
    """Refuse a result that only promises the work, since measuring it would measure nothing."""
    if inspect.iscoroutine(result):
        result.close()  # or Python would warn that it was never awaited
        kind, cure = "coroutine", "asyncio.run(f(x))"
    elif inspect.isasyncgen(result):
        kind, cure = "asynchronous generator", "asyncio.run(loop_over(f(x)))"
    elif inspect.isgenerator(result) and inspect.getgeneratorstate(result) == inspect.GEN_CREATED:
        kind, cure = "generator", "list(f(x))"
    elif isinstance(result, map):
        kind, cure = "map", "list(f(x))"
    else:
        return
    raise TypeError(
        f"{name} returned a {kind} whose body never ran, so there is nothing to look at. "
        f"Pass a function that runs it, as in `lambda: {cure}`."
    )


@dataclass(frozen=True, eq=False)
class Call:
    fn: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return callable_name(self.fn)

    @property
    def arguments(self) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        return self.args, self.kwargs

    @property
    def job(self) -> Callable[[], Any]:
        """The call with no frame of labkit's around it, for a clock or a tracer."""
        return functools.partial(self.fn, *self.args, **self.kwargs)

    def run(self) -> Any:
        result = run_interruptibly(self.fn, *self.args, **self.kwargs)
        require_work_done(result, self.name)
        return result

    def named_arguments(self) -> dict[str, Any]:
        """Each argument under the name of its parameter, where the signature tells."""
        try:
            signature = inspect.signature(getattr(self.fn, "forward", self.fn))
            return dict(signature.bind(*self.args, **self.kwargs).arguments)
        except (TypeError, ValueError):  # no signature, or a wrong call that will itself complain
            return {"args": self.args, **self.kwargs}

    def copy(self) -> Call:
        """The same call on copies of its tensors, arrays and containers. Other objects are shared."""
        args, kwargs = clone_tree(self.arguments)
        return replace(self, args=args, kwargs=kwargs)

    def shared(self) -> dict[str, Any]:
        """By argument, the objects that `copy` shares: a module, say, or a transformers cache."""
        found: dict[str, list[Any]] = {}
        for name, value in self.named_arguments().items():
            for item, held in nodes_in(value):
                if held is not None:  # a subclass of a container can have attributes besides its items
                    copied = {id(child) for child in held.values()}
                    extras = [v for v in getattr(item, "__dict__", {}).values() if id(v) not in copied]
                    # A UserDict keeps its items in the attribute `data`.
                    parts = [*(v for v in extras if not identical(v, held)), type(item)]
                else:
                    parts = [] if isinstance(item, Tensor | np.ndarray) else [item]
                found.setdefault(name, []).extend(parts)
        return {name: parts[0] if len(parts) == 1 else tuple(parts) for name, parts in found.items()}

    def iterators(self) -> list[Iterator[Any]]:
        return [leaf for leaf in leaves_in(self.arguments) if isinstance(leaf, Iterator)]

    def watch(self, original: Call) -> Callable[[], bool]:
        """For a fresh copy of `original`. Call the result later to learn whether its arguments changed."""
        tensors = tensors_in(self.arguments)

        def form() -> list[tuple[Any, ...]]:
            return [(version(t), t.requires_grad, has_plain_memory(t) and t.stride()) for t in tensors]

        def values(call: Call) -> tuple[Any, ...]:
            return call.arguments, list(map(grad_of, tensors_in(call.arguments)))

        before = form()
        # A write through `.data`, NumPy or a fused kernel bumps no version, and one that does may leave
        # the values as they were.
        return lambda: form() != before or not identical(values(self), values(original))
