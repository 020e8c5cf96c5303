"""The memory that each instrument takes on a long call and on a large model. Run: python benchmarks/sizes.py

Each case has a process of its own. The figure is the growth of its peak resident set, on Linux.
"""

from __future__ import annotations

import argparse
import contextlib
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import labkit
from labkit.core.results import TooLarge
from labkit.machine.processes import run_python
from labkit.units import format_bytes, format_ratio, format_seconds, text_table
from labkit.views import html

# The most operators that each is tried on below its limit. All are also tried on 200,000.
LONG = {
    "xray": 32_000,
    "footprint": 48_000,
    "blame": 100_000,
    "advise": 32_000,
    "autograd_graph": 100_000,
    "compiled_graph": 6_000,
}
LARGE = ("advise", "jit_graph", "xray", "compiled_graph")


def chain(x: Tensor, operators: int) -> Tensor:
    for _ in range(operators // 2):
        x = (x * 1.0001).tanh()
    return x.sum()


def step(x: Tensor, operators: int) -> None:
    """With its backward pass, a link of the chain dispatches five operators."""
    chain(x, operators * 2 // 5).backward()


class Wide(nn.Module):
    """400 MB of weights."""

    def __init__(self, width: int = 2048) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(24))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = torch.tanh(layer(x) * 0.5 + x)
        return x


def look(instrument: str, fn: Callable[..., Any], *args: Any) -> Any:
    if instrument == "autograd_graph":
        return labkit.autograd_graph(fn(*args))
    options = {"backend": "eager"} if instrument == "compiled_graph" else {}
    return getattr(labkit, instrument)(fn, *args, **options)


def status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(instrument: str, operators: int) -> None:
    """A small call comes first, so that imports and the ceilings are not counted."""
    x = torch.randn(4, requires_grad=True)
    program = step if instrument in ("xray", "footprint", "blame") else chain
    call = (program, x, operators) if operators else (Wide(), torch.randn(8, 2048))
    look(instrument, *((program, x, 10) if operators else (Wide(512), torch.randn(8, 512))))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start, outcome = status("VmRSS"), time.perf_counter(), "refused"
    with contextlib.suppress(TooLarge):
        outcome = f"{format_bytes(len(html(look(instrument, *call))))} of HTML"
    print(status("VmHWM") - before, time.perf_counter() - start, outcome)


def row(instrument: str, operators: int = 0) -> tuple[int, list[str]]:
    code = (
        f"import sys; sys.path[:0] = sys.argv[1:]; import sizes; sizes.measure({instrument!r}, {operators})"
    )
    grown, seconds, outcome = (
        run_python(code, timeout_s=900, args=[str(Path(__file__).parent)]).splitlines()[-1].split(maxsplit=2)
    )
    return int(grown), [format_bytes(int(grown)), format_seconds(float(seconds)), outcome]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="instruments (default: all)")
    only = parser.parse_args().only or [*LONG, *LARGE]
    rows = [
        [name, f"{count:,}", *row(name, count)[1]]
        for name, most in LONG.items()
        for count in (most // 4, most, 200_000)
        if name in only
    ]
    print(labkit.host("cpu").summary, "\n\nA chain of tiny operators. Target: under 1 GB\n")
    print(text_table(["instrument", "operators", "memory", "time", "outcome"], rows))
    weights = 24 * 2048 * 2049 * 4
    rows = [
        [n, format_ratio(grown / weights), *cells] for n in LARGE if n in only for grown, cells in [row(n)]
    ]
    print("\nA 400 MB model. Target: under twice the model\n")
    print(text_table(["instrument", "times the model", "memory", "time", "outcome"], rows))


if __name__ == "__main__":
    main()
