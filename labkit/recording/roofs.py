"""This machine's limits, measured in a tenth of a second once the program has ended.

`ceilings` takes seconds to find the very best figures, which is more than a short diagnosis may cost.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import replace

import torch

from labkit.core import clock, limits
from labkit.core.devices import about, free_memory
from labkit.core.settings import using_threads
from labkit.machine import host
from labkit.machine.ceilings import FLOAT_TYPES, MiB
from labkit.recording.data import Machine, Roofs

LONG_S = 2e-3  # a product that takes this long is large enough to reach the peak


def _best_seconds(work: Callable[[], object], device: torch.device, rounds: int = 4) -> float:
    times = [clock.time_calls([work], [device]) for _ in range(2)]
    return min(times + [clock.time_calls([work], [device]) for _ in range(rounds - 2) if times[1] < 0.02])


@functools.cache
def _flops_per_s(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    best = 0.0
    for side in (128, 256, 512, 1024, 2048, 4096):
        square, out = torch.full((2, side, side), 0.01, dtype=dtype, device=device)
        with using_threads(threads):
            seconds = _best_seconds(functools.partial(torch.mm, square, square, out=out), device, 6)
        best = max(best, 2 * side**3 / seconds)
        if seconds > LONG_S:
            break
    return best


@functools.cache
def _ladder(device: torch.device, threads: int) -> tuple[tuple[int, float], ...]:
    largest = max(MiB, min((256 if about(device).is_accelerator else 64) * MiB, free_memory(device) // 4))
    buffer = torch.zeros(largest // 4, device=device, dtype=torch.float32)
    with using_threads(threads):
        sizes = sorted({size for size in (MiB, 8 * MiB, largest) if size <= largest})
        return tuple((size, 2 * size / _best_seconds(buffer[: size // 4].neg_, device)) for size in sizes)


def measure_machine(device: str, threads: int, dtypes: Collection[torch.dtype] | None) -> Machine:
    """With `dtypes`, the roofs are measured too. They use no more threads than there are cores."""
    described, cores = host(device), limits.usable_cores()
    summary, on = replace(described, threads=threads).summary, described.device
    machine = Machine(summary, cores, threads, described.device_memory_bytes or described.memory_bytes)
    if dtypes is None:
        return machine
    fitting = min(threads, cores)
    with torch.no_grad(), torch.autocast(on.type, enabled=False):
        rates = {d: _flops_per_s(on, d, fitting) for d in FLOAT_TYPES if d in (*dtypes, torch.float32)}
        is_crowded = threads > cores and not about(on).is_accelerator
        crowding = _crowding(threads, cores) if is_crowded else 1.0
        return machine._replace(roofs=Roofs(rates, _ladder(on, fitting)), crowding=crowding)


def _crowding(threads: int, cores: int) -> float:
    """Crowded threads are lucky now and then, so this compares medians and not the best times."""
    square, medians = torch.ones(256, 256, device="cpu", dtype=torch.float32), []
    for count in (cores, threads, cores):  # the crowd may still be spinning just after its turn
        with using_threads(count):
            job = functools.partial(torch.mm, square, square)
            times = sorted(clock.time_calls([job]) for _ in clock.rounds(0.02, fewest=3, most=30))
        medians.append(times[len(times) // 2])
    return medians[1] / min(medians[0], medians[2])
