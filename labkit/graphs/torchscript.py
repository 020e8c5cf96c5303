"""`jit_graph`: what TorchScript makes of a function, from the source to the optimized graph."""

import contextlib
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from labkit.core.call import Call, require_callable
from labkit.core.devices import CPU, about
from labkit.core.frames import Location, callable_name, locate
from labkit.core.gradients import differentiable, run_backward
from labkit.core.interrupts import guarded, run_interruptibly
from labkit.core.results import Result, with_text_only_of
from labkit.core.trees import device_of
from labkit.graphs import jit_ir
from labkit.graphs.calls import repeating_quietly
from labkit.graphs.dag import Node, frames_in, innermost, lines_drawn
from labkit.graphs.jit_boxes import Coverage, boxes
from labkit.graphs.jit_ir import FusionGroup, TypeGuard
from labkit.internals import jit
from labkit.internals.nodes import nodes_behind, roots_of
from labkit.units import plural

INSPECT_ONLY_ELEMENTS = 4096
INSPECT_ONLY_NOTE = (
    "Inspect-only: CPU fusion was forced on to show the graph. Ordinary calls do not run it. Never time it."
)
# A scripted nn.Module is mostly branches that never run, which would bury the rest of its drawing.
_ALL_BRANCHES_UP_TO = 100
_SWITCHED_OFF = "TorchScript is switched off by PYTORCH_JIT=0. Unset that variable and restart Python."


class CannotScript(ValueError):
    """TorchScript rejected the code. `location` is the line it stopped at, if it named one."""

    def __init__(self, message: str, reason: str = "", location: Location | None = None) -> None:
        super().__init__(message)
        self.reason, self.location = reason, location


@dataclass(frozen=True)
class Stage:
    """The graph at one point of its life. `operators` leaves out those inside fusion groups."""

    name: str
    text: str = field(repr=False)
    operators: tuple[str, ...]
    fusion_groups: tuple[FusionGroup, ...]
    guards: tuple[TypeGuard, ...]
    nodes: tuple[Node, ...] = field(repr=False)
    taken_branches_only: bool = False
    inspect_only: bool = False

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, repr=False)
class JitGraph(Result):
    """`stages` has "as written", "profiled", "optimized" and, where TorchScript derived one, "backward"."""

    name: str
    stages: Mapping[str, Stage]
    why_not: str | None
    inspect_only: bool = False
    notes: tuple[str, ...] = ()

    def as_shown(self) -> Self:
        drawn = (stage.nodes for stage in self.stages.values())
        return with_text_only_of(lines_drawn(*drawn), self)

    @property
    def text(self) -> str:
        """`last_executed_optimized_graph()` after the warm-up, with differentiable subgraphs as they ran."""
        return self.stages["optimized"].text if self.stages else ""

    @property
    def fusion_groups(self) -> tuple[FusionGroup, ...]:
        return self.stages["optimized"].fusion_groups if self.stages else ()

    @property
    def guards(self) -> tuple[TypeGuard, ...]:
        return self.stages["optimized"].guards if self.stages else ()

    @property
    def fused(self) -> bool:
        return bool(self.fusion_groups)

    @property
    def summary(self) -> str:
        if not self.fused:
            return "nothing fused"
        count = sum(len(group.operators) for group in self.fusion_groups)
        return f"{plural(count, 'operator')} in {plural(len(self.fusion_groups), 'fusion group')}"

    def __repr__(self) -> str:
        lines = [f"TorchScript graph of {self.name}: {self.summary}", self.why_not, *self.notes]
        lines += [f"  fused: {', '.join(group.operators)}" for group in self.fusion_groups]
        lines += [f"  guard: {guard}" for guard in self.guards]
        return "\n".join(line for line in [*lines, self.text.rstrip()] if line)


@guarded
def jit_graph(fn: Callable[..., Any], *args: Any, inspect_only: bool = False, **kwargs: Any) -> JitGraph:
    """Script `fn`, warm it up on copies of its arguments, and return its graph at each stage.

    `fn` is a function or module, plain, scripted or traced. A private copy of it runs, so earlier calls do
    not shape the result and later calls are not affected.

    Stock CPU builds of PyTorch cannot fuse. `inspect_only=True` shows the groups that the fuser would form,
    on small inputs. Code that cannot be scripted raises `CannotScript` with the reason and the line.
    """
    require_callable(fn, "jit_graph")
    name = _name(fn)
    if not jit.enabled():
        return JitGraph(name, {}, _SWITCHED_OFF)
    with repeating_quietly(Call(fn, args, kwargs)) as repeats, contextlib.ExitStack() as switches:
        device = device_of((args, kwargs), repeats.tensors)
        forced = inspect_only and device.type == "cpu" and not jit.fuses_on(device)
        notes = [INSPECT_ONLY_NOTE] if forced else []
        if forced:
            switches.enter_context(jit.interpreted_cpu_fusion())
        scripted = _script(fn, name)
        repeats.snapshot.add({name: scripted})  # a scripted module has attributes of its own
        executable = jit.fresh_executable(scripted, args)

        def run() -> Any:
            return run_interruptibly(executable.job(*repeats.fresh().arguments))

        for _ in range(max(1, jit.profiling_runs())):
            run()
        profiled = torch.jit.last_executed_optimized_graph()
        if forced:
            _require_small(profiled)
        # One call to optimize the graph, and more for its differentiable subgraphs to go the same way.
        for _ in range(jit.profiling_runs() + 1):
            run()
        optimized = executable.last_graph()
        graphs = {"as written": [executable.graph], "profiled": [profiled], "optimized": [optimized]}
        if optimized.findNode("prim::DifferentiableGraph"):
            # One backward node makes the gradients of all the weights at once, which takes their size again.
            repeats.snapshot.drop_unneeded_copies()
            about(CPU).release_cached_memory()
            try:
                graphs["backward"] = _backward(run)
            except RuntimeError as error:
                notes.append(f"The backward pass failed: {str(error).strip().splitlines()[-1]}")
        why_not = None if jit_ir.fusion_groups(optimized) else _why_not(executable.graph, device)
    stages = {stage: _stage(stage, found, profiled, forced) for stage, found in graphs.items() if found}
    return JitGraph(name, stages, why_not, forced, (*notes, *repeats.snapshot.notes()))


