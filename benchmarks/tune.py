"""`tune` against an exhaustive search: python benchmarks/tune.py [MODEL …]

Targets: its choice reaches 95% of the best combination, and is never slower than the plain step.

The exhaustive search times every combination of the remedies that passed the check. The best of many is
partly luck, so the figures come from a fresh race of its three leaders, tune's choice and the plain step.
"""

import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from labkit import host, tune
from labkit.core.call import Call
from labkit.tuning.bench import bench_for
from labkit.tuning.choices import Choice
from labkit.tuning.remedies import MENU
from labkit.units import format_seconds

Workload = tuple[Callable[..., Any], tuple[Any, ...]]


def training(model: nn.Module, loss_of: Callable[..., Tensor], *batch: Tensor) -> Workload:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)

    def step(*batch: Tensor) -> float:
        optimizer.zero_grad()
        (loss := loss_of(*batch)).backward()
        optimizer.step()
        return loss.item()

    return step, batch


def classifying(model: nn.Module, *shape: int) -> Workload:
    x, y = torch.randn(shape), torch.randint(10, shape[:1])
    return training(model, lambda x, y: F.cross_entropy(model(x), y), x, y)


def small_layers() -> Workload:
    layers = [nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.ReLU()) for _ in range(16)]
    return classifying(nn.Sequential(*layers, nn.Linear(32, 10)), 32, 32)


def depthwise() -> Workload:
    def block() -> nn.Module:
        return nn.Sequential(nn.Conv2d(64, 64, 5, padding=2, groups=64), nn.ReLU(), nn.Conv2d(64, 64, 1))

    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    return classifying(nn.Sequential(nn.Conv2d(3, 64, 3), block(), block(), block(), *head), 8, 3, 34, 34)


class WrittenOutGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * x**3)))


def pointwise() -> Workload:
    return classifying(nn.Sequential(nn.Linear(32, 1024), WrittenOutGelu(), nn.Linear(1024, 10)), 2048, 32)


def wide() -> Workload:
    """Nearly all of it is matrix products, so there should be little to gain."""
    return nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 1024)).eval(), (
        torch.randn(512, 1024),
    )


def distilgpt2() -> Workload:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokens = torch.randint(model.config.vocab_size, (1, 32))
    return training(model, lambda tokens: model(tokens, labels=tokens, use_cache=False).loss, tokens)


def resnet50() -> Workload:
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), (
        torch.randn(2, 3, 224, 224),
    )


WORKLOADS = {fn.__name__: fn for fn in (small_layers, depthwise, pointwise, wide, distilgpt2, resnet50)}


def measure(name: str) -> None:
    torch.manual_seed(0)
    step, batch = WORKLOADS[name]()
    result = tune(step, *batch, budget_s=600, progress=False)
    print(f"\n=== {name}, tuned in {format_seconds(result.seconds)}\n{result}", flush=True)
    passed, seconds = {trial.name for trial in result.timed}, result.baseline.seconds or 0
    with bench_for(Call(step, batch)) as bench:
        remedies = [
            r for kind in MENU for r in kind.offers(bench.step) if r.name in passed and not r.only_shown
        ]
        subsets = (s for size in range(len(remedies) + 1) for s in itertools.combinations(remedies, size))
        choices = [
            Choice(s)
            for s in subsets
            if not any(a.claims & b.claims for a, b in itertools.combinations(s, 2))
        ]
        for choice in choices:
            bench.observe(choice)  # which compiles it
        everyone = bench.race(choices, seconds, 10, int)
        leaders = sorted(choices, key=lambda choice: -everyone.speedup(choice.name).estimate)[:3]
        chosen = next(choice for choice in choices if choice.names == result.chosen)
        final = bench.race(
            list(dict.fromkeys([Choice(), chosen, *leaders])), seconds, max(10, 60 * seconds), int
        )
    print(
        f"RESULT {name}: {len(choices)} combinations. Chosen: {chosen.name}, {final.speedup(chosen.name)}. "
        f"Best: {final.fastest}. Chosen against best: {final.speedup(chosen.name, over=final.fastest)}",
        flush=True,
    )


if __name__ == "__main__":
    print(host().summary)
    for name in sys.argv[1:] or WORKLOADS:
        measure(name)
