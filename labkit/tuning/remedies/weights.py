"""For inference: other ways to store the weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from labkit.core.devices import about
from labkit.core.settings import kept
from labkit.edits.splicing import Edit
from labkit.edits.statements import CannotEdit
from labkit.tuning.naming import Names
from labkit.tuning.remedies.base import Remedy, for_each

LARGE = 2**18  # elements. A smaller weight stays in the cache, where its layout matters little


class TransposedWeights(Remedy):
    """A Linear layer multiplies by its weight's transpose, and some products read that faster if it is dense.

    The weight gets memory of its own, so an embedding that is tied to it keeps its layout.
    """

    name = "transposed weights"
    claims = frozenset({"weights"})

    @property
    def _layers(self) -> list[nn.Linear]:
        layers = (layer for layer in self.step.layers() if type(layer) is nn.Linear)
        return [layer for layer in layers if layer.weight.numel() >= LARGE and layer.weight.is_contiguous()]

    def obstacle(self) -> str:
        if self.step.trains:
            return "the step runs a backward pass"
        return "" if self._layers else "no large Linear layer"

    def code(self, names: Names) -> list[str]:
        def transpose(layer: str) -> list[str]:
            relaid = f"{layer}.weight.t().contiguous().t()"
            return [f"{layer}.weight = torch.nn.Parameter({relaid}, requires_grad=False)"]

        def transpose_all(model: str) -> list[str]:
            layer = names.unused("layer")
            return [
                f"for {layer} in {model}.modules():",
                f"    if type({layer}) is torch.nn.Linear and {layer}.weight.numel() >= 2**18:",
                f"        {transpose(layer)[0]}",
            ]

        if len(self._layers) == 1:
            return for_each(names, "layer", self._layers, transpose)
        return for_each(names, "model", self.step.models_with(nn.Linear), transpose_all)

    @contextmanager
    def undoing(self) -> Iterator[None]:
        with ExitStack() as undo:
            for layer in self.step.layers(nn.Linear):
                undo.enter_context(kept(vars(layer)["_parameters"], "weight"))
            yield

    def edits(self) -> list[Edit]:
        if (
            self.program.mentions("save_file|save_model|save_pretrained|load_state_dict|backward")
            and self._is_tied()
        ):
            raise CannotEdit("it would untie two weights, and the program may save, load or train them later")
        self.program.require_any_layout_to_do()
        return super().edits()

    def _is_tied(self) -> bool:
        held = [id(weight) for layer in self.step.layers() for weight in layer.parameters(recurse=False)]
        return any(held.count(id(layer.weight)) > 1 for layer in self._layers)


class Bfloat16Weights(Remedy):
    """Half the bytes to read for each token. Only tokens can be given to such a model unchanged."""

    name = "bfloat16 weights"
    claims = frozenset({"dtype"})
    lossy = True

    def obstacle(self) -> str:
        if self.step.trains:
            return "the step runs a backward pass"
        if len(self.step.models_with(nn.Embedding)) < max(len(self.step.models), 1):
            return "the model takes no tokens, so its inputs would need converting too, as autocast does"
        if about(self.step.device).emulates_bfloat16():
            return "this GPU lacks bfloat16"
        wide = any(w.dtype == torch.float32 for model in self.step.models for w in model.parameters())
        return "" if wide else "the weights are not float32"

    def code(self, names: Names) -> list[str]:
        return for_each(names, "model", self.step.models, lambda model: [f"{model}.to(torch.bfloat16)"])

    @contextmanager
    def undoing(self) -> Iterator[None]:
        weights = [(weight, weight.data) for model in self.step.models for weight in model.parameters()]
        with ExitStack() as undo:
            for buffers in (vars(layer)["_buffers"] for layer in self.step.layers()):
                undo.enter_context(kept(buffers, *buffers))
            try:
                yield
            finally:
                for weight, data in weights:
                    weight.data = data
                    if weight.grad is not None:
                        weight.grad = weight.grad.to(data.dtype)

    def edits(self) -> list[Edit]:
        if self.program.mentions("save|save_file|save_model|save_pretrained|backward"):
            raise CannotEdit("the program may save or train the weights later, with their digits lost")
        return super().edits()
