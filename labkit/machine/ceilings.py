"""`ceilings()`: the most arithmetic and the most bytes per second that torch reaches on this machine."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.nn import functional

from labkit.core import clock
from labkit.core.devices import about, free_memory
from labkit.core.interrupts import guarded
from labkit.core.results import Result
from labkit.core.settings import using_threads
from labkit.core.trees import dtype_name
from labkit.machine.description import host
from labkit.machine.load import distrust, threads_to_feed, watching_load
from labkit.machine.system import caches, page_faults
from labkit.units import format_bytes, format_seconds, plural, three_digits

MiB = 2**20
FLOAT_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def format_rate(per_second: float, unit: str) -> str:
    """A count with a decimal prefix, as in "93.1 GFLOP/s"."""
    for prefix, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if per_second >= size:
            return f"{three_digits(per_second / size)} {prefix}{unit}"
    return f"{per_second:.0f} {unit}"


@dataclass(frozen=True, repr=False)
class Ceilings(Result):
    """The best that was measured, which is not the maker's theoretical peak."""

    device: torch.device
    dtype: torch.dtype
    threads: int
    flops_per_s: float
    ladder: tuple[tuple[int, float], ...]  # (working set in bytes, bytes per second), smallest first
    operator_s: float  # one operator on a tiny tensor, called from Python
    page_fault_s: float | None  # wall time per first touch of a page, with all threads touching
    disturbed: bool = False  # other programs took cores meanwhile, so the true ceilings may be higher

    @property
    def bytes_per_s(self) -> float:
        """The bandwidth of main memory."""
        return self.ladder[-1][1]

    @property
    def cache_bytes_per_s(self) -> float:
        """The best bandwidth at any size."""
        return self.bandwidth(0)

    @property
    def ridge(self) -> float:
        """The FLOPs per byte above which main memory can keep the arithmetic busy."""
        return self.flops_per_s / self.bytes_per_s

    def bandwidth(self, working_set: float) -> float:
        """The roof for data of this size, which a cache may hold.

        It is the best rung from the one at or below this size upwards: a small rung can measure slow
        because of the cost of the call, which is no limit of the memory's.
        """
        return self.rung(working_set)[1]

    def rung(self, working_set: float) -> tuple[int, float]:
        """The size at which `bandwidth(working_set)` was measured, and that bandwidth."""
        start = max((size for size, _ in self.ladder if size <= working_set), default=0)
        return max((rung for rung in self.ladder if rung[0] >= start), key=lambda rung: rung[1])

    def roof(self, intensity: float, working_set: float = math.inf) -> float:
        """The most FLOP/s to be had at this many FLOPs per byte."""
        return min(self.flops_per_s, intensity * self.bandwidth(working_set))

    def facts(self) -> dict[str, str]:
        return {
            f"arithmetic, {dtype_name(self.dtype)}": format_rate(self.flops_per_s, "FLOP/s"),
            f"memory, over {format_bytes(self.ladder[-1][0])}": format_rate(self.bytes_per_s, "B/s"),
            "cache, at best": format_rate(self.cache_bytes_per_s, "B/s"),
            "ridge": f"{three_digits(self.ridge)} FLOP/B",
            "smallest operator": format_seconds(self.operator_s),
            "page fault": "not measured" if self.page_fault_s is None else format_seconds(self.page_fault_s),
        }

    @property
    def title(self) -> str:
        threads = f", {plural(self.threads, 'thread')}" if self.device.type == "cpu" else ""
        return f"Measured ceilings of {self.device}{threads}{', on a busy machine' * self.disturbed}"

    @property
    def cause(self) -> str:
        """Why these figures are not to be trusted, or "" if they are."""
        return "Other programs were busy while the ceilings were measured." if self.disturbed else ""

    def __repr__(self) -> str:
        facts = (f"  {name}: {value}" for name, value in self.facts().items())
        return "\n".join(filter(None, [self.title, distrust(self.cause), *facts]))


def best_seconds(work: Callable[[], object], device: torch.device, budget_s: float) -> float:
    """The fastest of several timings: for a ceiling, anything slower was interference."""
    quickest = min(clock.time_calls([work], [device]) for _ in range(2))
    batch = [work] * max(1, min(1000, round(2e-3 / quickest)))
    return min(clock.time_calls(batch, [device]) for _ in clock.rounds(clock.scaled(budget_s)))


def _seconds_on_one_thread(work: Callable[[], object], device: torch.device) -> float:
    with using_threads(1):
        return best_seconds(work, device, 0.01)


