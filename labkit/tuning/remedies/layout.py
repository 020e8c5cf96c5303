"""Channels-last: the weights of convolutions decide the layout, so the inputs can stay as they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from labkit.edits.splicing import Edit
from labkit.tuning.naming import Names
from labkit.tuning.remedies import states
from labkit.tuning.remedies.base import Remedy, for_each

_CONVOLUTIONS = nn.Conv2d | nn.ConvTranspose2d


class ChannelsLast(Remedy):
    name = "channels-last"
    claims = frozenset({"layout"})

    def _places(self, dimensions: int = 4) -> list[tuple[dict[str, Any], str, Tensor]]:
        """Each weight or buffer with that many dimensions: its module's table, its name, and itself."""
        layers = dict.fromkeys(
            layer for model in self.step.models_with(_CONVOLUTIONS) for layer in model.modules()
        )
        tables = [vars(layer)[kind] for layer in layers for kind in ("_parameters", "_buffers")]
        return [
            (table, n, t)
            for table in tables
            for n, t in table.items()
            if t is not None and t.dim() == dimensions
        ]

    def obstacle(self) -> str:
        if not self.step.models_with(_CONVOLUTIONS):
            return "no 2-D convolutions"
        if all(t.to(memory_format=torch.channels_last).stride() == t.stride() for _, _, t in self._places()):
            return "already in use"
        return ""

    def code(self, names: Names) -> list[str]:
        def convert(model: str) -> list[str]:
            if not self._places(dimensions=5):
                return [f"{model}.to(memory_format=torch.channels_last)"]
            layer = names.unused("layer")
            return [
                f"for {layer} in {model}.modules():  # not the whole model, which has 3-D convolutions too",
                f"    if isinstance({layer}, (torch.nn.Conv2d, torch.nn.ConvTranspose2d)):",
                f"        {layer}.to(memory_format=torch.channels_last)",
            ]

        lines = for_each(names, "model", self.step.models_with(_CONVOLUTIONS), convert)
        return lines + states.aligning_code(names, self._optimizers_to_align())

    def _optimizers_to_align(self) -> list[Optimizer]:
        """In front of a program's loop, an optimizer has a state only from a checkpoint."""
        if self.step.program is None:
            return self.step.optimizers
        resumes = self.program.mentions("load_state_dict|resume_from_checkpoint|ckpt_path")
        return [
            optimizer for optimizer in self.step.optimizers if resumes and optimizer.defaults.get("fused")
        ]

    def edits(self) -> list[Edit]:
        self.program.require_any_layout_to_do()
        return super().edits()

    @contextmanager
    def undoing(self) -> Iterator[None]:
        originals = [(table, name, t, t.data) for table, name, t in self._places()]
        try:
            yield
        finally:
            for table, name, t, data in originals:
                if table[name].shape == data.shape:
                    if table[name].data_ptr() != data.data_ptr():
                        data.copy_(table[name].data)
                    t.data, table[name] = data, t
                if t.is_leaf and t.grad is not None:
                    t.grad.data = states.laid_out_like(t, t.grad)
            for optimizer in self.step.optimizers:
                states.align(optimizer)

    def plain_checkpoints(self) -> Callable[[ExitStack], None]:
        layouts = {t: torch.empty_like(t, device="meta") for _, _, t in self._places()}

        def in_plain_layout(optimizer: Optimizer, saved: dict[str, Any]) -> None:
            for weight, state in states.in_state_dict(optimizer, saved):
                for key, value in states.shaped_like(weight, state) if weight in layouts else ():
                    state[key] = states.laid_out_like(layouts[weight], value)

        def hook(undo: ExitStack) -> None:
            for optimizer in self.step.optimizers:
                undo.enter_context(optimizer.register_state_dict_post_hook(in_plain_layout))
                undo.enter_context(optimizer.register_load_state_dict_post_hook(states.align))

        return hook

    def hint(self, problem: str) -> str:
        return "Write `reshape` in place of `view` there." if "view size is not compatible" in problem else ""
