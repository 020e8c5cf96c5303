"""How much of the processor other programs left to this one during a measurement."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

ENOUGH_CORES = 0.75  # of the threads in use. With less left over by other programs, a timing is disturbed
SHORTEST_S = 0.2  # the system counts CPU time in ticks of 10 ms, so a shorter stretch says little


@dataclass(frozen=True)
class Reading:
    """Counters in seconds, over the CPUs that this process may run on."""

    wall: float
    own: float  # this process and those that it started
    idle: float
    counted: float  # of an average CPU, whatever it did. This keeps pace with `wall` if the system counts


def read_load() -> Reading:
    process, cpus = psutil.Process(), psutil.cpu_times(percpu=True)
    if hasattr(process, "cpu_affinity"):
        allowed = set(process.cpu_affinity())
        cpus = [times for number, times in enumerate(cpus) if number in allowed] or cpus
    own = sum(os.times()[:4])
    for child in process.children(recursive=True):
        with suppress(psutil.Error):  # it may end between being listed and being read
            own += sum(child.cpu_times()[:4])
    idle = sum(times.idle + getattr(times, "iowait", 0) for times in cpus)
    return Reading(time.perf_counter(), own, idle, sum(map(sum, cpus)) / len(cpus))


def cores_left(before: Reading, after: Reading) -> float | None:
    """The cores that this process used or could have used. None if the readings cannot tell."""
    wall = after.wall - before.wall
    if wall < SHORTEST_S or after.counted - before.counted < wall / 2:  # some sandboxes count nothing
        return None
    return (after.own - before.own + after.idle - before.idle) / wall
