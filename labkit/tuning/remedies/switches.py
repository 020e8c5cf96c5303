"""Switches of torch's that leave the model alone."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar

import torch
from torch import nn

from labkit.core.devices import about
from labkit.core.limits import usable_cores
from labkit.core.settings import using_threads
from labkit.edits.arguments import last_name, replaced_value
from labkit.edits.settings import thread_count
from labkit.edits.splicing import Edit
from labkit.edits.statements import CannotEdit
from labkit.internals.base import replaced
from labkit.tuning.naming import Names
from labkit.tuning.remedies.base import Remedy
from labkit.tuning.survey import Survey
from labkit.units import plural

R = TypeVar("R")


class InferenceMode(Remedy):
    name = "inference mode"

    def obstacle(self) -> str:
        if self.step.trains:
            return "the step runs a backward pass"
        if self.step.returns_a_loss and any(model.training for model in self.step.models):
            return "the step returns a loss, which may be meant for a backward pass"
        return "already in use" if self.step.in_inference_mode or torch.is_inference_mode_enabled() else ""

    def decorator(self) -> str:
        return "torch.inference_mode()"

    def edits(self) -> list[Edit]:
        """In place of the `no_grad` that is around the model's calls."""
        edits = []
        for document, statement in (
            self.program.statement_at(s) for each in self.program.calls for s in each.spots
        ):
            for node in document.ancestors(statement):
                contexts = [item.context_expr for item in getattr(node, "items", ())]
                for context in (*contexts, *getattr(node, "decorator_list", ())):
                    if ast.unparse(context) == "torch.no_grad()":
                        edits.append(Edit(document, *document.span(context), self.decorator()))
        if not edits or self.program.mentions("backward|grad"):
            raise CannotEdit(
                "a later line may need gradients" if edits else "no `torch.no_grad()` to replace"
            )
        return edits


class Threads(Remedy):
    name = "threads"
    claims = frozenset({"threads"})
    cures = ("too many threads",)

    def __init__(self, step: Survey, count: int | None = None) -> None:
        super().__init__(step)
        self.count = count
        if count:
            self.name = plural(count, "thread")

    @classmethod
    def offers(cls, step: Survey) -> list[Self]:
        cores, now = usable_cores(), torch.get_num_threads()
        counts = sorted({1, max(1, min(now, cores) // 2), cores} - {now}, reverse=True)
        return [cls(step, n) for n in counts if not about(step.device).is_accelerator] or [cls(step)]

    def obstacle(self) -> str:
        if about(self.step.device).is_accelerator:
            return f"the step runs on {self.step.device}"
        return "" if self.count else "there is only one core"

    def undoing(self) -> AbstractContextManager[Any]:
        return using_threads(torch.get_num_threads())

    def code(self, names: Names) -> list[str]:
        return [thread_count(self.count or 1)]

    def edits(self) -> list[Edit]:
        own = [(d, call) for d, call in self.program.nodes(ast.Call) if last_name(call) == "set_num_threads"]
        if len(own) == 1 and (given := own[0][1].args):
            return [replaced_value(own[0][0], given[0], str(self.count), self.program.texts)]
        return super().edits()


class CudnnAutotuner(Remedy):
    """A thread keeps the algorithm that it first chose for a shape, whether that was tuned or not."""

    name = "cuDNN autotuner"
    only_shown = True
    why_not_here = "This belongs at the top of the program, before its first convolution:"

    def obstacle(self) -> str:
        if not about(self.step.device).tunes_convolutions:
            return "needs a CUDA device"
        if not self.step.layers(nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d):
            return "no convolutions"
        return "already in use" if torch.backends.cudnn.benchmark else ""

    def code(self, names: Names) -> list[str]:
        return ["torch.backends.cudnn.benchmark = True"]

    def edits(self) -> list[Edit]:
        if self.program.lightning:
            return [self.program.with_argument(self.program.lightning, "benchmark", "True")]
        return super().edits()

    def undoing(self) -> AbstractContextManager[Any]:
        return replaced(torch.backends.cudnn, "benchmark", lambda before: before)

    @functools.cached_property
    def _threads(self) -> dict[bool, ThreadPoolExecutor]:
        return {is_applied: ThreadPoolExecutor(1) for is_applied in (False, True)}

    def hosting(self, work: Callable[[], R], is_applied: bool) -> R:
        """The tuned and the plain step each get a new thread, on which their backward passes run too."""

        def there(grad_mode: bool) -> R:
            with torch.set_grad_enabled(grad_mode), torch.autograd.set_multithreading_enabled(False):
                return work()

        return self._threads[is_applied].submit(there, torch.is_grad_enabled()).result()
