"""`compiled_graph`: what `torch.compile` captures, where it gives up, and the kernels it writes."""

import functools
import re
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from labkit.core.call import Call, require_callable
from labkit.core.frames import Location, is_labkit, locate, user_location
from labkit.core.gradients import differentiable, run_backward
from labkit.core.interrupts import guarded
from labkit.core.repeats import Repeats, at_most, discovering
from labkit.core.results import Result, with_text_only_of
from labkit.core.schedulers import naming_finished_schedulers
from labkit.core.trees import describe, device_of
from labkit.graphs import compiler_logs
from labkit.graphs.calls import repeating_quietly
from labkit.graphs.compiler_logs import GeneratedKernel, GraphBreak, Guard, Recompile
from labkit.graphs.dag import GRAPHS_DRAWN, Kind, Node, frames_in, innermost, lines_drawn
from labkit.internals import dynamo
from labkit.machine.features import probe_compile
from labkit.units import plural

MOST_OPERATORS = 10_000  # Dynamo unrolls every loop, and takes at least 20 KB and 2 ms for each operator


class CannotCompile(RuntimeError):
    """The code runs eagerly, but `torch.compile` fails on it."""

    def __init__(self, message: str, reason: str = "", location: Location | None = None) -> None:
        super().__init__(message)
        self.reason, self.location = reason, location


@dataclass(frozen=True)
class CapturedGraph:
    """One FX graph, captured during call number `call` (`args` is 0, `then[0]` is 1)."""

    function: str
    call: int
    operators: tuple[str, ...]
    text: str = field(repr=False)
    nodes: tuple[Node, ...] = field(repr=False)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, repr=False)
class CompiledGraph(Result):
    """`output_code` has Inductor's whole Python modules, which hold the `kernels` and call them."""

    name: str
    backend: str
    graphs: tuple[CapturedGraph, ...]
    breaks: tuple[GraphBreak, ...]
    guards: tuple[Guard, ...]
    recompiles: tuple[Recompile, ...]
    kernels: tuple[GeneratedKernel, ...]
    library_calls: tuple[str, ...]
    output_code: tuple[str, ...]
    notes: tuple[str, ...] = ()

    def as_shown(self) -> Self:
        drawn = lines_drawn(*(graph.nodes for graph in self.graphs[:GRAPHS_DRAWN]))
        return with_text_only_of([*drawn, *(found.location for found in self.breaks)], self)

    @property
    def summary(self) -> str:
        parts = [plural(len(self.graphs), "graph"), plural(len(self.breaks), "break")]
        if self.recompiles:
            parts.append(plural(len(self.recompiles), "recompile"))
        if self.output_code:
            parts.append(plural(len(self.kernels), "generated kernel"))
        if self.library_calls:
            parts.append(plural(len(self.library_calls), "library call"))
        return ", ".join(parts)

    def __repr__(self) -> str:
        lines = [f"torch.compile of {self.name}: {self.summary}", *self.notes]
        for number, graph in enumerate(self.graphs):
            shown = ", ".join(graph.operators[:12]) + (", ..." if len(graph.operators) > 12 else "")
            lines.append(f"  graph {number} ({graph.function}): {shown}")
        lines += [f"  break at {found}" for found in self.breaks]
        lines += [f"  {recompile}" for recompile in self.recompiles]
        lines += [f"  kernel {kernel.name} ({kernel.language})" for kernel in self.kernels]
        return "\n".join(lines)


@naming_finished_schedulers
@guarded
def compiled_graph(
    fn: Callable[..., Any],
    *args: Any,
    then: Iterable[tuple[Any, ...]] = (),
    backend: str = "inductor",
    dynamic: bool | None = None,
    backward: bool = False,
    **kwargs: Any,
) -> CompiledGraph:
    """Compile `fn` afresh, call it on copies of `args`, and report what the compiler did.

    `then` holds further argument tuples to call it with, which may cause recompiles. `backend="eager"`
    captures graphs without building kernels, and is much quicker. `backward=True` adds the kernels of the
    backward pass. `dynamic` is passed to `torch.compile`. Other keywords go to every call of `fn`.

    Each call runs twice, first eagerly. Whatever else has been compiled, `fn` included, is left as it was.
    """
    require_callable(fn, "compiled_graph")
    compile_graph, fn = dynamo.find_backend(backend), dynamo.uncompiled(fn)
    calls = [Call(fn, given, kwargs) for given in (args, *_argument_tuples(then))]
    with repeating_quietly(*calls) as repeats:
        codes = _code_run_by(repeats, calls)
        attempt = functools.partial(_compile, repeats, calls, codes, backend, dynamic, backward)
        try:
            result = attempt(_Recorder(compile_graph))
        except CannotCompile:
            # A compiler can exist and fail on everything, as one does without Python's headers.
            device = device_of([call.arguments for call in calls], repeats.tensors)
            if backend != "inductor" or (compiler := probe_compile(device)):
                raise
            result = attempt(_Recorder(compile_graph, f"{compiler.reason}. {compiler.cure}".rstrip(". ")))
    return replace(result, notes=(*result.notes, *repeats.snapshot.notes()))


