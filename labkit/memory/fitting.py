"""`largest_batch`: the largest size whose forecast fits, found with few forecasts."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

from labkit.core.call import require_callable
from labkit.memory.forecasting import forecast
from labkit.units import format_bytes

LARGEST = 2**30
_MOST_GROWTH = 32  # from one try to the next, since `build` may loop over the batch
_GUESSES = 8  # after these, the gap is halved
_UNITS = {"B": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("KMGT", 1)
    for suffix, base in (("B", 1000), ("IB", 1024))
}


def bytes_in(memory: int | float | str) -> int:
    """A number of bytes, or a text such as "24GiB" or "1.5 GB"."""
    count: Any = memory
    if isinstance(memory, str):
        typed = re.fullmatch(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*([A-Z]+)\s*", memory.upper())
        count = float(typed[1]) * _UNITS[typed[2]] if typed and typed[2] in _UNITS else None
    if isinstance(count, bool) or not isinstance(count, int | float) or not 1 <= count < math.inf:
        raise ValueError(
            f'memory must be a number of bytes, or a size with its unit, such as "24GiB" or "7.5 GB". '
            f"Got {memory!r}."
        )
    return int(count)


def last_that_fits(needs: Callable[[int], int], limit: int) -> int:
    """The largest `n` with `needs(n) <= limit`, or 0. `needs` must never fall as `n` rises.

    Memory grows along a few straight lines, so the line through the last two tries soon lands on the answer.
    The search starts at 2, because BatchNorm refuses to train on a batch of 1.
    """
    fits, too_large, n = 0, LARGEST + 1, 2
    tried: list[tuple[int, int]] = []
    while too_large - fits > 1:
        tried.append((n, needs(n)))
        fits, too_large = (n, too_large) if tried[-1][1] <= limit else (fits, n)
        (a, at_a), (b, at_b) = tried[-2:] if len(tried) > 1 else tried * 2
        if at_a == at_b or len(tried) > _GUESSES:
            guess = (fits + too_large) // 2
        else:
            guess = b + (limit - at_b) * (b - a) // (at_b - at_a)
        n = max(fits + 1, min(guess, too_large - 1, _MOST_GROWTH * fits))
    return fits


def largest_batch(build: Callable[[int], Callable[[], Any]], memory: int | float | str) -> int:
    """The largest `n` for which `forecast(build, n)` fits in `memory`, such as "24GiB".

    It counts tensors only, so pass a little less than the card has.
    """
    require_callable(build, "largest_batch")
    limit, needed = bytes_in(memory), {}

    def needs(n: int) -> int:
        needed[n] = forecast(build, n).high_water_bytes
        return needed[n]

    if not (largest := last_that_fits(needs, limit)):
        raise ValueError(
            f"Not even a batch of 1 fits in {format_bytes(limit)}: it needs {format_bytes(needed[1])}. "
            "`forecast(build, 1)` shows what takes the memory."
        )
    if largest == LARGEST:
        raise ValueError(
            f"A batch of {LARGEST:,} still fits in {format_bytes(limit)}. Check that `build(n)` makes its "
            "batch from `n`."
        )
    return largest
