"""What `blame` costs beside `detect_anomaly`, and how its time grows. Run: python benchmarks/blame.py"""

from __future__ import annotations

import argparse
import time
import warnings

import torch
from torch import Tensor, nn

from labkit import blame, compare, host
from labkit.core.devices import synchronize
from labkit.units import format_ratio, format_seconds, text_table

#: (batch, tokens, width): from steps that are all Python to steps that are mostly matrix products.
SIZES = [(4, 16, 64), (8, 32, 128), (8, 64, 256)]


def race(batch: int, tokens: int, width: int, device: torch.device, budget_s: float) -> list[str]:
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    model = nn.TransformerEncoder(layer, 6).to(device)
    x = torch.randn(batch, tokens, width, device=device)

    def step(x: Tensor) -> None:
        model.zero_grad()
        model(x).square().mean().backward()

    def anomaly(x: Tensor) -> None:
        with torch.autograd.detect_anomaly():
            step(x)

    variants = {"plain": step, "detect_anomaly": anomaly, "blame": lambda x: blame(step, x)}
    result = compare(variants, inputs=lambda: (x,), budget_s=budget_s, check=False)
    costs = [format_ratio(1 / result.speedup(name).estimate) for name in ("detect_anomaly", "blame")]
    lead = result.speedup("blame", over="detect_anomaly")
    interval = f"{format_ratio(lead.estimate)} ({lead.low:.2f} to {lead.high:.2f})"
    return [f"{batch} × {tokens} × {width}", format_seconds(result.seconds("plain")), *costs, interval]


def chain(steps: int, x: Tensor) -> None:
    """One long graph, with a harmless write at each step."""
    for _ in range(steps):
        x = (x * 0.5).add_(1).tanh()
    x.sum().backward()


def rollout(steps: int, x: Tensor) -> None:
    """The hard case: every step saves a row of one storage and writes the next."""
    path, total = x.new_ones(steps + 1, len(x)), x.sum()
    for t in range(steps):
        total = total + path[t] * x
        path[t + 1] = 1.5
    total.sum().backward()


def growth(device: torch.device) -> list[list[str]]:
    rows = []
    for program, operators_per_step in ((chain, 6), (rollout, 8)):
        for target in (1_000, 10_000, 100_000):
            x = torch.rand(8, device=device, requires_grad=True)
            start = time.perf_counter()
            report = blame(program, target // operators_per_step, x)
            synchronize(device)
            seconds = time.perf_counter() - start
            times = map(format_seconds, (seconds, seconds / report.operators))
            rows.append([program.__name__, f"{report.operators:,}", *times, report.status])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=5.0, help="seconds for each size")
    budget_s, machine = parser.parse_args().budget, host()
    warnings.filterwarnings("ignore", message="Anomaly Detection has been enabled")
    print(f"{machine.device_name}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("A training step of a six-layer Transformer encoder; costs are multiples of the plain step")
    header = ["batch × tokens × width", "plain", "detect_anomaly", "blame", "blame's lead (95%)"]
    print(text_table(header, [race(*size, machine.device, budget_s) for size in SIZES]))
    print("\nGrowth with the number of operators")
    print(text_table(["program", "operators", "time", "per operator", "status"], growth(machine.device)))


if __name__ == "__main__":
    main()