def _compile(
    repeats: Repeats,
    calls: list[Call],
    codes: list[types.CodeType],
    backend: str,
    dynamic: bool | None,
    backward: bool,
    recorder: "_Recorder",
) -> CompiledGraph:
    fn, name = calls[0].fn, calls[0].name
    with (
        warnings.catch_warnings(),
        dynamo.isolated(codes),
        dynamo.on_graph_break(recorder.graph_break),
        dynamo.on_recompile(recorder.recompile),
        dynamo.on_warning(recorder.warnings.append),
        dynamo.on_output_code(recorder.output_code.append),
    ):
        # The result reports what Dynamo would warn of.
        warnings.filterwarnings("ignore", module=r"torch\._dynamo")
        warnings.filterwarnings("ignore", message=r"The \.grad attribute of a Tensor that is not a leaf")
        compiled = torch.compile(dynamo.entry_point(fn, name), backend=recorder.backend, dynamic=dynamic)
        try:
            for recorder.call, call in enumerate(_in_sequence(repeats, calls)):
                result = replace(call, fn=compiled).run()
                if backward:
                    run_backward(differentiable(result), repeats.tensors)
        except Exception as error:
            if failure := dynamo.compile_failure(error):
                raise _refusal(name, *failure, recorder.last_code) from error
            raise
        return recorder.result(name, backend, backward)


def _in_sequence(repeats: Repeats, calls: list[Call]) -> Iterator[Call]:
    """Each call finds the state that the one before left, as in real use. That can be what recompiles."""
    yield repeats.fresh()
    yield from (call.copy() for call in calls[1:])


