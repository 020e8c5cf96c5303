"""From paired samples to a ratio, an interval and a verdict."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from labkit.core.results import printable
from labkit.units import format_ratio

Verdict = Literal["faster", "slower", "same", "unresolved"]

FEWEST_ROUNDS = 6  # with fewer, not even the smallest and largest sample enclose the median 95% of the time
FEWEST_SEQUENTIAL_ROUNDS = 9  # the same for an interval that may be looked at after every round
SAME_WITHIN = 0.02


@dataclass(frozen=True)
class Speedup:
    """The baseline's time over a variant's, with its 95% interval."""

    estimate: float
    low: float
    high: float

    @property
    def verdict(self) -> Verdict:
        if self.low >= 1 / (1 + SAME_WITHIN) and self.high <= 1 + SAME_WITHIN:
            return "same"
        # Code and data placement alone move a time by a little, so clearing exactly 1 is not enough.
        margin = 1 + SAME_WITHIN / 2
        if self.low > margin:
            return "faster"
        return "slower" if self.high < 1 / margin else "unresolved"

    def within(self, precision: float) -> bool:
        """Whether both ends of the interval are this close to the estimate: 0.03 means 3%."""
        return self.estimate / (1 + precision) <= self.low and self.high <= self.estimate * (1 + precision)

    @property
    def interval(self) -> str:
        if math.isinf(self.high):
            return "too few rounds"
        return f"{format_ratio(self.low)[:-1]} to {format_ratio(self.high)[:-1]}"

    def __str__(self) -> str:
        return printable(f"{format_ratio(self.estimate)} ({self.interval})")


def _outside_fixed(n: int) -> int:
    """How many of `n` samples lie beyond each end of the interval, by the sign test. -1 if `n` is too few."""
    k = np.arange(1, n // 2 + 1)
    log_binomials = np.concatenate([[0.0], np.cumsum(np.log((n - k + 1) / k))])
    return int(np.searchsorted(np.cumsum(np.exp(log_binomials - n * math.log(2))), 0.025, "right")) - 1


def _outside_sequential(n: int) -> int:
    """The same for an interval that holds the median after every sample at once, 95% of the time.

    A sample falls below the true median as a fair coin falls heads. `log_odds(k)` says how much better a
    biased coin, averaged over a Beta(2, 2) prior, explains k heads in n tosses. For a fair coin those odds
    are a martingale, so by Ville's inequality the chance that they ever reach 20 is at most 1 in 20.
    """

    def log_odds(k: int) -> float:
        beta = math.lgamma(k + 2) + math.lgamma(n - k + 2) - math.lgamma(n + 4)
        return n * math.log(2) + math.log(6) + beta

    return bisect_left(range(n // 2 + 1), True, key=lambda k: log_odds(k) < math.log(20)) - 1


def median_interval(
    samples: Sequence[float] | np.ndarray, sequential: bool = False
) -> tuple[float, float, float]:
    """The median of positive samples and its 95% interval. No distribution is assumed.

    A `sequential` interval is about half as wide again, and stays valid if the samples decided when to stop.
    """
    ordered, n = np.sort(samples), len(samples)
    median = math.sqrt(ordered[(n - 1) // 2] * ordered[n // 2])
    outside = _outside_sequential(n) if sequential else _outside_fixed(n)
    if outside < 0:
        return median, 0.0, math.inf
    return median, float(ordered[outside]), float(ordered[-1 - outside])


def _pauses(samples: np.ndarray) -> int:
    return int((samples > 3 * np.median(samples)).sum())


def paired_speedup(baseline: Sequence[float], variant: Sequence[float], sequential: bool = False) -> Speedup:
    """Divide within each round that both ran in, so that whatever slowed that whole round cancels.

    A median hides a cost that comes on few calls, such as a flush in every tenth. The machine's own pauses
    fall on both sides alike. If one side has nearly all of them, and the ratio of the sums tells another
    story than the median, the interval reaches to that ratio.
    """
    rounds = min(len(baseline), len(variant))
    ours, theirs = np.asarray(variant[:rounds]), np.asarray(baseline[:rounds])
    estimate, low, high = median_interval(theirs / ours, sequential)
    fewer, more = sorted(map(_pauses, (ours, theirs)))
    in_all = float(theirs.sum() / ours.sum())
    if more >= 10 * max(fewer, 1) and (low > 1 >= in_all or high < 1 <= in_all or low <= 1 <= high):
        low, high = min(low, in_all), max(high, in_all)
    return Speedup(estimate, low, high)


# Student's t for a 95% interval, from 1 to 9 degrees of freedom. The last is on the safe side for more.
_STUDENT = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)


def mean_speedup(baseline: Sequence[float], variant: Sequence[float]) -> Speedup:
    """For pairs that are too few for the sign test, and are each the average of many steps."""
    logs = np.log(np.divide(baseline, variant))
    if len(logs) < 2:
        return Speedup(math.exp(logs[0]), 0.0, math.inf)
    reach = _STUDENT[: len(logs) - 1][-1] * logs.std(ddof=1) / math.sqrt(len(logs))
    return Speedup(*(math.exp(logs.mean() + side * reach) for side in (0, -1, 1)))


def spread_of_repeats(groups: Sequence[Sequence[float]]) -> float:
    """The standard deviation of a time's logarithm, from groups that each timed one thing: 0.1 is 10%."""
    repeated = [np.log(group) for group in groups if len(group) > 1]
    squares = sum(len(logs) * logs.var() for logs in repeated)
    return math.sqrt(squares / max(1, sum(len(logs) - 1 for logs in repeated)))
