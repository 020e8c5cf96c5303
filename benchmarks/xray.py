"""How often `xray` gives the known verdict, and how long it takes to answer.

python benchmarks/xray.py [--runs 5] [--device cpu] [--only verdicts|latency]
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from labkit import host, xray
from labkit.core.devices import synchronize
from labkit.layers import ceilings
from labkit.layers.measuring import MOST_OPERATORS
from labkit.units import format_seconds, text_table

Call = tuple[Any, ...]  # a function, and then its arguments


def repeat(step: Callable[[Tensor], Tensor], times: int) -> Callable[[Tensor], Tensor]:
    def loop(x: Tensor) -> Tensor:
        for _ in range(times):
            x = step(x)
        return x

    return loop


def workloads(device: torch.device) -> Iterator[tuple[str, str, Call]]:
    """Each bound follows from arithmetic: tensors of a few numbers, under 1 FLOP/B, or over 50 FLOP/B."""
    new = partial(torch.randn, device=device)
    scale = 1 if device.type == "cpu" else 4
    large, n = 2**23 * scale**2, 768 * scale
    cell, rotation = nn.GRUCell(8, 8).to(device), torch.eye(4, device=device)

    yield "1,000 tiny additions", "overhead", (repeat(lambda x: x + 1, 1000), new(4))
    yield "500 products of 4 x 4", "overhead", (repeat(lambda x: x @ rotation, 500), new(4, 4))
    yield "a sum, element by element", "overhead", (lambda x: sum(x[i] for i in range(len(x))), new(500))
    yield "100 steps of a small GRU cell", "overhead", (repeat(lambda h: cell(h, h), 100), new(1, 8))
    yield "a tiny convolution", "overhead", (functional.conv2d, new(1, 2, 5, 5), new(2, 2, 3, 3))
    yield (
        "backward through 100 tiny steps",
        "overhead",
        (
            lambda x: repeat(torch.sin, 100)(x).sum().backward(),
            new(4, requires_grad=True),
        ),
    )

    yield "x + y", "memory", (torch.add, new(large), new(large))
    yield "x += y", "memory", (Tensor.add_, new(large), new(large))
    yield "relu(x * w + b)", "memory", (lambda x, w: (x * w + w).relu(), new(large // 1024, 1024), new(1024))
    yield "sum", "memory", (torch.sum, new(2 * large))
    yield "a transposing copy", "memory", (lambda x: x.T.contiguous(), new(large // 4096, 2048))
    yield "matrix times vector", "memory", (torch.mv, new(large // 2048, 4096), new(4096))

    yield "a large product", "compute", (torch.mm, new(n, n), new(n, n))
    yield "batched products", "compute", (torch.bmm, new(4, n // 2, n // 2), new(4, n // 2, n // 2))
    yield (
        "3 x 3 convolution",
        "compute",
        (functional.conv2d, new(4 * scale**3, 128, 30, 30), new(128, 128, 3, 3)),
    )
    yield "fused attention", "compute", (functional.scaled_dot_product_attention, *new(3, 1, 4, n, 64))
    mlp = nn.Sequential(nn.Linear(n, n), nn.ReLU(), nn.Linear(n, n)).to(device)
    yield "a wide MLP, forward and backward", "compute", (lambda x: mlp(x).sum().backward(), new(n // 2, n))


def verdicts(device: torch.device, runs: int) -> None:
    rows, right = [], 0
    for name, bound, call in workloads(device):
        pictures = [xray(*call) for _ in range(runs)]
        given = Counter(picture.verdict for picture in pictures)
        right += given[bound]
        least = min(picture.diagnosis.shares[bound] for picture in pictures)
        seconds = format_seconds(statistics.median(picture.seconds for picture in pictures))
        rows.append([name, bound, f"{given[bound]}/{runs}", f"{least:.0%}", seconds])
    print(text_table(["Workload", "Bound", "Right", "Least share", "Call"], rows))
    print(f"Right in {right} of {runs * len(rows)} runs: {right / (runs * len(rows)):.1%} (target 95%)\n")


def latency(device: torch.device) -> None:
    new = partial(torch.randn, device=device)
    matrix, encoder = new(512, 512) / 512**0.5, nn.TransformerEncoderLayer(128, 4, 512).to(device)
    steps = {
        "large products": (lambda x: x @ matrix, new(512, 512)),
        "large pointwise operators": (torch.neg, new(2**23)),
        "transformer layers": (encoder, new(64, 8, 128)),
        "tiny operators": (torch.neg, new(4)),
        "pure Python": (lambda x: x + 1, 0),
    }
    rows = []
    for name, (step, x) in steps.items():
        times, seconds = 1, 0.0
        for _ in range(6):  # the loop's length settles where the call takes 100 ms
            times = max(1, round(times * 0.1 / seconds)) if seconds else 1
            start = time.perf_counter()
            repeat(step, times)(x)
            synchronize(device)
            seconds = time.perf_counter() - start
        if name == "tiny operators":  # 100 ms of these can be more than xray takes, and it would refuse
            times = min(times, MOST_OPERATORS)
        start = time.perf_counter()
        picture = xray(repeat(step, times), x)
        answer = format_seconds(time.perf_counter() - start)
        rows.append([name, f"{picture.frontend.dispatched:,}", format_seconds(picture.seconds), answer])
    print(text_table(["A 100 ms call of", "Operators", "Call", "Answer (target 3 s)"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--device")
    parser.add_argument("--only", choices=["verdicts", "latency"])
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    machine, start = host(options.device), time.perf_counter()
    print(machine.summary, ceilings(machine.device), sep="\n")
    print(f"  measured in {format_seconds(time.perf_counter() - start)}\n")
    if options.only != "latency":
        verdicts(machine.device, options.runs)
    if options.only != "verdicts":
        latency(machine.device)


if __name__ == "__main__":
    main()
