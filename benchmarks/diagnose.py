"""Whether `diagnose` names the right line, and what watching costs.

Run: python benchmarks/diagnose.py [cases] [overhead] [ranking] [memory] [hub]
"""

from __future__ import annotations

import argparse
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from torch import nn

from labkit import diagnose, host, load
from labkit.timing.statistics import mean_speedup
from labkit.units import format_bytes, format_seconds, format_share, text_table

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.diagnosis.marks import CASES, is_right, marked_lines


def cases() -> None:
    """Target: the first finding names a marked line, and no healthy script has a finding above 25%."""
    rows, right = [], Counter[bool]()
    with tempfile.TemporaryDirectory() as folder:
        for path in CASES:
            command = [sys.executable, "-m", "labkit", "diagnose", "--out", f"{folder}/run.json", str(path)]
            subprocess.run(command, check=True, capture_output=True)
            result = load(f"{folder}/run.json")
            right[bool(marked_lines(path))] += is_right(path, result)
            rows.append([path.stem, "yes" if is_right(path, result) else "NO", result.summary])
    print(text_table(["script", "right", "summary"], rows))
    slow = sum(bool(marked_lines(path)) for path in CASES)
    print(f"{right[True]} of {slow} slow scripts, and {right[False]} of {len(CASES) - slow} healthy ones")


def overhead_of(batch: int, tokens: int, width: int, steps: int, profiled: bool = True) -> list[object]:
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True), 6)
    optimizer, x = torch.optim.AdamW(model.parameters(), lr=1e-5), torch.randn(batch, tokens, width)

    def train() -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

    def seconds(job: Callable[[], object]) -> float:
        start = time.perf_counter()
        job()
        return time.perf_counter() - start

    jobs = {"plain": train, "diagnose": lambda: str(diagnose(train))}
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for pair in range(9 if profiled else 3):
        for name in list(jobs)[:: 1 if pair % 2 else -1]:
            times[name].append(seconds(jobs[name]))
    size, plain = f"{steps} steps of {batch} × {tokens} × {width}", statistics.median(times["plain"])
    row = [size, format_seconds(plain), mean_speedup(times["diagnose"], times["plain"])]
    if not profiled:
        return [*row, "not run"]
    start = time.perf_counter()  # once only, since it takes gigabytes
    with torch.profiler.profile(with_stack=True) as profile:
        train()
    profile.key_averages(group_by_stack_n=5).table()
    return [*row, f"{(time.perf_counter() - start) / plain:.1f}×"]


def overhead() -> None:
    """Target: at most 1.3 times a plain run of two seconds, report included, and 1.1 times one of twenty."""
    overhead_of(8, 32, 128, steps=3, profiled=False)  # the first diagnosis imports much, and measures roofs
    rows = [overhead_of(8, 64, 256, steps=10), overhead_of(8, 32, 128, steps=30)]
    rows.append(overhead_of(8, 32, 128, steps=330, profiled=False))  # the profiler would fill the memory
    print(text_table(["six-layer Transformer", "plain", "diagnose", "torch.profiler"], rows))


def ranking() -> None:
    """Target: three lines that watching could slow down unequally keep the shares that a clock gives them."""
    model, x, small = nn.Linear(512, 512), torch.randn(512, 512), torch.ones(4)
    times: Counter[str] = Counter()

    def python() -> None:
        sum(i * i for i in range(150_000))

    def tiny_operators() -> None:
        [small + small for _ in range(2000)]

    def products() -> None:
        model(model(x)).sum().backward()

    parts = (python, tiny_operators, products)

    def train() -> None:
        for _ in range(150):
            for part in parts:
                start = time.perf_counter()
                part()
                times[part.__name__] += time.perf_counter() - start

    train()
    unwatched = {name: seconds / sum(times.values()) for name, seconds in times.items()}
    shares = {line.location.lineno: line.share for line in diagnose(train).lines}
    rows = [
        [
            part.__name__,
            format_share(unwatched[part.__name__]),
            format_share(shares[part.__code__.co_firstlineno + 1]),
        ]
        for part in parts
    ]
    print(text_table(["line", "by the clock, unwatched", "by diagnose"], rows))


def memory() -> None:
    """Target: the process stops growing and the recording stays under 50 MB, however many steps there are."""
    model, process, rows = (
        nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1)),
        psutil.Process(),
        [],
    )
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(64, 64)
    start = process.memory_info().rss
    with diagnose() as watching:
        for step in range(1, 50_001):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            if step in (100, 1000, 10_000, 50_000):
                rows.append([f"{step:,}", format_bytes(process.memory_info().rss - start)])
    print(text_table(["after step", "growth of the process"], rows))
    assert watching.diagnosis
    stored = pickle.dumps(watching.diagnosis.recording)
    tracemalloc.start()
    recording = pickle.loads(stored)
    print(
        f"The recording has {len(recording.samples):,} samples, and takes",
        format_bytes(tracemalloc.get_traced_memory()[0]),
    )
    tracemalloc.stop()


def fine_tune(model: nn.Module, **batch: torch.Tensor) -> None:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5)
    for _ in range(8):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()


def hub() -> None:
    """Prints the reports of two real models. Needs transformers, and downloads the models."""
    from transformers import AutoModelForCausalLM, AutoModelForImageClassification

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    ids = torch.randint(50257, (4, 128))
    print(diagnose(fine_tune, model, input_ids=ids, labels=ids), end="\n\n")
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images, labels = torch.randn(4, 3, 224, 224), torch.randint(1000, (4,))
    print(diagnose(fine_tune, model, pixel_values=images, labels=labels))


if __name__ == "__main__":
    benchmarks = {fn.__name__: fn for fn in (cases, overhead, ranking, memory, hub)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(benchmarks)}")
    print(host().summary)
    for name in parser.parse_args().names or benchmarks:
        benchmarks[name]()