def _argument_tuples(then: Iterable[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    calls = [then] if isinstance(then, torch.Tensor) else list(then)
    for call in calls:
        if not isinstance(call, tuple):
            raise TypeError(
                f"`then` takes a list of argument tuples, one for each call, but found a "
                f"{type(call).__name__} in place of a tuple. Write then=[(x,), (y,)]."
            )
    return calls  # type: ignore[return-value]


def _code_run_by(repeats: Repeats, calls: list[Call]) -> list[types.CodeType]:
    """Run eagerly. An error in the code itself then comes out plainly, and not wrapped by the compiler."""
    codes: dict[int, types.CodeType] = {}

    def notice(frame: types.FrameType) -> None:
        if not is_labkit(frame.f_code.co_filename):
            codes[id(frame.f_code)] = frame.f_code

    with torch.compiler.set_stance("force_eager"):
        for call in _in_sequence(repeats, calls):
            with at_most(MOST_OPERATORS, "compiled_graph"):
                discovering(repeats.snapshot, call.run, notice)
    return list(codes.values())


def _refusal(
    name: str, reason: str, stack: list[tuple[str, int]], code: types.CodeType | None
) -> CannotCompile:
    location = innermost(stack) or (code and locate(code.co_filename, code.co_firstlineno))
    where = f"\n  {location.place}: {location.text}" if location else ""
    return CannotCompile(
        f"{name} runs eagerly, but torch.compile fails on it: {reason}{where}\n"
        'Move that part into a function marked @torch.compiler.disable, or try backend="eager".',
        reason,
        location,
    )


class _Recorder:
    """A backend that notes each graph and passes it on, and the listener for Dynamo's logs."""

    def __init__(self, compile_graph: Callable[..., Any], missing: str | None = None) -> None:
        self.compile_graph = compile_graph
        self.call = 0
        self.graphs: list[CapturedGraph] = []
        self.frames: list[tuple[types.CodeType, str]] = []
        self.last_code: types.CodeType | None = None
        self.breaks: dict[tuple[str, int, str], GraphBreak] = {}
        self.recompiles: list[Recompile] = []
        self.output_code: list[str] = []
        self.warnings: list[str] = []
        self.missing = missing  # why no kernels can be built here

    def backend(self, module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        self.last_code, compile_id = dynamo.frame_being_compiled()
        graph = _capture(module, compiler_logs.function_name(self.last_code.co_name), self.call)
        compiled = module.forward
        if self.missing is None:
            try:
                compiled = self.compile_graph(module, inputs)
            except Exception as error:
                self.missing = dynamo.missing_toolchain(error)
                if self.missing is None:
                    raise
        # Only now, because a backend can make Dynamo drop the graph and trace the frame again.
        self.graphs.append(graph)
        self.frames.append((self.last_code, compile_id))
        return compiled

    def graph_break(self, message: str, stack: list[tuple[str, int]]) -> None:
        if caller := user_location():  # When torch's own code is being traced, this line led there.
            stack = [(caller.filename, caller.lineno), *stack]
        # A break in a nested call is reported again by each function on the way to it.
        if found := compiler_logs.parse_break(message, stack):
            self.breaks.setdefault((found.location.filename, found.location.lineno, found.reason), found)

    def recompile(self, message: str) -> None:
        if found := compiler_logs.parse_recompile(message, self.call):
            self.recompiles.append(found)

    def result(self, name: str, backend: str, backward: bool) -> CompiledGraph:
        # A warm cache hands over the backward code whether or not it was asked for.
        modules = [
            code
            for code in dict.fromkeys(self.output_code)
            if backward or compiler_logs.phase_of(code) == "forward"
        ]
        notes = []
        if self.missing:
            notes.append(f"No kernels were built: {self.missing}.")
        if any("recompile_limit" in warning for warning in self.warnings):
            notes.append("Dynamo hit its recompile limit. Calls that fit no graph so far run eagerly.")
        if not self.graphs:
            cause = "see the breaks" if self.breaks else "it met no tensor operation, or it is switched off"
            notes.append(f"Dynamo captured no graph, so all of this runs eagerly: {cause}.")
        guards = [
            guard
            for number, frame in enumerate(self.frames)
            for guard in compiler_logs.parse_guards(dynamo.guard_tree(*frame), number)
        ]
        return CompiledGraph(
            name,
            backend,
            tuple(self.graphs),
            tuple(self.breaks.values()),
            tuple(guards),
            tuple(self.recompiles),
            tuple(kernel for code in modules for kernel in compiler_logs.parse_kernels(code)),
            tuple(call for code in modules for call in compiler_logs.library_calls(code)),
            tuple(modules),
            tuple(notes),
        )


def _capture(module: torch.fx.GraphModule, function: str, call: int) -> CapturedGraph:
    position = {node: index for index, node in enumerate(module.graph.nodes)}
    nodes = tuple(_box(node, position) for node in position)
    operators = tuple(node.label for node in nodes if node.kind == "op")
    return CapturedGraph(function, call, operators, module.print_readable(print_output=False).strip(), nodes)


def _shape(node: torch.fx.Node) -> str:
    value = node.meta.get("example_value")
    return describe(value) if isinstance(value, torch.Tensor) else ""


def _box(node: torch.fx.Node, position: dict[torch.fx.Node, int]) -> Node:
    kind: Kind = "op"
    label = getattr(node.target, "__name__", str(node.target))
    if node.op in {"placeholder", "get_attr"}:
        # L_self_modules_fc_parameters_weight_ is the argument self.fc.weight.
        kind, label = "input", re.sub(r"^[LG]_(self_modules_|self_|fn_modules_|fn_)?|_$", "", label)
        label = re.sub(r"(^|_)(modules|parameters|buffers)_", ".", label).lstrip(".")
    elif node.op == "output":
        kind, label = "output", "return"
    # A shape is written only where it changes, which keeps a chain of boxes narrow.
    shape, before = _shape(node), {_shape(source) for source in node.all_input_nodes}
    details = (shape,) if shape and before != {shape} else ()
    location = innermost(frames_in(node.stack_trace or "")) if kind == "op" else None
    return Node(label, kind, tuple(position[source] for source in node.all_input_nodes), details, location)
