"""`torch.compile` of the models, or of the step itself if it runs none."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from labkit.core.devices import about
from labkit.core.settings import kept
from labkit.edits.splicing import Edit
from labkit.edits.statements import CannotEdit
from labkit.internals import dynamo
from labkit.tuning.naming import Names
from labkit.tuning.remedies.base import Remedy, for_each, wrapping_forward
from labkit.tuning.survey import Survey

MOST_MODELS = 4  # of a program. More are the single layers of a model that is no module


def _is_own(model: nn.Module) -> bool:
    return dynamo.starts_tracing_in(model.forward)


class Compile(Remedy):
    name = "torch.compile"
    claims = frozenset({"compiler"})
    slow_to_start = True
    cures = ("unfused pointwise operators", "launch-bound")

    def __init__(self, step: Survey) -> None:
        super().__init__(step)
        self.models = [model for model in step.models if not isinstance(model, torch.jit.ScriptModule)]

    def obstacle(self) -> str:
        if self.step.is_compiled:
            return "the step is compiled already"
        if not self.models and (self.step.models or self.step.trains):
            return "no module that can be compiled runs"
        if not (device := about(self.step.device)).may_compile():
            return f"no compiler was found. {device.compiler_cure}".rstrip(".")
        return ""

    def decorator(self) -> str:
        return "" if self.models else "torch.compile"

    def code(self, names: Names) -> list[str]:
        # A program's trial cannot switch dropout off, so the compiled model must draw eager mode's masks.
        options = 'options={"fallback_random": True}' * bool(self.step.program and self.step.draws)

        def compile_forward(model: str) -> list[str]:
            """`model.compile()` would pass over a class of torch's own, such as Sequential."""
            compiled = f"torch.compile({', '.join(filter(None, [f'{model}.forward', options]))})"
            return [f"{model}.forward = {compiled}  # after any deepcopy of it"]

        own, stock = ([m for m in self.models if _is_own(m) == wanted] for wanted in (True, False))
        lines = for_each(names, "model", own, lambda model: [f"{model}.compile({options})"])
        return lines + for_each(names, "model", stock, compile_forward)

    def edits(self) -> list[Edit]:
        if not 0 < len(self.models) <= MOST_MODELS:
            raise CannotEdit("no module holds the whole model")
        if self.program.mentions("onnx"):
            raise CannotEdit(
                "the program may export the model to ONNX later, which fails once it is compiled"
            )
        if self.program.trainers_arguments and self.step.trains and not self.step.draws:
            return [self.program.with_argument(self.program.trainers_arguments, "torch_compile", "True")]
        if not all(map(_is_own, self.models)):
            self.program.require_no_copy_of_a_model()
        return super().edits()

    @contextmanager
    def undoing(self) -> Iterator[None]:
        with ExitStack() as undo:
            for model in self.models:
                undo.enter_context(kept(vars(model), "forward", dynamo.COMPILED_CALL))
            yield

    def why_idle(self, graphs_compiled: int, graphs_replayed: int) -> str:
        return "" if graphs_compiled else "it captured no graph. `compiled_graph` says why"


class CudaGraphs(Compile):
    """Through the compiler, which finds the parts that can be recorded and copies their inputs.

    Each replay writes its outputs over the last one's, so they are cloned for a loop that keeps them.
    """

    name = "CUDA graphs"

    def obstacle(self) -> str:
        if not about(self.step.device).replays_graphs:
            return "needs a CUDA device"
        return super().obstacle() or ("" if self.models else "no module runs")

    def code(self, names: Names) -> list[str]:
        def compile_forward(model: str) -> list[str]:
            return [f'{model}.forward = torch.compile({model}.forward, mode="reduce-overhead")']

        body = ["output = forward(*args, **kwargs)  # which the next replay overwrites"]
        cloning = wrapping_forward(names, self.models, "with_cloned_outputs", body, "torch.clone")
        return for_each(names, "model", self.models, compile_forward) + cloning

    def edits(self) -> list[Edit]:
        self.program.require_no_copy_of_a_model()
        return Remedy.edits(self)

    def why_idle(self, graphs_compiled: int, graphs_replayed: int) -> str:
        why = "no CUDA graph was recorded, as when the model reads a CPU tensor or writes to its input"
        return "" if graphs_replayed else why
