"""Data-parallel and model-parallel training in two processes, beside the same training in one.

A strategy takes a model and returns `backward(x, y)`, which every rank calls with the whole batch.
It must leave the whole batch's gradient in the parameters that this rank is responsible for.
"""

import copy
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from labkit.core.settings import using_threads
from labkit.memory import footprint
from labkit.timing import scaled
from labkit.timing.statistics import Speedup, paired_speedup
from labkit.workloads.ranks import run_ranks

Batch = tuple[Tensor, Tensor]
Backward = Callable[[Tensor, Tensor], None]
Strategy = Callable[[nn.Sequential], Backward]

ALONE = "one process"
STEPS_PER_TURN = 5


def one_process(model: nn.Sequential) -> Backward:
    return lambda x, y: F.cross_entropy(model(x), y).backward()


@dataclass
class _Share:
    """What one rank saw of one strategy."""

    gradients: dict[str, Tensor]
    peak_bytes: int
    samples: list[float] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Training:
    """One strategy's run. Tuples by rank have a single entry for the run in one process."""

    gradients: tuple[dict[str, Tensor], ...]  # by rank, from the first batch
    peak_bytes: tuple[int, ...]  # by rank, of one forward and backward pass
    samples: tuple[float, ...]  # seconds a step, one for each turn, on the slower rank
    model: nn.Sequential  # the trained weights, gathered from the ranks

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    def speedup(self, over: "Training") -> Speedup:
        """How many times as fast a step is as in `over`, another result of the same call, turn by turn."""
        return Speedup(1, 1, 1) if over is self else paired_speedup(over.samples, self.samples)

    def __repr__(self) -> str:
        return (
            f"Training(ranks={len(self.gradients)}, seconds={self.seconds:.3g}, peak_bytes={self.peak_bytes})"
        )


def _first_pass(model: nn.Sequential, backward: Backward, batch: Batch) -> _Share:
    backward(*batch)
    gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    backward(*batch)  # DistributedDataParallel rebuilds its buckets on the second pass
    model.zero_grad()
    return _Share(gradients, footprint(backward, *batch).peak_bytes)


def _train(
    strategies: Mapping[str, Strategy],
    start: nn.Sequential,
    data: Sequence[Batch],
    lr: float,
    threads: int,
    laps: int,
) -> dict[str, _Share]:
    mine = {name: strategy for name, strategy in strategies.items() if name != ALONE or dist.get_rank() == 0}
    models = {name: copy.deepcopy(start) for name in mine}
    backwards = {name: mine[name](models[name]) for name in mine}
    optimizers = {name: torch.optim.Adam(models[name].parameters(), lr) for name in mine}
    shares = {name: _first_pass(models[name], backwards[name], data[0]) for name in mine}
    # The strategies take turns, so that a drift in the machine's speed falls on all of them.
    firsts = range(0, len(data), STEPS_PER_TURN)
    for number, first in enumerate([*firsts] * laps, 1):
        turn = data[first : first + STEPS_PER_TURN]
        for name in strategies:
            dist.barrier()
            if name not in mine:
                continue
            with using_threads(threads if name == ALONE else torch.get_num_threads()):
                began = time.perf_counter()
                for x, y in turn:
                    optimizers[name].zero_grad()
                    backwards[name](x, y)
                    optimizers[name].step()
                shares[name].samples.append((time.perf_counter() - began) / len(turn))
            if number == len(firsts):  # later laps only add samples
                weights = models[name].state_dict()
                shares[name].weights = {key: weights[key].clone() for key in shares[name].gradients}
    return shares


def _gather(start: nn.Sequential, shares: list[_Share]) -> Training:
    model = copy.deepcopy(start)
    for share in shares:
        model.load_state_dict(share.weights, strict=False)
    samples = tuple(map(max, zip(*(share.samples for share in shares), strict=True)))
    return Training(tuple(s.gradients for s in shares), tuple(s.peak_bytes for s in shares), samples, model)


def _check_gradients(name: str, run: Training, expected: dict[str, Tensor]) -> None:
    if missing := expected.keys() - {key for gradients in run.gradients for key in gradients}:
        raise ValueError(
            f"{name!r} gives no rank a gradient for {min(missing)}. Does backward cross the cut?"
        )
    for rank, gradients in enumerate(run.gradients):
        for key, gradient in gradients.items():
            try:
                torch.testing.assert_close(gradient, expected[key])
            except AssertionError as error:
                raise ValueError(
                    f"{name!r} gives rank {rank} a gradient for {key} that differs from one process's. "
                    f"Is every example counted once, with the same weight?\n{error}"
                ) from None


def train_in_parallel(
    strategies: Mapping[str, Strategy],
    model: nn.Sequential,
    data: Sequence[Batch],
    *,
    lr: float = 3e-3,
    timeout_s: float = 180,
) -> dict[str, Training]:
    """Train a copy of `model` with Adam under each strategy, on the CPU, one step for each batch.

    The first result is the baseline: one process with all the threads that the two ranks share.
    A strategy whose gradients differ from the baseline's raises ValueError, and reports no time.
    A LABKIT_BUDGET_SCALE of 3 times three laps over the data. The weights are those after the first.
    """
    if ALONE in strategies:
        raise ValueError(f"{ALONE!r} names the baseline, which is added for you. Choose another name.")
    if not data:
        raise ValueError("data is empty. Give a list of (x, y) batches, one for each step.")
    start = copy.deepcopy(model).cpu()
    start.zero_grad()
    # Copies, because pickling a slice sends the whole storage behind it.
    data = [(x.to("cpu", copy=True), y.to("cpu", copy=True)) for x, y in data]
    everyone = {ALONE: one_process, **strategies}
    laps, threads = max(1, round(scaled(1))), torch.get_num_threads()
    ranks = run_ranks(_train, everyone, start, data, lr, threads, laps, timeout_s=laps * timeout_s)
    runs = {name: _gather(start, [shares[name] for shares in ranks if name in shares]) for name in everyone}
    for name in strategies:
        _check_gradients(name, runs[name], runs[ALONE].gradients[0])
    return runs
