"""The autograd engine: saved-tensor hooks, the running node, and operators as they behave unwatched."""

from __future__ import annotations

import functools
import operator
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, saved_tensors_hooks

from labkit.internals.base import private, replaced
from labkit.internals.dynamo import hide_from_dynamo

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

_C: Any = torch._C
_NEEDED = operator.attrgetter(
    "_C._autograd._get_sequence_nr",
    "_C._autograd._push_saved_tensors_default_hooks",
    "_C._autograd._pop_saved_tensors_default_hooks",
    "_C._autograd._top_saved_tensors_default_hooks",
    "_C._current_autograd_node",
    "_C._current_graph_task_id",
    "_C._DisableTorchDispatch",
    "_C._dispatch_has_kernel",
    "_C._dispatch_has_kernel_for_dispatch_key",
    "_C._functorch.is_functorch_wrapped_tensor",
    "_C._get_dispatch_stack_at",
    "_C._is_fwd_grad_enabled",
    "_C._len_torch_dispatch_stack",
    "_C._SetExcludeDispatchKeyGuard",
    "nn.Module._call_impl",
    "Tensor._is_zerotensor",
)


def require_engine_access() -> None:
    """Look the private names up once, before the user's code runs. Most are used for every operator."""
    with private("blame"):
        _NEEDED(torch)


def module_call_code() -> CodeType:
    """The code of the frame that stands on the stack for each running module, with the module as `self`."""
    return nn.Module._call_impl.__code__


def stepping_optimizer(frame: FrameType) -> torch.optim.Optimizer | None:
    """The optimizer, if this is the frame that torch puts round every optimizer's `step`."""
    is_step = frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper"
    return frame.f_locals["args"][0] if is_step else None


def global_hook_tables() -> list[Any]:
    """The hooks that run for every module or every optimizer."""
    homes = [vars(sys.modules[kind.__module__]) for kind in (nn.Module, torch.optim.Optimizer)]
    return [table for home in homes for name, table in home.items() if re.match("_global_.*hooks", name)]


def current_node() -> Node | None:
    return _C._current_autograd_node()


def unwatched() -> AbstractContextManager[None]:
    """A context in which operators on plain tensors bypass every dispatch mode."""
    return _C._DisableTorchDispatch()


def _push_hooks(*hooks: Any) -> None:
    _C._autograd._push_saved_tensors_default_hooks(*hooks)


def _pop_hooks() -> None:
    _C._autograd._pop_saved_tensors_default_hooks()


class Schema(NamedTuple):
    """What an operator does with its arguments."""

    name: str
    is_view: bool
    mutates: bool
    is_random: bool
    hides_versioning: bool


@functools.cache
def schema_of(op: Any) -> Schema:
    if not hasattr(op, "_schema"):  # a higher-order operator such as torch.cond
        return Schema(op.name(), False, False, True, False)
    mutates = op._schema.is_mutable
    versioned = not mutates or not _C._dispatch_has_kernel(op.name())
    versioned = versioned or _C._dispatch_has_kernel_for_dispatch_key(op.name(), "ADInplaceOrView")
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return Schema(op.overloadpacket.__name__, op.is_view and not mutates, mutates, is_random, not versioned)


