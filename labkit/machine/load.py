"""How much of the processor other programs left to this one during a measurement."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import wraps

import psutil
import torch

from labkit.core.devices import about
from labkit.core.limits import usable_cores
from labkit.internals.base import replaced

ENOUGH_CORES = 0.75  # of the threads in use. With less left over by other programs, a timing is disturbed
SHORTEST_S = 0.2  # the system counts CPU time in ticks of 10 ms, so a shorter stretch says little
RECENT_S = 0.5  # an older reading says little about the load during a short measurement


@dataclass(frozen=True)
class Reading:
    """Counters in seconds, over the CPUs that this process may run on."""

    wall: float
    own: float  # this process and those that it started
    idle: float
    counted: float  # of an average CPU, whatever it did. This keeps pace with `wall` if the system counts
    cpus: int = 1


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
    return Reading(time.perf_counter(), own, idle, sum(map(sum, cpus)) / len(cpus), len(cpus))


def cores_left(before: Reading, after: Reading) -> float | None:
    """The cores that this process used or could have used. None if the readings cannot tell."""
    wall = after.wall - before.wall
    if wall < SHORTEST_S or after.counted - before.counted < wall / 2:  # some sandboxes count nothing
        return None
    if after.cpus != before.cpus:  # the affinity changed, so the idle times are those of different CPUs
        return None
    return (after.own - before.own + after.idle - before.idle) / wall


def distrust(cause: str) -> str:
    """The warning that goes with a disturbed result, or "" if there is no cause for one."""
    return f"Do not trust this result. {cause}" if cause else ""


@dataclass(eq=False)
class Load:
    """What `watching_load` yields. A block that learns only as it runs what it needs may set `threads`."""

    threads: int
    cause: str = ""  # set on exit. It stays empty if the machine was quiet, or if that cannot be told


_recent: deque[Reading] = deque(maxlen=256)
_counting: list[Load] = []  # the open watches that were given no number of threads
_listening = ExitStack()
_hearers: list[Callable[[str], None]] = []

if hasattr(os, "register_at_fork"):  # a child's own CPU time starts again at zero
    os.register_at_fork(after_in_child=_recent.clear)


def _read_and_remember() -> Reading:
    _recent.append(reading := read_load())
    return reading


def cores_left_since(before: Reading) -> float | None:
    """A stretch that is too short to judge is widened: into the recent past if possible, else by waiting."""
    after = _read_and_remember()
    earlier = [reading for reading in list(_recent) if after.wall - RECENT_S < reading.wall < before.wall]
    while earlier and after.wall - before.wall < SHORTEST_S:
        before = earlier.pop()
    if (missing := before.wall + SHORTEST_S - after.wall) > 0:
        time.sleep(missing + 1e-3)  # the two clocks may round differently
        after = _read_and_remember()
    return cores_left(before, after)


def _note_threads(count: int) -> None:
    for load in _counting:
        load.threads = max(load.threads, count)


def _noting_threads(set_num_threads: Callable[[int], None]) -> Callable[[int], None]:
    @wraps(set_num_threads)
    def set_and_note(count: int) -> None:
        set_num_threads(count)
        _note_threads(int(count))

    return set_and_note


@contextmanager
def _counting_threads(load: Load) -> Iterator[None]:
    """A variant may raise the thread count and lower it again, so only the setter can tell."""
    if not _counting:
        _listening.enter_context(replaced(torch, "set_num_threads", _noting_threads))
    _counting.append(load)
    try:
        yield
    finally:
        _counting.remove(load)
        if not _counting:
            _listening.close()


@contextmanager
def watching_load(threads: int | None = None) -> Iterator[Load]:
    """Judge whether other programs took cores that the block needed. Afterwards, read `.cause`.

    The block needs a core for each of its `threads`, up to all that this process may use. By default they are
    the most that torch was set to, or that a watch inside this one needed. Leaving a very short block can
    take up to `SHORTEST_S`.
    """
    load, before = Load(threads or torch.get_num_threads()), _read_and_remember()
    with ExitStack() as stack:
        if threads is None:
            stack.enter_context(_counting_threads(load))
        yield load
    _note_threads(load.threads)
    cores, needed = cores_left_since(before), min(load.threads, usable_cores())
    if cores is not None and cores < ENOUGH_CORES * needed:
        load.cause = f"Other programs left {max(cores, 0):.1f} cores free, of the {needed} needed."
        for hear in _hearers[-1:]:
            hear(load.cause)


@contextmanager
def hearing_of_load(hear: Callable[[str], None]) -> Iterator[None]:
    """Call `hear` with the cause whenever a watch inside the block is disturbed. Only the innermost hears.

    So the course can warn of a time that was taken out of its result, and put into a table or a sentence.
    """
    _hearers.append(hear)
    try:
        yield
    finally:
        _hearers.remove(hear)


def threads_to_feed(*devices: torch.device | str) -> int | None:
    """The argument of `watching_load` for work on these devices. One thread feeds an accelerator."""
    return 1 if any(about(device).is_accelerator for device in devices) else None
