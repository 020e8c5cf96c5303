"""Hearing of module calls, optimizer steps, operators and new profilers, in a program left as it is."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from labkit.core.frames import variables_of
from labkit.internals.base import private, replaced
from labkit.internals.dynamo import COMPILED_CALL, hide_from_dynamo, is_being_traced


class _CallListener:
    """Stands in for `Module._compiled_call_impl`, which is None and which every module call reads first.

    A global forward hook would be compiled into the model, and a hook on the model would be pickled with it.
    """

    def __init__(self, called: Callable[[nn.Module, FrameType], None]) -> None:
        self._called = called
        with private("diagnose"):
            self._reader = nn.Module._wrapped_call_impl.__code__

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> None:
        if torch.compiler.is_dynamo_compiling() or module is None:
            return
        if (frame := sys._getframe(1)).f_code is self._reader and frame.f_back is not None:
            self._called(module, frame.f_back)


def before_module_calls(called: Callable[[nn.Module, FrameType], None]) -> AbstractContextManager[None]:
    """Call `called(module, calling frame)` as each module is about to run, except inside compiled code."""
    hide_from_dynamo(_CallListener.__get__.__code__)
    return replaced(nn.Module, "_compiled_call_impl", lambda _: _CallListener(called))


#: Takes the module, what really runs it, the calling frame, and the call's arguments and keywords.
AroundCall = Callable[[nn.Module, Callable[..., Any], FrameType, tuple[Any, ...], dict[str, Any]], Any]


class _OutermostCalls:
    """Stands in for `Module._compiled_call_impl` too, and passes the calls of outermost modules on."""

    def __init__(self, around: AroundCall) -> None:
        self._around, self._thread, self._is_inside = around, threading.get_ident(), False
        with private("tune"):
            self._reader = nn.Module._wrapped_call_impl.__code__

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or self._is_inside or module is None:
            return None
        if sys._getframe(1).f_code is not self._reader or is_being_traced():
            return None
        return functools.partial(self.call, module, module._call_impl)

    def call(self, module: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or self._is_inside or threading.get_ident() != self._thread:
            return run(*args, **kwargs)
        self._is_inside = True
        try:
            return self._around(module, run, sys._getframe(1), args, kwargs)
        finally:
            self._is_inside = False


@contextmanager
def around_model_calls(around: AroundCall) -> Iterator[None]:
    """Let `around` run each module that no other module calls, on this thread and outside compiled code."""
    calls = _OutermostCalls(around)

    def wrap(compile_in_place: Any) -> Any:
        def compile_and_watch(module: nn.Module, *args: Any, **kwargs: Any) -> None:
            compile_in_place(module, *args, **kwargs)
            vars(module)[COMPILED_CALL] = functools.partial(calls.call, module, vars(module)[COMPILED_CALL])

        return compile_and_watch

    hide_from_dynamo(_OutermostCalls.__get__.__code__)
    hide_from_dynamo(_OutermostCalls.call.__code__, with_callees=False)
    with replaced(nn.Module, COMPILED_CALL, lambda _: calls), replaced(nn.Module, "compile", wrap):
        yield


def arguments_of_the_call() -> tuple[tuple[Any, ...], dict[str, Any]]:
    """For the listener of `before_module_calls`: what the module is being given."""
    frame = sys._getframe(1)
    with private("diagnose"):
        while frame.f_back and frame.f_code is not nn.Module._wrapped_call_impl.__code__:
            frame = frame.f_back
    variables = variables_of(frame)
    return variables.get("args", ()), variables.get("kwargs", {})


def hooks_of(owner: nn.Module | torch.Tensor) -> list[Any]:
    if isinstance(owner, torch.Tensor):
        return list((owner._backward_hooks or {}).values())
    tables = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return [hook for table in tables for hook in (vars(owner).get(table) or {}).values()]


@contextmanager
def after_optimizer_steps(stepped: Callable[[torch.optim.Optimizer, FrameType], None]) -> Iterator[None]:
    def hook(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            stepped(optimizer, sys._getframe(1))

    hide_from_dynamo(hook.__code__)
    with register_optimizer_step_post_hook(hook):
        yield


@contextmanager
def before_optimizer_steps(stepping: Callable[..., Any]) -> Iterator[None]:
    """`stepping` takes the optimizer and its step's arguments and keywords, and may return other ones."""

    def hook(*args: Any) -> Any:
        return None if torch.compiler.is_dynamo_compiling() else stepping(*args)

    hide_from_dynamo(hook.__code__)
    with register_optimizer_step_pre_hook(hook):
        yield


def before_new_profilers(created: Callable[[], None]) -> AbstractContextManager[None]:
    """Every public profiler of torch's makes one of these objects before it starts."""

    def wrap(initialize: Any) -> Any:
        @functools.wraps(initialize)
        def __init__(*args: Any, **kwargs: Any) -> None:
            created()
            initialize(*args, **kwargs)

        return __init__

    return replaced(torch.autograd.profiler.profile, "__init__", wrap)


@contextmanager
def before_operators(called: Callable[[FrameType], None]) -> Iterator[None]:
    """Call `called(calling frame)` before each `torch.randn`, `torch.empty` and the like on this thread."""

    def on_event(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and getattr(function, "__qualname__", "").startswith("_VariableFunctionsClass."):
            called(frame)

    hide_from_dynamo(on_event.__code__)
    before = sys.getprofile()
    try:
        sys.setprofile(on_event)
        yield
    finally:
        if sys.getprofile() is on_event:  # or the program has started cProfile
            sys.setprofile(before)


def untraced_imports() -> AbstractContextManager[None]:
    """Switch a thread's tracing off while it imports a module, which would take a third longer."""

    def wrap(find_and_load: Any) -> Any:
        def load_untraced(*args: Any) -> Any:
            tracer, listener = sys.gettrace(), sys.getprofile()
            listener = listener if getattr(listener, "__module__", "") == __name__ else None
            sys.settrace(None)
            if listener:
                sys.setprofile(None)
            try:
                return find_and_load(*args)
            finally:
                if sys.gettrace() is None:
                    sys.settrace(tracer)
                if listener:
                    sys.setprofile(listener)

        hide_from_dynamo(load_untraced.__code__)
        return load_untraced

    return replaced(sys.modules["_frozen_importlib"], "_find_and_load", wrap)
