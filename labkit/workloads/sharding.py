"""Training steps that run on two ranks: the memory of one rank, and the time of a step."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from labkit.memory import Footprint, footprint
from labkit.timing import scaled
from labkit.timing.statistics import FEWEST_ROUNDS, Speedup, paired_speedup
from labkit.workloads.ranks import run_ranks

Build = Callable[[], Callable[[], Tensor]]
ROUNDS = 15


class OnTwoRanks(NamedTuple):
    memory: Footprint  # of the first rank
    samples: tuple[float, ...]  # seconds a step, on the slower rank
    losses: tuple[float, ...]  # of the first rank's first steps

    def speedup(self, over: OnTwoRanks) -> Speedup:
        return paired_speedup(over.samples, self.samples)


def _measure(builds: Mapping[str, Build], rounds: int) -> dict[str, OnTwoRanks]:
    steps, losses = {}, {}
    for name, build in builds.items():
        torch.manual_seed(0)
        steps[name] = build()
        losses[name] = tuple(steps[name]().item() for _ in range(3))
    memory = {name: footprint(step) for name, step in steps.items()}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            dist.barrier()
            began = time.perf_counter()
            step()
            dist.barrier()
            samples[name].append(time.perf_counter() - began)
    return {name: OnTwoRanks(memory[name], tuple(samples[name]), losses[name]) for name in steps}


def on_two_ranks(builds: Mapping[str, Build]) -> dict[str, OnTwoRanks]:
    """In each of two processes, every `build()` makes a model and returns its step, which returns the loss.

    The steps take turns. One whose losses differ from the first's raises ValueError, and reports no time.
    """
    runs = run_ranks(_measure, builds, max(FEWEST_ROUNDS, round(scaled(ROUNDS))))[0]
    first, *others = runs
    for name in others:
        if not torch.allclose(torch.tensor(runs[name].losses), torch.tensor(runs[first].losses), rtol=1e-4):
            raise ValueError(
                f"{name!r} does not train as {first!r} does: its losses are {runs[name].losses}, and not "
                f"{runs[first].losses}. Do both get the same batches and the same optimizer?"
            )
    return runs
