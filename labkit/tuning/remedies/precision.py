"""The lossy remedies, which compute with fewer digits."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from labkit.core.devices import CPU, about
from labkit.core.settings import assigned, kept
from labkit.edits.arguments import last_name
from labkit.edits.documents import Document
from labkit.edits.splicing import Edit
from labkit.edits.statements import SIMPLE, CannotEdit, block_of, place_of
from labkit.internals.base import replaced
from labkit.tuning.naming import Names
from labkit.tuning.remedies.base import Remedy, for_each, wrapping_forward


class Tf32(Remedy):
    name = "TF32"
    lossy = True

    def obstacle(self) -> str:
        device = about(self.step.device)
        if not device.has_tf32():
            return "needs a CUDA device from Ampere on"
        return "already in use" if device.product_precision() == "tf32" else ""

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """The code uses the older switch, which sets the newer ones too. Inductor needs them to agree."""
        products = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
        with ExitStack() as undo:
            for backend in products:
                undo.enter_context(replaced(backend, "fp32_precision", lambda before: before))
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            yield

    def code(self, names: Names) -> list[str]:
        return ['torch.set_float32_matmul_precision("high")']

    def edits(self) -> list[Edit]:
        if arguments := self.program.trainers_arguments:
            return [self.program.with_argument(arguments, "tf32", "True")]
        return super().edits()


class Autocast(Remedy):
    """In training it goes round the models' forward passes alone, since backward must run outside it."""

    name = "autocast"
    claims = frozenset({"dtype"})
    lossy = True

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if about(self.step.device).emulates_bfloat16() else torch.bfloat16

    def obstacle(self) -> str:
        if self.step.autocast_to:
            return "already in use"
        if not torch.amp.is_autocast_available(self.step.device.type):
            return f"not available on {self.step.device.type}"
        if self.step.trains and self.dtype == torch.float16:
            return "this GPU lacks bfloat16, and training in float16 needs a GradScaler in the step"
        return (
            "no module runs, so the forward pass cannot be told apart"
            if self.step.trains and not self.step.models
            else ""
        )

    @property
    def _context(self) -> str:
        return f'torch.autocast("{self.step.device.type}", {self.dtype})'

    def decorator(self) -> str:
        return "" if self.step.trains else self._context

    def code(self, names: Names) -> list[str]:
        body = [f"with {self._context}:", "    output = forward(*args, **kwargs)"]
        widen = f"lambda t: t.float() if t.dtype == {self.dtype} else t"
        return (
            wrapping_forward(names, self.step.models, "with_autocast", body, widen)
            if self.step.trains
            else []
        )

    def _up_to_backward(self, document: Document, first: ast.stmt) -> list[ast.stmt]:
        """The loss belongs under autocast too, so the statements that read the output go along."""
        block, moved = block_of(document, first), [first]
        for statement in block[block.index(first) + 1 :]:
            made = {
                n.id for n in ast.walk(moved[-1]) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
            }
            names = set(map(last_name, ast.walk(statement)))
            if not isinstance(statement, ast.Assign) or not made & names or "backward" in names:
                break
            moved.append(statement)
        return moved

    def edits(self) -> list[Edit]:
        program = self.program
        if program.lightning:
            return [program.with_argument(program.lightning, "precision", '"bf16-mixed"')]
        if program.trainers_arguments:
            return [program.with_argument(program.trainers_arguments, "bf16", "True")]
        calls = [
            each for each in program.calls if each.spots and (each.was_differentiated or not self.step.trains)
        ]
        found = dict(program.statement_at(each.spots[0])[::-1] for each in calls)
        edits, moved = [], list[ast.stmt]()
        for statement, document in found.items():
            if not isinstance(statement, SIMPLE) or "backward" in map(last_name, ast.walk(statement)):
                raise CannotEdit(f"{place_of(document, statement)} holds more than the forward pass")
            if statement not in moved:
                moved += (
                    own := self._up_to_backward(document, statement) if self.step.trains else [statement]
                )
                edits += program.under(document, own, self._context)
        if not edits:
            raise CannotEdit("no line of yours calls the model")
        return edits

    @contextmanager
    def undoing(self) -> Iterator[None]:
        with ExitStack() as undo:
            for model in self.step.models:
                undo.enter_context(kept(vars(model), "forward"))
            yield


class Int8(Remedy):
    name = "int8"
    claims = frozenset({"dtype", "compiler", "weights"})
    lossy = True

    @property
    def models(self) -> list[nn.Module]:
        return [model for model in self.step.models_with(nn.Linear) if not isinstance(model, nn.Linear)]

    def obstacle(self) -> str:
        if self.step.trains or self.step.device != CPU:
            return "only for inference on a CPU"
        if not self.models:
            return "no Linear layers inside a model"
        if any(model.training for model in self.models):
            return "the model is in training mode, so call its `eval()` first"
        has_it = hasattr(getattr(torch.ao, "quantization", None), "quantize_dynamic")
        return "" if has_it else "this release of torch has no dynamic quantization"

    def _children(self) -> list[dict[str, nn.Module]]:
        return [vars(layer)["_modules"] for layer in self.step.layers()]

    @contextmanager
    def undoing(self) -> Iterator[None]:
        with ExitStack() as undo:
            for children in self._children():
                undo.enter_context(kept(children, *children))
            for layer in self.step.layers():
                undo.enter_context(kept(vars(layer), "qconfig"))
            yield

    def plain_checkpoints(self) -> Callable[[ExitStack], None]:
        before = [(children, dict(children)) for children in self._children()]

        def hook(undo: ExitStack) -> None:
            for children, originals in before:
                for name in (name for name in originals if children[name] is not originals[name]):
                    undo.enter_context(assigned(vars(children[name]), state_dict=originals[name].state_dict))

        return hook

    def code(self, names: Names) -> list[str]:
        def quantize(model: str) -> list[str]:
            return [f"torch.ao.quantization.quantize_dynamic({model}, {{torch.nn.Linear}}, inplace=True)"]

        return for_each(names, "model", self.models, quantize)
