"""Listening to one `torch.compile` run, kept apart from everything else that has been compiled."""

import contextlib
import gc
import inspect
import logging
import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from labkit.internals.base import private

COMPILED_CALL = "_compiled_call_impl"  # the attribute that `Module.compile` sets
_FEATURE = "compiled_graph"
_CONVERT_FRAME = os.path.join(os.path.dirname(torch.__file__), "_dynamo", "convert_frame.py")


def hide_from_dynamo(code: types.CodeType, *, with_callees: bool = True) -> None:
    """Trace functions and signal handlers run inside compiled code, where Dynamo would compile them."""
    with private("Watching a call"):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        callees = skip if with_callees else frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, callees))


def starts_compiling(code: types.CodeType) -> bool:
    return code.co_name == "_compile" and code.co_filename == _CONVERT_FRAME


def is_being_traced() -> bool:
    """Whether the compiler is at work, and runs modules and backward passes on tensors that have no data."""
    with private("Watching a call"):
        return torch._guards.TracingContext.try_get() is not None


def recompile_reasons() -> list[str]:
    """The guard that failed before each of this process's recompiles, as in "step == 3"."""
    if "torch._dynamo" not in sys.modules:  # importing it takes seconds
        return []
    with private("Listing recompiles"):
        from torch._dynamo.utils import guard_failures

        reasons = [str(failure) for failures in guard_failures.values() for failure in failures]
    return [re.sub(r"^\d+/\d+: |\s*#.*", "", reason.partition("\n")[0]) for reason in reasons]


def graphs_compiled() -> int:
    """How many this process has compiled so far."""
    if "torch._dynamo" not in sys.modules:
        return 0
    with private("Counting compilations"):
        from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def default_cache_folder() -> str:
    """Inductor keeps its precompiled headers here, even if TORCHINDUCTOR_CACHE_DIR names another folder."""
    with private("Sharing the compiler's cache"):
        from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return default_cache_dir()


def is_generated(code: types.CodeType, namespace: dict[str, Any]) -> bool:
    """Whether the compiler wrote this code. Its path does not tell: it is a cache's, or the user's file."""
    in_cache = str(namespace.get("__name__")).startswith("torch._inductor.")
    return in_cache or "__compiled_fn" in "".join(code.co_names)


def uncompiled(fn: Any) -> Any:
    """The function or module inside the result of `torch.compile`, or else `fn` itself."""
    if "torch._dynamo" not in sys.modules:
        return fn
    with private(_FEATURE):
        from torch._dynamo.eval_frame import OptimizedModule, innermost_fn

    while isinstance(fn, OptimizedModule):
        fn = fn._orig_mod
    return innermost_fn(fn) if inspect.isfunction(fn) and not hasattr(fn, "_torchdynamo_disable") else fn


def find_backend(backend: str) -> Callable[..., Any]:
    with private(_FEATURE):
        from torch._dynamo.backends.registry import lookup_backend
        from torch._dynamo.exc import InvalidBackend

    try:
        return lookup_backend(backend)
    except InvalidBackend:
        raise ValueError(
            f"torch.compile has no backend called {backend!r}. "
            'Use "inductor" for kernels, or "eager" for graphs alone.'
        ) from None


def _copy_code(code: types.CodeType) -> types.CodeType:
    constants = (_copy_code(c) if isinstance(c, types.CodeType) else c for c in code.co_consts)
    return code.replace(co_consts=tuple(constants))


