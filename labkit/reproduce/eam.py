"""What autodiff costs: one gradient of 100 elements, then many at once."""

from collections.abc import Iterator

import torch

from labkit.core.devices import about
from labkit.core.trees import dtype_name
from labkit.machine import host
from labkit.reproduce.rows import Row
from labkit.timing import compare
from labkit.workloads import eam

LENGTH = 100


def run(device: torch.device, budget_s: float) -> Iterator[Row]:
    dtypes = [torch.float32, torch.float64] if about(device).has_float64 else [torch.float32]
    x = eam.distances(LENGTH, dtype=dtypes[-1], device=device)
    race = compare(eam.ladder(x), inputs=lambda: (x,), budget_s=budget_s)
    for name in race.names[1:]:
        yield Row.of(f"EAM, one gradient, {dtype_name(x.dtype)}", race, name)

    if not (compiler := host(device).compile):
        yield Row.skipped("EAM, compiled vmap", compiler.reason)
    for dtype in dtypes:
        batch = eam.distances(eam.BATCH, LENGTH, dtype=dtype, device=device)
        variants = {"vmap": eam.vmapped, "preallocated": eam.preallocated(batch)}
        if compiler:
            variants["compiled vmap"] = torch.compile(eam.vmapped, fullgraph=True, dynamic=False)
        race = eam.race_per_gradient(variants, batch, budget_s)
        case = f"EAM, each of {eam.BATCH:,} gradients, {dtype_name(dtype)}"
        for name in race.names[1:]:
            target = 700 if (name, dtype) == ("compiled vmap", torch.float32) else None
            yield Row.of(case, race, name, at_least=target)
