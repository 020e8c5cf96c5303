"""TorchScript's private switches, and executors that have never run."""

import contextlib
import functools
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from labkit.internals.base import private

# The IR classes have no public names, and their type stubs lack most of their methods.
Graph = Any
IRNode = Any


@dataclass(frozen=True)
class Executable:
    """Scripted code with an executor of its own, so with no profiles from earlier calls."""

    job: Callable[[Any, Any], Callable[[], Any]]  # the call on these args and kwargs
    graph: Graph
    function: Any

    def call(self, *args: Any) -> Any:
        return self.job(args, {})()

    def last_graph(self) -> Graph:
        """The graph that the call just made has run, with the subgraphs that really ran.

        Code that needs gradients moves into differentiable subgraphs, each optimized by an executor of its
        own. The outer graph goes on printing them as they were before that, and so hides their fusion.
        """
        graph: Graph = torch.jit.last_executed_optimized_graph().copy()
        if subgraphs := graph.findAllNodes("prim::DifferentiableGraph"):
            with private("jit_graph"):
                for plan in self.function.get_debug_state().execution_plans.values():
                    states = plan.code.differentiable_op_executor_states()
                    for node, state in zip(subgraphs, states, strict=True):
                        for inner in state.execution_plans.values():  # None, in a branch that never ran.
                            node.g_("Subgraph", inner.graph.copy())
        return graph


def enabled() -> bool:
    with private("jit_graph"):
        return bool(torch.jit._state._enabled)


def is_scripted(fn: Any) -> bool:
    with private("jit_graph"):
        return isinstance(fn, torch.jit.ScriptModule | torch.jit.ScriptFunction | torch._C.ScriptMethod)


def holds_attributes(kind: type) -> bool:
    """Whether this is the C++ object in which a scripted module keeps its weights and other attributes."""
    return kind is torch._C.ScriptModule


def owner_of(obj: Any) -> Any:
    """For a scripted method that object, and otherwise `obj` itself."""
    return obj.owner if type(obj) is torch._C.ScriptMethod else obj


def attributes(module: Any) -> dict[str, Any]:
    """Those of its submodules too, under dotted names."""
    with private("Putting a scripted module back"):
        found = torch._C._jit_debug_module_iterators(module)["named_attributes_r"]  # type: ignore[attr-defined]
    return {
        name: value for name, value in found if not isinstance(value, torch.ScriptObject | torch.nn.Module)
    }


def set_attributes(module: Any, values: dict[str, Any]) -> None:
    for path, value in values.items():
        owner, (*parents, name) = module, path.split(".")
        for parent in parents:
            owner = owner.getattr(parent)
        owner.setattr(name, value)


def script(fn: Any) -> Any:
    """Script `fn` as it is now. The cache of scripted functions would keep old values of its globals."""
    if isinstance(fn, types.FunctionType):
        copy = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
        copy.__dict__.update(fn.__dict__)
        copy.__annotations__, copy.__kwdefaults__ = fn.__annotations__, fn.__kwdefaults__
        copy.__module__, copy.__qualname__ = fn.__module__, fn.__qualname__
        fn = copy
    with warnings.catch_warnings():
        # Whoever asks for a TorchScript graph need not hear on every call that it is deprecated.
        warnings.filterwarnings("ignore", message=r".*torch\.jit\..*(deprecated|not supported)")
        return torch.jit.script(fn)


def _forward_for(module: torch.jit.ScriptModule, args: tuple[Any, ...]) -> Any:
    """An overloaded `forward`, such as nn.LSTM's, is compiled as forward__0, forward__1 and so on."""
    names = [name for name in module._c._method_names() if name.partition("__")[0] == "forward"]
    if not names:
        raise TypeError(f"{module.original_name} has no scripted forward. Pass the method that you mean.")

    def mismatches(method: Any) -> int:
        wanted = [parameter.type.kind() == "TensorType" for parameter in method.schema.arguments[1:]]
        return sum(torch.is_tensor(arg) != tensor for arg, tensor in zip(args, wanted, strict=False))

    return min(map(module._c._get_method, names), key=mismatches)


def fresh_executable(scripted: Any, args: tuple[Any, ...]) -> Executable:
    """Rebuild a scripted function, method or module from its graph.

    Profiles live in the executor, which all instances of a module's class share.
    """
    with private("jit_graph"):
        if isinstance(scripted, torch.jit.ScriptModule):
            scripted = _forward_for(scripted, args)
        owner = (scripted.owner,) if isinstance(scripted, torch._C.ScriptMethod) else ()
        function = torch._C._create_function_from_graph(scripted.name, scripted.graph.copy())
        graph = scripted.inlined_graph
    parameters = scripted.schema.arguments

    def job(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        given = (*owner, *args)
        # A graph knows neither its function's defaults nor the names of its parameters.
        rest = {p.name: p for p in parameters[len(given) :]}
        missing = [name for name, p in rest.items() if name not in kwargs and not p.has_default_value()]
        if wrong := missing or [name for name in kwargs if name not in rest]:
            raise TypeError(f"{scripted.name} {'needs the' if missing else 'has no'} argument {wrong[0]!r}.")
        return functools.partial(
            function, *given, *(kwargs.get(name, p.default_value) for name, p in rest.items())
        )

    return Executable(job, graph, function)


def profiling_runs() -> int:
    with private("jit_graph"):
        swap: Any = torch._C._jit_set_num_profiled_runs  # There is no getter.
    runs = swap(1)
    swap(runs)
    return int(runs)


def optimizes() -> bool:
    with private("jit_graph"):
        return bool(torch._C._get_graph_executor_optimize())


def fuser_enabled() -> bool:
    with private("jit_graph"):
        return bool(torch._C._jit_texpr_fuser_enabled())


def fuses_on(device: torch.device) -> bool:
    with private("jit_graph"):
        if device.type == "cpu":
            return bool(torch._C._jit_can_fuse_on_cpu())
        return device.type == "cuda" and bool(torch._C._jit_can_fuse_on_gpu())


def has_llvm() -> bool:
    with private("jit_graph"):
        return bool(torch._C._llvm_enabled())


@contextlib.contextmanager
def interpreted_cpu_fusion() -> Iterator[None]:
    """Let the fuser form groups on a CPU without LLVM. An interpreter runs them: never time this."""
    with private("jit_graph(inspect_only=True)"):
        set_fuse, set_llvm = torch._C._jit_override_can_fuse_on_cpu, torch._C._jit_set_te_must_use_llvm_cpu
        fuse = torch._C._jit_can_fuse_on_cpu()
        llvm = torch._C._jit_get_te_must_use_llvm_cpu()  # type: ignore[attr-defined]
    try:
        set_fuse(True)
        set_llvm(False)
        yield
    finally:
        set_fuse(fuse)
        set_llvm(llvm)
