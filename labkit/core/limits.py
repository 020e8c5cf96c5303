"""How many cores and how much memory this process may use, container limits included."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")


def _read(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, whose limits apply too. Versions 2 and 1."""
    mount = ROOT / "sys/fs/cgroup"
    yield from (mount, mount / controller)
    for line in _read(ROOT / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            top, own = mount / controller if controllers else mount, Path(path.lstrip("/"))
            yield from (top / group for group in (own, *own.parents))


def cpu_quota() -> float | None:
    """The cores' worth of time that the container allows, which affinity and `cpu_count` do not show."""
    quotas = []
    for group in _groups("cpu"):
        words = _read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us") + _read(
            group / "cpu.cfs_period_us"
        )
        if len(words) == 2 and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.floor(min(cores, cpu_quota() or cores)))


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit, with the part of it in use that the kernel cannot reclaim."""
    for group in _groups("memory"):
        words = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if words and words[0].isdigit():
            stat = _read(group / "memory.stat")
            usage = dict(zip(stat[::2], stat[1::2], strict=False))
            yield int(words[0]), int(usage.get("anon") or usage.get("total_rss") or 0)


def memory_limit() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def free_host_memory() -> int:
    return max(0, min([psutil.virtual_memory().available, *(cap - used for cap, used in _memory_limits())]))