class Isolation:
    """Makes Dynamo meet these code objects as if for the first time, and keeps what it learns apart.

    Dynamo hangs compiled entries, the recompile count and "skip this frame" on the code object, and has
    no way to drop one entry. So the functions borrow copies of their code for a while. What it learns
    about changing shapes is keyed by file and line instead, and is set aside.
    """

    def __init__(self, codes: list[types.CodeType]) -> None:
        with private(_FEATURE):
            from torch._dynamo import external_utils, trace_rules

            # Most of torch's own code is never compiled as a frame of its own, but its optimizers are. So is
            # the function that `wrap_inline` puts round the rest.
            self._codes = [code for code in codes if not trace_rules.check(code)]
            self._codes.append(external_utils.wrap_inline.__code__)
        wanted = set(map(id, self._codes))
        self._functions = [
            (function, function.__code__)
            for function in gc.get_objects()
            if type(function) is types.FunctionType
            and id(function.__code__) in wanted
            and not hasattr(function, "_torchdynamo_disable")
        ]
        self._copies: dict[object, dict[int, types.CodeType]] = {}

    @contextlib.contextmanager
    def entered(self, key: object = None) -> Iterator[None]:
        """What was compiled under the same `key` is found again."""
        with private(_FEATURE):
            from torch._dynamo import pgo

            learned = pgo._CODE_STATE, pgo._INIT_CODE_STATE
        if key not in self._copies:
            self._copies[key] = {id(code): _copy_code(code) for code in self._codes}
        before = [(function, function.__code__) for function, _ in self._functions]
        try:
            pgo._CODE_STATE = pgo._INIT_CODE_STATE = None
            for function, code in self._functions:
                function.__code__ = self._copies[key][id(code)]
            yield
        finally:
            for function, code in before:
                function.__code__ = code
            pgo._CODE_STATE, pgo._INIT_CODE_STATE = learned


def isolated(codes: list[types.CodeType]) -> contextlib.AbstractContextManager[None]:
    return Isolation(codes).entered()


def with_eager_random_numbers() -> contextlib.AbstractContextManager[Any]:
    """What Inductor compiles meanwhile draws from eager mode's generator."""
    with private("tune"):
        from torch._inductor import config

        return config.patch(fallback_random=True)


def starts_tracing_in(fn: Any) -> bool:
    """Dynamo passes over most of torch's own code, such as the `forward` of a Sequential."""
    with private(_FEATURE):
        from torch._dynamo import trace_rules

    target = fn.forward if isinstance(fn, torch.nn.Module) else fn
    return (inspect.isfunction(target) or inspect.ismethod(target)) and not trace_rules.check(target)


def new_caller(fn: Any, name: str) -> Any:
    """A function that calls `fn`, and that Dynamo has never met."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=name)
    return call


def entry_point(fn: Any, name: str) -> Any:
    """torch.compile wraps torch's own modules too, but all in one function, with one recompile limit."""
    return fn if starts_tracing_in(fn) else new_caller(fn, name)


class _Listener(logging.Handler):
    def __init__(self, hear: Callable[[str], None]) -> None:
        super().__init__()
        self.hear = hear

    def emit(self, record: logging.LogRecord) -> None:
        self.hear(record.getMessage())


@contextlib.contextmanager
def _listening(module: str, artifact: str, hear: Callable[[str], None]) -> Iterator[None]:
    """Send one of the logs that TORCH_LOGS switches on to `hear` alone."""
    with private(_FEATURE):
        logger = torch._logging.getArtifactLogger(module, artifact)
        enabled = torch._logging._internal.log_state.artifact_names
    was_enabled, level, handlers, propagate = (
        artifact in enabled,
        logger.level,
        logger.handlers,
        logger.propagate,
    )
    try:
        enabled.add(artifact)
        logger.setLevel(logging.DEBUG)
        logger.handlers, logger.propagate = [_Listener(hear)], False
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)
        if not was_enabled:
            enabled.discard(artifact)


