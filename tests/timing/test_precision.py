"""`compare(precision=…)` on a fake clock."""

import math

import numpy as np
import pytest

from labkit import compare, sweep
from labkit.core import interrupts
from labkit.timing.statistics import FEWEST_SEQUENTIAL_ROUNDS, median_interval


def test_a_race_ends_once_it_is_precise(fake):
    variants = {"a": fake.costing(0.01, 0.05), "b": fake.costing(0.009, 0.05)}
    race = compare(variants, precision=0.02, budget_s=100)
    assert race.precise and race.speedup("b").within(0.02) and fake.time < 20
    assert "±2% reached" in race.method
    assert compare(variants, precision=0.01, budget_s=100).rounds > race.rounds


def test_the_budget_ends_a_race_that_is_too_noisy_and_the_result_says_so(fake):
    race = compare({"a": fake.costing(0.01, 0.5), "b": fake.costing(0.01, 0.5)}, precision=0.01, budget_s=2)
    assert not race.precise and "±1% not reached" in str(race) and 2 <= fake.time < 2.5


@pytest.mark.parametrize(("noise", "precision"), [(0.02, 0.03), (0.05, 0.03), (0.2, 0.1)])
def test_the_interval_covers_the_truth_although_the_race_stops_early(fake, noise, precision):
    variants = {"a": fake.costing(0.0107, noise), "b": fake.costing(0.01, noise)}
    found = [compare(variants, precision=precision, budget_s=60, progress=False) for _ in range(300)]
    assert all(race.precise for race in found)
    assert sum(race.speedup("b").low <= 1.07 <= race.speedup("b").high for race in found) >= 285


def test_a_sequential_interval_survives_a_look_after_every_sample_and_a_fixed_one_does_not():
    runs = np.exp(np.random.default_rng(0).standard_t(2, (300, 120)))

    def ever_wrong(samples, sequential):
        looks = (median_interval(samples[:n], sequential) for n in range(1, len(samples)))
        return any(not low <= 1 <= high for _, low, high in looks)

    assert sum(ever_wrong(run, True) for run in runs) <= 15 < sum(ever_wrong(run, False) for run in runs)


def test_the_fewest_rounds_are_the_fewest_that_give_an_interval():
    samples = range(1, FEWEST_SEQUENTIAL_ROUNDS + 1)
    assert median_interval(samples, sequential=True)[1:] == (1, FEWEST_SEQUENTIAL_ROUNDS)
    assert median_interval(samples[:-1], sequential=True)[1:] == (0, math.inf)


def test_a_variant_far_behind_is_no_longer_sampled(fake):
    variants = {"a": fake.costing(0.01, 0.1), "slow": fake.costing(1, 0.1), "b": fake.costing(0.01, 0.1)}
    race = compare(variants, precision=0.02, budget_s=100)
    assert race.far_behind == ("slow",) and race.precise and "far behind" in race.method
    assert len(race.timings["slow"].samples) == FEWEST_SEQUENTIAL_ROUNDS < len(race.timings["b"].samples)
    assert race.verdict("slow") == "slower" and race.verdict("b", over="slow") == "faster"


def test_without_a_precision_every_variant_runs_every_round(fake):
    race = compare({"a": fake.costing(0.01), "slow": fake.costing(0.1)})
    assert len(race.timings["slow"].samples) == race.rounds > FEWEST_SEQUENTIAL_ROUNDS
    assert not race.far_behind and not race.precise


def test_one_variant_alone_and_a_sweep_take_a_precision_too(fake):
    (race,) = sweep({"a": fake.costing(0.01, 0.1)}, [1], precision=0.02, budget_s=100).comparisons
    median, low, high = race.seconds_interval("a")
    assert race.precise and median / 1.02 <= low <= high <= median * 1.02 and fake.time < 50


@pytest.mark.parametrize("precision", [0, 1, 3, -0.1, "2%", True, math.nan])
def test_a_bad_precision_is_explained(precision):
    with pytest.raises(ValueError, match="0.02 for ±2%"):
        compare({"a": int}, precision=precision)


def test_no_race_starts_once_a_stop_is_requested(monkeypatch):
    monkeypatch.setattr(interrupts.stop_requested, "is_set", lambda: True)
    with pytest.raises(KeyboardInterrupt):
        compare({"a": int})