def _name(fn: Any) -> str:
    if jit.is_scripted(fn):
        return str(fn.original_name if isinstance(fn, torch.nn.Module) else fn.name)
    return callable_name(fn)


def _script(fn: Any, name: str) -> Any:
    if jit.is_scripted(fn):
        return fn
    if not isinstance(fn, torch.nn.Module) and (not inspect.isfunction(fn) or fn.__name__ == "<lambda>"):
        reason = "it takes only an nn.Module or a function written with `def`."
        code = getattr(fn, "__code__", None)
        raise _refusal(name, reason, code and locate(code.co_filename, code.co_firstlineno))
    try:
        return jit.script(fn)
    except Exception as error:  # The compiler's complaints come as half a dozen unrelated types.
        message = str(error)
        location = innermost(frames_in(message)[::-1])
        reason = " ".join(re.split(r'\n\s*File "', message)[0].split()).rstrip(":. ") + "."
        raise _refusal(name, reason, location) from error


def _refusal(name: str, reason: str, location: Location | None) -> CannotScript:
    where = f"\n  {location.place}: {location.text}" if location else ""
    return CannotScript(
        f"TorchScript cannot script {name}: {reason}{where}\n"
        "Rewrite that in TorchScript's subset of Python, or use compiled_graph, which takes ordinary Python.",
        reason,
        location,
    )


def _stage(name: str, graphs: list[jit.Graph], profiled: jit.Graph, inspect_only: bool) -> Stage:
    nodes = whole = boxes(graphs)
    if len(whole) > _ALL_BRANCHES_UP_TO and name != "backward":
        nodes = boxes(graphs, Coverage.of(profiled))
    return Stage(
        name,
        "\n".join(map(str, graphs)),
        tuple(operator for graph in graphs for operator in jit_ir.operators(graph)),
        tuple(group for graph in graphs for group in jit_ir.fusion_groups(graph)),
        tuple(guard for graph in graphs for guard in jit_ir.guards(graph)),
        nodes,
        len(nodes) < len(whole),
        inspect_only,
    )


def _require_small(profiled: jit.Graph) -> None:
    elements = jit_ir.largest_profiled_cpu_operand(profiled)
    if elements > INSPECT_ONLY_ELEMENTS:
        raise ValueError(
            f"inspect_only=True runs fused code in a very slow interpreter, so it takes tensors of up to "
            f"{INSPECT_ONLY_ELEMENTS:,} elements, and this call works on one of {elements:,}. "
            "Pass smaller inputs of the same rank and dtype."
        )


def _backward(run: Callable[[], Any]) -> list[jit.Graph]:
    """Each differentiable subgraph has a backward executor of its own, which needs its own warm-up."""
    graphs: list[jit.Graph] = []

    def remember(*_: Any) -> None:
        # The last graph is kept per thread, and a hook runs in the thread that has just run the node.
        graphs.append(torch.jit.last_executed_optimized_graph().copy())

    for _ in range(jit.profiling_runs() + 1):
        graphs.clear()
        outputs = differentiable(run())
        with contextlib.ExitStack() as hooks:
            for node in nodes_behind(roots_of(outputs)):
                if "DifferentiableGraphBackward" in node.name():
                    hooks.enter_context(node.register_hook(remember))
            run_backward(outputs)
    # A subgraph in a loop runs once for each turn.
    return list({str(graph): graph for graph in graphs}.values())


def _why_not(written: jit.Graph, device: torch.device) -> str:
    if not jit.optimizes():
        return "Optimization is switched off here, by torch.jit.optimized_execution(False)."
    reasons = []
    if not jit.fuser_enabled():
        reasons.append("The NNC fuser is switched off in this process.")
    elif device.type == "cpu" and not jit.fuses_on(device):
        cause = "CPU fusion is switched off" if jit.has_llvm() else "This build of PyTorch has no LLVM"
        reasons.append(
            f"{cause}, so TorchScript fuses nothing on the CPU. "
            "Pass inspect_only=True with small inputs to see what it would fuse."
        )
    elif not jit.fuses_on(device):
        reasons.append(f"TorchScript's fuser is off or missing for {device.type} tensors.")
    if not jit_ir.has_pointwise_chain(written):
        reasons.append("No out-of-place pointwise operator feeds another here, so there is no chain to fuse.")
    return " ".join(reasons) or (
        "The fuser ran and formed no group. It passes over operators and dtypes that it does not support "
        "(half precision on a CPU, say), tensors that are written in place, and branches that did not run."
    )
