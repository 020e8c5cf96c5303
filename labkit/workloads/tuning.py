"""The training task that the tuning menu is tried on: which arm of a spiral is a point in?

The network is built from stock layers alone, so that it can be sliced into pipeline stages or
checkpoint segments, and sent to another process.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from labkit.core.trees import device_of
from labkit.memory import footprint
from labkit.timing import ResultsDiffer, Speedup, compare

ARMS = 5
BATCH = 256


def spirals(points: int, *, seed: int = 0, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """Points in the plane (N, 2) and the arm of each (N,). Noise makes the arms overlap a little."""
    generator = torch.Generator().manual_seed(seed)
    arm = torch.randint(ARMS, (points,), generator=generator)
    radius = 0.2 + 1.8 * torch.rand(points, generator=generator)
    angle = 2 * math.pi * arm / ARMS + 3 * radius + 0.25 * torch.randn(points, generator=generator)
    x = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    return x.to(device), arm.to(device)


def batches(size: int, *, device: torch.device | str = "cpu") -> Iterator[tuple[Tensor, Tensor]]:
    """An endless stream over 32 batches, the same on every call. Seed 0 is left for held-out data."""
    x, y = spirals(32 * size, seed=1, device=device)
    while True:
        yield from zip(x.split(size), y.split(size), strict=True)


def network(width: int = 32, hidden: int = 128, blocks: int = 4) -> nn.Sequential:
    """Linear, then `blocks` of (LayerNorm, Linear, GELU, Linear), then Linear. Always the same weights."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        body = [
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
            for _ in range(blocks)
        ]
        return nn.Sequential(nn.Linear(2, width), *body, nn.Linear(width, ARMS))


def strongest_units(up: nn.Linear, down: nn.Linear, keep: float) -> Tensor:
    """The indices of the share `keep` of hidden units whose weights in and out are largest."""
    if not 0 < keep <= 1:
        raise ValueError(f"keep is the share of units that stay: above 0 and at most 1, not {keep}.")
    strength = up.weight.detach().norm(dim=1) * down.weight.detach().norm(dim=0)
    return strength.topk(max(1, round(keep * len(strength)))).indices.sort().values


def shrunk(
    model: nn.Sequential,
    keep: float,
    choose: Callable[[nn.Linear, nn.Linear, float], Tensor] = strongest_units,
) -> nn.Sequential:
    """A copy of a `network` with only the hidden units that `choose(up, down, keep)` picks in each block."""
    model = copy.deepcopy(model)
    for _, up, _, down in (block for block in model if isinstance(block, nn.Sequential)):
        assert isinstance(up, nn.Linear) and isinstance(down, nn.Linear)
        units = choose(up, down, keep)
        up.weight, up.bias = nn.Parameter(up.weight[units]), nn.Parameter(up.bias[units])
        down.weight = nn.Parameter(down.weight[:, units])
        up.out_features = down.in_features = len(units)
    return model


@torch.no_grad()
def held_out_loss(model: nn.Module) -> float:
    x, y = spirals(1024, device=device_of(model))
    return F.cross_entropy(model(x), y).item()


class Trainee(Protocol):
    """A model and one way to train it."""

    model: nn.Module

    def __call__(self, x: Tensor, y: Tensor) -> None:
        """Take one training step."""

    def gradients(self, x: Tensor, y: Tensor) -> Tensor:
        """All gradients of the loss as one vector, without training."""


@dataclass(frozen=True)
class Outcome:
    seconds: float  # for one step
    speedup: Speedup  # over the first entry
    peak_bytes: int  # of one step, above the weights and the optimizer's state
    loss: float  # on held-out points


def peak_of_a_step(entry: Trainee, x: Tensor, y: Tensor) -> int:
    """The most bytes that one step holds at once, its gradients included."""
    entry.model.zero_grad()
    return footprint(entry, x, y).peak_bytes


def trial(
    entries: Mapping[str, Trainee], *, tolerance: float | None = 1e-4, steps: int = 100
) -> dict[str, Outcome]:
    """Train each entry on the same batches, then race their steps. The first entry is the baseline.

    Gradients must first agree with the baseline's to `tolerance`, relative to their norm, unless it is None.
    """
    if not entries:
        raise ValueError("There is nothing to try. Pass at least a baseline, as in {'plain': entry}.")
    baseline = next(iter(entries))
    device = device_of(entries[baseline].model)
    x, y = next(batches(BATCH, device=device))
    if tolerance is not None:
        expected = entries[baseline].gradients(x, y)
        for name, entry in entries.items():
            got = entry.gradients(x, y)
            if got.shape != expected.shape or not (got - expected).norm() <= tolerance * expected.norm():
                raise ResultsDiffer(
                    f"The gradients of {name!r} differ from those of {baseline!r}. Start both from the "
                    "same weights, raise tolerance, or pass tolerance=None if the difference is intended."
                )
    losses, peaks = {}, {}
    for name, entry in entries.items():
        for batch in islice(batches(BATCH, device=device), steps):
            entry(*batch)
        losses[name], peaks[name] = held_out_loss(entry.model), peak_of_a_step(entry, x, y)
    race = compare(entries, inputs=lambda: (x, y), check=False, budget_s=1.5)
    return {
        name: Outcome(race.seconds(name), race.speedup(name), peaks[name], losses[name]) for name in entries
    }