@contextlib.contextmanager
def on_graph_break(hear: Callable[[str, list[tuple[str, int]]], None]) -> Iterator[None]:
    """Call `hear(message, stack)` for each break. The stack is the traced code's, innermost last."""
    with private(_FEATURE):
        from torch._dynamo.utils import graph_break_dup_warning_checker as reported
        from torch._guards import TracingContext

        reported_before = reported.set

    def parse(message: str) -> None:
        frames = getattr(sys.exc_info()[1], "real_stack", None) or TracingContext.extract_stack()
        stack = [(frame.filename, frame.lineno or 0) for frame in frames]
        if place := re.search(r"in user code at (.+):(\d+)$", message, re.MULTILINE):
            stack.append((place[1], int(place[2])))
        hear(message, stack)

    try:
        reported.set = reported_before.copy()
        with (
            _listening("torch._dynamo.symbolic_convert", "graph_breaks", parse),
            _listening("torch._dynamo.convert_frame", "graph_breaks", parse),
        ):
            yield
    finally:
        reported.set = reported_before


@contextlib.contextmanager
def on_warning(hear: Callable[[str], None]) -> Iterator[None]:
    """Send Dynamo's logged warnings to `hear` and not to stderr."""

    def divert(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING:
            hear(record.getMessage())
        return record.levelno != logging.WARNING

    with contextlib.ExitStack() as undo:
        for handler in logging.getLogger("torch._dynamo").handlers:
            handler.addFilter(divert)
            undo.callback(handler.removeFilter, divert)
        yield


def on_recompile(hear: Callable[[str], None]) -> contextlib.AbstractContextManager[None]:
    return _listening("torch._dynamo.guards", "recompiles", hear)


@contextlib.contextmanager
def on_output_code(hear: Callable[[str], None]) -> Iterator[None]:
    """Call `hear` with each Python module that Inductor generates, or loads from its cache."""
    with private("compiled_graph's kernels"):
        from torch._inductor.graph import GraphLowering

        before = GraphLowering.save_output_code
    try:
        GraphLowering.save_output_code = hear
        yield
    finally:
        GraphLowering.save_output_code = before


def frame_being_compiled() -> tuple[types.CodeType, str]:
    """For a backend to call: the code that Dynamo is compiling, and this compilation's id."""
    with private(_FEATURE):
        from torch._dynamo.symbolic_convert import InstructionTranslator
        from torch._guards import CompileContext

        return InstructionTranslator.current_tx().f_code, str(CompileContext.current_compile_id())


def guard_tree(code: types.CodeType, compile_id: str) -> str:
    """The guards of one compilation, as TORCH_LOGS=guards prints them."""
    with private("compiled_graph's guards"):
        entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(code)
        return "\n".join(str(e.guard_manager) for e in entries if str(e.compile_id) == compile_id)


def missing_toolchain(error: BaseException) -> str | None:
    """What is missing, if `error` says that Inductor has nothing to build kernels with here."""
    with private(_FEATURE):
        from torch._inductor import exc

        no_triton = exc.TritonMissing, exc.GPUTooOldForTriton
        cause = getattr(error, "inner_exception", error)
        if isinstance(cause, exc.InvalidCxxCompiler) or re.search(r"Compiler: \S+ is not found", str(cause)):
            return "no working C++ compiler was found. Install one, or point CXX at one"
    return "Triton is missing or does not support this GPU" if isinstance(cause, no_triton) else None


def compile_failure(error: BaseException) -> tuple[str, list[tuple[str, int]]] | None:
    """The reason and the traced code's stack, if `error` came from the compiler and not from the code."""
    with private(_FEATURE):
        from torch._dynamo.exc import TorchDynamoException

    if not isinstance(error, TorchDynamoException):
        return None
    cause = getattr(error, "inner_exception", error)
    frames: list[traceback.FrameSummary] = getattr(error, "real_stack", None) or []
    stack = [(frame.filename, frame.lineno or 0) for frame in frames]
    # A backend's error names the line only in its text.
    stack = stack or [(file, int(line)) for file, line in re.findall(r'File "(.+)", line (\d+)', str(error))]
    explained = re.search(r"Explanation: (.+)", str(cause))
    reason = explained[1] if explained else str(cause).strip().partition("\n")[0]
    return f"{type(cause).__name__}: {reason}", stack