def _arithmetic(device: torch.device, dtype: torch.dtype) -> float:
    """Products and convolutions go to different libraries, and either may be the better tuned."""
    filled = partial(torch.full, fill_value=0.01, device=device, dtype=dtype)

    def product(n: int) -> tuple[Callable[[], object], int]:
        return partial(torch.mm, filled((n, n)), filled((n, n)), out=filled((n, n))), 2 * n**3

    def convolution(n: int) -> tuple[Callable[[], object], int]:
        batch, channels = max(1, n // 256), min(n // 4, 128)
        images = filled((batch, channels, 34, 34)).contiguous(memory_format=torch.channels_last)
        weight = filled((channels, channels, 3, 3)).contiguous(memory_format=torch.channels_last)
        return partial(functional.conv2d, images, weight), 2 * batch * 32 * 32 * weight.numel()

    best = 0.0
    # cuDNN convolves float32 in TF32 by default, which would put the roof out of a product's reach.
    for build in (product, convolution) if device.type == "cpu" else (product,):
        for n in (128, 256, 512, 1024, 2048, 4096)[: 5 if device.type == "cpu" else 6]:
            work, flops = build(n)
            seconds = best_seconds(work, device, 0.08)
            best = max(best, flops / seconds)
            # An emulated dtype can be a hundred times slower, so the sizes end once a call is long. A call
            # also looks long if its threads wait for a busy core, which a larger size would outweigh. One
            # thread waits for no other, so it tells the two apart.
            if seconds > 0.01 and (seconds > 0.25 or _seconds_on_one_thread(work, device) > 0.01):
                break
    return best


def _ladder(device: torch.device) -> tuple[tuple[int, float], ...]:
    cache = max(caches(device).values(), default=32 * MiB)
    largest = min(max(8 * cache, 128 * MiB), (384 if device.type == "cpu" else 1024) * MiB)
    largest = max(MiB, min(largest, free_memory(device) // 3) // MiB * MiB)
    buffer = torch.zeros(largest // 4, device=device, dtype=torch.float32)
    rungs = []
    for size in [*(size for size in (2**n for n in range(18, 31, 2)) if size < largest), largest]:
        whole = buffer[: size // 4]
        first, second = whole.chunk(2)
        # Reading, copying and updating in place load the memory system differently. Bytes: read + written.
        patterns: list[tuple[Callable[[], object], float]] = [
            (whole.sum, size),
            (partial(first.copy_, second), size),
            (partial(first.add_, second), 1.5 * size),
            (whole.neg_, 2 * size),
        ]
        rungs.append((size, max(moved / best_seconds(work, device, 0.04) for work, moved in patterns)))
    return tuple(rungs)


def _page_fault_seconds() -> float | None:
    """Fill a new mapping twice. Only the first pass faults, and the allocator has no say in it.

    Each pass takes its own best time, since a disturbed second pass would make the faults look free.
    """
    fresh, touched, faults = [], [], []
    for _ in range(5):
        private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
        pages = torch.frombuffer(mmap.mmap(-1, 16 * MiB, **private), dtype=torch.float32)
        before, first, after = page_faults(), clock.time_calls([partial(pages.fill_, 1)]), page_faults()
        if before is None or after is None or after == before:
            return None
        fresh.append(first)
        touched.append(clock.time_calls([partial(pages.fill_, 2)]))
        faults.append(after - before)
    extra = min(fresh) - min(touched)
    return extra / min(faults) if extra > 0 else None


def _measure(device: torch.device, dtype: torch.dtype, memory: Ceilings | None) -> Ceilings:
    """All but the arithmetic is the same for every dtype, and is taken from `memory` if that is given."""
    if memory is not None:
        return replace(memory, dtype=dtype, flops_per_s=_arithmetic(device, dtype))
    tiny = torch.ones(4, device=device)
    operator_s = best_seconds(partial(torch.add, tiny, tiny), device, 0.05)
    fault_s = None if about(device).is_accelerator else _page_fault_seconds()
    ladder, threads = _ladder(device), torch.get_num_threads()
    return Ceilings(device, dtype, threads, _arithmetic(device, dtype), ladder, operator_s, fault_s)


def best_of(a: Ceilings, b: Ceilings) -> Ceilings:
    """Interference only ever slows a measurement down, so the better of two figures is the truer."""
    others, faults = dict(b.ladder), [s for s in (a.page_fault_s, b.page_fault_s) if s is not None]
    return replace(
        a,
        flops_per_s=max(a.flops_per_s, b.flops_per_s),
        ladder=tuple((size, max(rate, others.get(size, 0))) for size, rate in a.ladder),
        operator_s=min(a.operator_s, b.operator_s),
        page_fault_s=min(faults, default=None),
    )


def _is_busy(device: torch.device) -> bool:
    with watching_load(threads_to_feed(device)) as load:
        pass
    return bool(load.cause)


_KNOWN: dict[tuple[torch.device, int | None], dict[tuple[torch.dtype, str], Ceilings]] = {}


@guarded
def ceilings(
    device: torch.device | str | None = None, dtype: torch.dtype = torch.float32, *, refresh: bool = False
) -> Ceilings:
    """Measure peak FLOP/s, bandwidth by working-set size, and the cost of an operator and of a page fault.

    It takes a few seconds, and is remembered for each device, dtype and thread count until `refresh`.
    Ceilings from a busy machine are marked `disturbed`, and are measured again once it is quiet.
    """
    if dtype not in FLOAT_TYPES:
        raise ValueError(f"FLOP/s are measured in floating point, not {dtype}. Choose from {FLOAT_TYPES}.")
    kind = about(host(device).device)
    device, precision = kind.numbered(), (dtype, kind.product_precision())
    known = _KNOWN.setdefault((device, None if kind.is_accelerator else torch.get_num_threads()), {})
    earlier = None if refresh else known.get(precision)
    if earlier and (not earlier.disturbed or _is_busy(device)):
        return earlier
    memory = None if refresh else next((other for other in known.values() if not other.disturbed), None)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        with watching_load(threads_to_feed(device)) as load:
            found = _measure(device, dtype, memory)
        if load.cause and not kind.is_accelerator and found.threads > 1:
            # Threads that wait for a busy core can be a hundred times slower than one thread alone.
            with using_threads(1):
                found = best_of(found, _measure(device, dtype, memory))
    known[precision] = replace(best_of(found, earlier or found), disturbed=bool(load.cause))
    return known[precision]
