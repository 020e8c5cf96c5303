"""Optimizers that update all weights at once, in place of a Python loop over them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from labkit.core.devices import CPU, about
from labkit.edits.settings import FUSED
from labkit.edits.splicing import Edit
from labkit.tuning.naming import Names
from labkit.tuning.remedies import states
from labkit.tuning.remedies.base import Remedy, Traits, for_each


class ForeachOptimizer(Remedy):
    name = "foreach optimizer"
    claims = frozenset({"optimizer"})
    seen_by_the_compiler = False
    cures = ("optimizer loop",)
    option, other = "foreach", FUSED.keyword

    def _could_change(self, optimizer: Optimizer) -> bool:
        return any(self.option in group and not group[self.option] for group in optimizer.param_groups)

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(filter(self._could_change, self.step.optimizers))

    def _options(self, optimizer: Optimizer) -> dict[str, bool]:
        return {self.option: True} | ({self.other: False} if self.other in optimizer.defaults else {})

    def obstacle(self) -> str:
        groups = [group for optimizer in self.step.optimizers for group in optimizer.param_groups]
        if not groups:
            return "no optimizer steps"
        if all(self.option not in group for group in groups):
            return f"{type(self.step.optimizers[0]).__name__} has no such form"
        by_default = self.option == "foreach" and about(self.step.device).is_accelerator
        if not self.optimizers or (by_default and all(g.get("foreach") is None for g in groups)):
            return "already in use"
        if self.step.program and self.option == "foreach" and all(self.other in group for group in groups):
            return "the fused form is tried in its place"
        return ""

    def _is_plain_adamw_of_a_trainer(self, optimizer: Optimizer) -> bool:
        arguments = self.program.trainers_arguments
        return id(optimizer) not in self.program.made_at and getattr(arguments, "optim", "") == "adamw_torch"

    def edits(self) -> list[Edit]:
        edits = []
        for optimizer in self.optimizers:
            if self._is_plain_adamw_of_a_trainer(optimizer):
                edits.append(self.program.with_setting(optimizer, FUSED))
                continue
            edits.append(self.program.with_argument(optimizer, self.option, "True"))
            if optimizer.defaults.get(self.other):
                edits.append(self.program.with_argument(optimizer, self.other, "False"))
        return edits

    def traits(self) -> Traits:
        return super().traits()._replace(saves_at_most=self.program.seconds_in("optimizer"))

    def _plain_options(self) -> dict[Optimizer, list[dict[str, Any]]]:
        keys = self.option, self.other
        return {
            o: [{key: g[key] for key in keys if key in g} for g in o.param_groups] for o in self.optimizers
        }

    def _make_plain(self, options: list[dict[str, Any]], groups: list[dict[str, Any]], held: Any) -> None:
        """By position, since loading a checkpoint replaces the groups."""
        for group, plain in zip(groups, options, strict=False):
            group.update(plain)

    @contextmanager
    def undoing(self) -> Iterator[None]:
        before = self._plain_options()
        try:
            yield
        finally:
            for optimizer, options in before.items():
                self._make_plain(options, optimizer.param_groups, optimizer.state.values())

    def plain_checkpoints(self) -> Callable[[ExitStack], None]:
        before = self._plain_options()

        def make_plain(optimizer: Optimizer, saved: dict[str, Any]) -> None:
            copies = [state for _, state in states.in_state_dict(optimizer, saved)]
            self._make_plain(before[optimizer], saved["param_groups"], copies)

        def hook(undo: ExitStack) -> None:
            for optimizer in before:
                undo.enter_context(optimizer.register_state_dict_post_hook(make_plain))

        return hook

    def code(self, names: Names) -> list[str]:
        group, lines = names.unused("group"), []
        for optimizer in self.optimizers:
            options = ", ".join(f"{key}={value}" for key, value in self._options(optimizer).items())
            lines += [
                f"# Or pass {self.option}=True where you create the optimizer.",
                f"for {group} in {names.of(optimizer, 'optimizer')}.param_groups:",
                f"    {group}.update({options})",
            ]
        return lines


class FusedOptimizer(ForeachOptimizer):
    """A fused kernel reads the count of steps on the weight's device. The other forms keep it on the CPU."""

    name = "fused optimizer"
    option, other = FUSED.keyword, "foreach"

    def _make_plain(self, options: list[dict[str, Any]], groups: list[dict[str, Any]], held: Any) -> None:
        super()._make_plain(options, groups, held)
        for state in () if any(group.get("capturable") or group["fused"] for group in groups) else held:
            if torch.is_tensor(state.get("step")):
                state["step"] = state["step"].to(CPU)

    def code(self, names: Names) -> list[str]:
        def move_counts(optimizer: str) -> list[str]:
            weight, state = names.unused("weight"), names.unused("state")
            return [
                f"for {weight}, {state} in {optimizer}.state.items():  # if it has stepped already",
                f'    if "step" in {state}:',
                f'        {state}["step"] = {state}["step"].to({weight}.device)',
            ]

        moved = self.optimizers if about(self.step.device).is_accelerator else []
        misaligned = [optimizer for optimizer in self.optimizers if not states.is_aligned(optimizer)]
        lines = super().code(names) + for_each(names, "optimizer", moved, move_counts)
        return lines + states.aligning_code(names, misaligned)
