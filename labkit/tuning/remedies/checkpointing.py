"""Checkpointing of a model's repeated blocks, which trades time for memory."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from torch import nn

from labkit.core.settings import kept
from labkit.tuning.naming import Names
from labkit.tuning.remedies.base import Remedy


class Run(NamedTuple):
    """Neighbours of one class in a Sequential or a ModuleList."""

    container: nn.Sequential | nn.ModuleList
    start: int
    blocks: list[nn.Module]


def _runs_in(container: nn.Sequential | nn.ModuleList) -> Iterator[Run]:
    start = 0
    for _, neighbours in itertools.groupby(container, type):
        blocks = list(neighbours)
        if len(blocks) > 1 and any(True for _ in blocks[0].children()):
            yield Run(container, start, blocks)
        start += len(blocks)


class Checkpointing(Remedy):
    name = "checkpointing"
    only_shown = only_for_a_step = True

    @functools.cached_property
    def _run(self) -> Run | None:
        """The one with the most weights."""
        runs = [run for layer in self.step.layers(nn.Sequential | nn.ModuleList) for run in _runs_in(layer)]
        return max(runs, key=lambda r: sum(p.numel() for b in r.blocks for p in b.parameters()), default=None)

    def obstacle(self) -> str:
        if not self.step.trains:
            return "no backward pass runs"
        return "" if self._run else "no repeated blocks"

    @contextmanager
    def undoing(self) -> Iterator[None]:
        assert self._run
        with ExitStack() as undo:
            for block in dict.fromkeys(self._run.blocks):
                undo.enter_context(kept(vars(block), "forward"))
            yield

    def code(self, names: Names) -> list[str]:
        assert self._run
        container, start, blocks = self._run
        part = "" if len(blocks) == len(container) else f"[{start}:{start + len(blocks)}]"
        block, partial, checkpoint = map(names.unused, ("block", "partial", "checkpoint"))
        return [
            "from functools import partial" + f" as {partial}" * (partial != "partial"),
            "from torch.utils.checkpoint import checkpoint"
            + f" as {checkpoint}" * (checkpoint != "checkpoint"),
            f"for {block} in {names.of(container, 'blocks')}{part}:",
            f"    {block}.forward = {partial}({checkpoint}, {block}.forward, use_reentrant=False)",
        ]

    def hint(self, problem: str) -> str:
        if "buffer" in problem:
            return "A block runs twice, so a BatchNorm in it updates its running statistics twice."
        return ""