def call_with_versioning(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run an operator from a dispatch mode so that it moves version counters as it would outside one.

    `_foreach_add_` and its kin leave the counting to the operators they call, and a mode switches that off.
    """
    with _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False):
        return op(*args, **kwargs)


def backward_id() -> int:
    """The number of the backward pass that this thread is working on, or -1."""
    return _C._current_graph_task_id()


def active_modes() -> list[Any]:
    return [_C._get_dispatch_stack_at(i) for i in range(_C._len_torch_dispatch_stack())]


def may_be_new_output(t: Tensor) -> bool:
    """In a pack hook: whether the node that saves `t` may be its `grad_fn`, so that holding it would leak."""
    node = t.grad_fn
    if node is None:
        return False
    return is_python_node(node) or node._sequence_nr() >= _C._autograd._get_sequence_nr() - 1


def is_python_node(node: object) -> bool:
    """Whether this is the `ctx` of a custom `autograd.Function`."""
    return isinstance(node, BackwardCFunction)


def may_be_in_function_forward() -> bool:
    """A cheap test that is true inside a custom Function's `forward`, which runs with forward AD off."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def function_forwards(frame: FrameType | None) -> Iterator[tuple[FrameType, Any]]:
    """The frame and `ctx` of each custom Function whose `forward` is running, innermost first."""
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount:
            ctx = frame.f_locals.get(code.co_varnames[0])
            if is_python_node(ctx):
                yield frame, ctx
        frame = frame.f_back


def is_compiled_call(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper" and "_dynamo" in frame.f_code.co_filename


def in_torchscript() -> bool:
    with private("Recognising TorchScript"):
        trace = _C._profiler.gather_traceback(False, True, False)
        return bool(_C._profiler.symbolize_tracebacks([trace])[0])


def top_hooks() -> Hooks | None:
    return _C._autograd._top_saved_tensors_default_hooks(True)


def hook_role(hooks: Hooks) -> str:
    """Whose hooks these are: a non-reentrant "checkpoint", its "recomputation", or any "other"."""
    owner = getattr(hooks[0], "__qualname__", "").partition(".")[0]
    return {"_checkpoint_hook": "checkpoint", "_recomputation_hook": "recomputation"}.get(owner, "other")


def around_backward(context: Callable[[Any], AbstractContextManager[Any]]) -> AbstractContextManager[None]:
    """Enter `context(outputs)` round every `backward` and `autograd.grad`, on the thread that calls it."""

    def wrap(run: Any) -> Any:
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            with context(args[0]):
                return run(*args, **kwargs)

        hide_from_dynamo(run_backward.__code__, with_callees=False)
        return run_backward

    return replaced(torch.autograd, "_engine_run_backward", wrap)


class BackwardRequest(NamedTuple):
    """One call of `backward` or `autograd.grad`, on its way to the engine."""

    outputs: Any
    inputs: tuple[Tensor, ...]
    accumulates: bool  # into `.grad`, as `backward` does
    keeps_graph: bool
    run: Callable[..., Any]  # takes `retain_graph=True`, to keep the graph whatever was asked


def instead_of_backward(handle: Callable[[BackwardRequest], Any]) -> AbstractContextManager[None]:
    """Call `handle` in place of the engine, except on other threads that are running already."""
    others = set(threading.enumerate()) - {threading.current_thread()}

    def wrap(engine: Any) -> Any:
        def run_backward(
            outputs: Any, seeds: Any, retain: bool, create: bool, inputs: Any, *rest: Any, **options: Any
        ) -> Any:
            def run(retain_graph: bool = False) -> Any:
                return engine(outputs, seeds, retain or retain_graph, create, inputs, *rest, **options)

            if threading.current_thread() in others:
                return run()
            accumulates = options.get("accumulate_grad", True)
            return handle(BackwardRequest(outputs, tuple(inputs), accumulates, retain, run))

        hide_from_dynamo(run_backward.__code__, with_callees=False)
        return run_backward

    return replaced(torch.autograd, "_engine_run_backward", wrap)


@contextmanager
def without_gradient_hooks() -> Iterator[None]:
    """Modules' backward hooks do not run, and nor do hooks that are put on a tensor meanwhile."""

    def idle(register: Any) -> Any:
        return lambda t, hook: register(t, lambda gradient: None)

    with (
        replaced(Tensor, "register_hook", idle),
        replaced(nn.Module, "_get_backward_hooks", lambda _: lambda module: ([], [])),
        replaced(nn.Module, "_get_backward_pre_hooks", lambda _: lambda module: []),
    ):
        yield


def is_activation(t: Tensor) -> bool:
    """Whether it was computed from something that requires a gradient, and is no view of a weight."""
    return not (t if t._base is None else t._base).is_leaf


def is_a_weight_itself(t: Tensor) -> bool:
    """For a tensor that requires a gradient. A view that is made under `no_grad` claims to be a leaf too."""
    return (t._base is None or not t._base.requires_grad) and t.is_leaf


def before_new_leaves(seen: Callable[[Tensor], None]) -> AbstractContextManager[None]:
    """Call `seen` on each tensor that `requires_grad_()` is about to make a leaf of the graph."""

    def wrap(require: Any) -> Any:
        def requires_grad_(self: Tensor, requires_grad: bool = True) -> Any:
            if requires_grad and not torch.compiler.is_compiling() and not self.requires_grad:
                seen(self)
            return require(self, requires_grad)

        hide_from_dynamo(requires_grad_.__code__)
        return requires_grad_

    return replaced(Tensor, "requires_grad_", wrap)


def before_inference_mode(entered: Callable[[], None]) -> AbstractContextManager[None]:
    def wrap(enter: Any) -> Any:
        def __enter__(self: Any) -> None:
            if self.mode and not torch.is_inference_mode_enabled():
                entered()
            enter(self)

        hide_from_dynamo(__enter__.__code__)
        return __enter__

    return replaced(torch.inference_mode, "__enter__", wrap)


def runs_the_engine(frame: FrameType) -> bool:
    """Whether the frames that this one calls are hooks and backward methods, called by the engine."""
    return frame.f_code.co_name == "_engine_run_backward"


def around_custom_backward(
    around: Callable[[Any, Any, Callable[..., Any]], Any],
) -> AbstractContextManager[None]:
    """Call `around(node, incoming gradients, backward)` in place of each custom Function's `backward`."""

    def wrap(original: Any) -> Any:
        def apply(node: Any, *incoming: Any) -> Any:
            return around(node, incoming, functools.partial(original, node))

        hide_from_dynamo(apply.__code__, with_callees=False)
        return apply

    return replaced(BackwardCFunction, "apply", wrap)


def serves_module_hooks(node: Any) -> bool:
    """Whether this is one of the nodes on which a module's backward hooks hang."""
    return type(node).__name__ == "BackwardHookFunctionBackward"


def before_dlpack_export(seen: Callable[[Tensor], None]) -> AbstractContextManager[None]:
    """Call `seen` on each tensor that hands its memory to another library. No operator shows this."""

    def wrap(export: Any) -> Any:
        def __dlpack__(self: Tensor, *args: Any, **kwargs: Any) -> Any:
            seen(self)
            return export(self, *args, **kwargs)

        return __dlpack__

    return replaced(Tensor, "__dlpack__", wrap)


@contextmanager
def wrapping_hooks(entered: Callable[[Hooks], Hooks], left: Callable[[Hooks], None]) -> Iterator[None]:
    """Install `entered(hooks)` in place of any saved-tensor hooks, since only the innermost pair runs."""

    def wrap_enter(enter: Any) -> Any:
        def __enter__(self: Any) -> None:
            enter(self)
            wrapped = entered((self.pack_hook, self.unpack_hook))
            _pop_hooks()
            _push_hooks(*wrapped)

        return __enter__

    def wrap_exit(leave: Any) -> Any:
        def __exit__(self: Any, *error: Any) -> None:
            leave(self, *error)
            left((self.pack_hook, self.unpack_hook))

        return __exit__

    with replaced(saved_tensors_hooks, "__enter__", wrap_enter):  # noqa: SIM117
        with replaced(saved_tensors_hooks, "__exit__", wrap_exit):
            yield


@contextmanager
def installed_hooks(hooks: Hooks) -> Iterator[None]:
    _push_hooks(*hooks)
    try:
        yield
    finally:
        _pop_hooks()


@contextmanager
def yielding_to_transforms(hooks: Hooks, lifted: Callable[[], None]) -> Iterator[None]:
    """Lift these hooks while a `torch.func` transform runs, because it refuses to start under any."""
    aside: list[Hooks] = []

    def wrap_disable(disable: Any) -> Any:
        def step_aside(message: str, *fail_if_any: bool) -> None:
            if not fail_if_any and top_hooks() == hooks:
                _pop_hooks()
                aside.append(hooks)
                lifted()
            disable(message, *fail_if_any)

        return step_aside

    def wrap_enable(enable: Any) -> Any:
        def step_back() -> None:
            enable()
            if aside:
                _push_hooks(*aside.pop())

        return step_back

    with replaced(_C._autograd, "_saved_tensors_hooks_disable", wrap_disable):  # noqa: SIM117
        with replaced(_C._autograd, "_saved_tensors_hooks_enable", wrap_enable):
            yield
