"""Reading the time around work that may be queued on a device, and the loop that repeats a measurement."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import median
from time import perf_counter as now
from typing import Any

import torch

from labkit.core.devices import about, accelerators_in_use, synchronize
from labkit.core.interrupts import interruptible, raise_if_interrupted, run_interruptibly
from labkit.core.settings import no_collections

Job = Callable[[], Any]

_SHORTEST = 1e-9  # a coarse clock can read the same twice, and ratios need a positive time


def scaled(seconds: float) -> float:
    """A time budget multiplied by LABKIT_BUDGET_SCALE, which shortens or lengthens every race at once."""
    setting = os.environ.get("LABKIT_BUDGET_SCALE") or "1"
    try:
        scale = float(setting)
    except ValueError:
        scale = math.nan
    if not 0 < scale < math.inf:
        raise ValueError(f"LABKIT_BUDGET_SCALE is {setting!r}. Set it to a positive number, or unset it.")
    return seconds * scale


def rounds(seconds: float, fewest: int = 1, most: float = math.inf) -> Iterator[float]:
    """The timing loop: goes on for `seconds` and at least `fewest` rounds. Yields the share that is done."""
    start, count = now(), 0
    while count < most and (done := min((now() - start) / max(seconds, _SHORTEST), count / fewest)) < 1:
        yield done
        count += 1


def wait(devices: Iterable[torch.device]) -> None:
    for device in devices:
        synchronize(device)


def time_one(job: Job, devices: Callable[[], list[torch.device]] = accelerators_in_use) -> tuple[float, Any]:
    """The time and result of one call. `devices()` is asked again after it, since it may have started one."""
    wait(devices())
    start = now()
    result = run_interruptibly(job)
    end = now()
    if queued := devices():
        wait(queued)
        end = now()
    return max(end - start, _SHORTEST), result


@interruptible
def _run_all(jobs: Sequence[Job]) -> None:
    for job in jobs:
        job()


def time_calls(jobs: Sequence[Job], devices: Sequence[torch.device] = ()) -> float:
    """Seconds a job. Freeing each result is part of the job, and a garbage collection is not."""
    raise_if_interrupted()
    with no_collections():
        wait(devices)
        start = now()
        _run_all(jobs)
        wait(devices)
        return max(now() - start, _SHORTEST) / len(jobs)


def gpu_seconds(
    fn: Callable[..., Any], inputs: Callable[[], tuple[Any, ...]], device: torch.device
) -> float | None:
    """The median time of a warm call by the device's own clock, or None if it has none."""

    def once(args: tuple[Any, ...]) -> float | None:
        return about(device).own_seconds(lambda: fn(*args))

    times = [seconds for _ in range(9) if (seconds := once(inputs())) is not None]
    return median(times) if times else None
