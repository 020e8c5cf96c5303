import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from labkit.timing.statistics import Speedup, median_interval, paired_speedup

times = st.floats(1e-9, 1e3)


@pytest.mark.parametrize(("n", "low", "high"), [(6, 1, 6), (9, 2, 8), (20, 6, 15), (100, 40, 61)])
def test_the_interval_has_the_sign_tests_ranks(n, low, high):
    assert median_interval(range(1, n + 1))[1:] == (low, high)


def test_five_samples_give_no_interval():
    assert median_interval([1, 2, 3, 4, 5]) == (3, 0, math.inf)


def test_the_interval_covers_the_truth_under_heavy_tails():
    rng = np.random.default_rng(0)
    intervals = [median_interval(np.exp(rng.standard_t(2, 40))) for _ in range(1000)]
    assert 940 <= sum(low <= 1 <= high for _, low, high in intervals) <= 985


@given(st.lists(st.tuples(times, times), min_size=6, max_size=40))
def test_swapping_the_variants_inverts_the_speedup(pairs):
    a, b = zip(*pairs, strict=True)
    forth, back = paired_speedup(a, b), paired_speedup(b, a)
    assert forth.estimate * back.estimate == pytest.approx(1)
    assert forth.low * back.high == pytest.approx(1)


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [(1.03, 1.2, "faster"), (0.5, 0.9, "slower"), (0.99, 1.01, "same"), (1.005, 1.1, "unresolved")],
)
def test_verdicts(low, high, verdict):
    assert Speedup((low + high) / 2, low, high).verdict == verdict


def test_a_cost_on_few_calls_is_not_hidden_unless_both_sides_have_it():
    def times(usual, every):
        return [usual + 20 * (n % every == 0) for n in range(200)]

    assert paired_speedup([1.0] * 200, times(0.5, 10)).verdict == "unresolved"
    assert paired_speedup(times(1.0, 11), times(0.5, 10)).verdict == "faster"
