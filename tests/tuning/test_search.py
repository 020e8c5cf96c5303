"""The search, on a clock that moves only when the step says so."""

import logging
import math
import random
import signal
import time
from dataclasses import replace

import pytest
import torch

from labkit import tune
from labkit.core import clock
from labkit.core.settings import assigned
from labkit.tuning import search
from labkit.tuning.remedies import MENU, Remedy


class World(logging.Filterer):
    """Instruments leave logging's objects alone, so this one is never put back."""

    def __init__(self):
        super().__init__()
        self.time, self.calls, self.on, self.random = 0.0, 0, {}, random.Random(0)

    def offer(self, name, **traits):
        def switch(remedy):
            return assigned(self.on, **{name: True})

        parts = {"obstacle": lambda _: "", "undoing": switch, "code": lambda *_: [f"# {name}"]}
        MENU.append(type(name, (Remedy,), {"name": name, **parts, **traits}))

    def step(self, cost, value=lambda on: 1.0, noise=0.01):
        def step():
            self.calls += 1
            self.time += cost("".join(sorted(self.on))) * self.random.lognormvariate(0, noise)
            return torch.tensor(value(self.on))

        return step


@pytest.fixture
def world(monkeypatch):
    world, menu = World(), MENU.copy()
    monkeypatch.setattr(clock, "now", lambda: world.time)
    monkeypatch.setattr(search, "RACE_S", 2.0)
    monkeypatch.setenv("LABKIT_BUDGET_SCALE", "1")
    MENU.clear()
    yield world
    MENU[:] = menu


def product(**factors):
    return lambda on: 0.1 * math.prod(factors[name] for name in on)


def test_it_combines_what_helps_and_leaves_the_rest(world):
    for name in "abcd":
        world.offer(name)
    result = tune(world.step(product(a=0.5, b=0.8, c=1.0, d=1.5)))
    assert result.chosen == ("a", "b") and result.code == "# a\n# b"
    assert result.speedup.low < 2.5 < result.speedup.high and result.speedup != result.trial("a", "b").speedup
    assert [result.trial(name).verdict for name in "acd"] == ["faster", "same", "slower"]
    assert not any("d" in trial.remedies for trial in result.trials if len(trial.remedies) > 1)
    with result.applied():
        assert set(world.on) == {"a", "b"}
    assert not world.on and "Keep a + b" in str(result)


def test_remedies_that_exclude_each_other_are_swapped(world):
    world.offer("a", claims=frozenset("x"))
    world.offer("b", claims=frozenset("x"))
    world.offer("c")
    result = tune(
        world.step(lambda on: {"": 1, "a": 0.6, "b": 0.7, "c": 0.9, "ac": 0.55, "bc": 0.4}[on] / 10)
    )
    assert result.chosen == ("b", "c")


def test_a_remedy_that_the_compiler_makes_harmful_is_dropped(world):
    world.offer("a")
    world.offer("b")
    world.offer("z", slow_to_start=True)
    costs = {"": 1, "a": 0.5, "b": 0.8, "ab": 0.4, "z": 0.45, "az": 0.33, "bz": 0.2, "abz": 0.3}
    assert tune(world.step(lambda on: costs[on] / 10)).chosen == ("b", "z")


def test_remedies_that_pay_only_together_with_the_compiler(world):
    world.offer("a")
    world.offer("b")
    world.offer("z", slow_to_start=True)
    assert tune(world.step(lambda on: {"a": 0.115, "abz": 0.08}.get(on, 0.1))).chosen == ("a", "b", "z")


def test_a_lucky_winner_is_not_confirmed(world, monkeypatch):
    world.offer("a")
    confirm, costs = search.Search.confirm, World()
    costs.a = 0.08
    monkeypatch.setattr(search.Search, "confirm", lambda self: vars(costs).update(a=0.1) or confirm(self))
    result = tune(world.step(lambda on: costs.a if on else 0.1))
    assert result.trial("a").verdict == "faster" and result.leader == ("a",)
    assert (result.chosen, result.code, result.speedup.estimate) == ((), "", 1)
    assert result.summary.startswith("Nothing helps here")
    with result.applied():
        assert not world.on


def test_it_says_why_a_row_with_a_larger_speedup_is_not_kept(world):
    """The plain step is slow during the race of b, which flatters b."""
    world.offer("a", claims=frozenset("x"))
    world.offer("b", claims=frozenset("x"))
    world.b_at = -math.inf

    def cost(on):
        world.b_at = world.calls if on == "b" else world.b_at
        return {"": 0.3 if world.calls - world.b_at < 5 else 0.1, "a": 0.06, "b": 0.08}[on]

    result = tune(world.step(cost))
    assert result.chosen == ("a",) and result.trial("b").speedup.estimate > result.trial("a").speedup.estimate
    assert "The row of b has a larger speedup" in str(result)
    assert tune(world.step(product(a=0.6, b=0.8))).passed_over == ""


def test_noise_alone_seldom_gives_a_choice(world):
    for name in "abcd":
        world.offer(name)
    results = [tune(world.step(lambda on: 0.1, noise=0.2), progress=False) for _ in range(20)]
    assert sum(bool(r.chosen) for r in results) <= 3 < sum(bool(r.leader) for r in results)


def test_memory_is_never_a_reason_to_choose(world):
    world.offer("a", only_shown=True)
    result = tune(world.step(product(a=0.5)))
    assert result.trial("a").verdict == "faster" and not result.chosen


def test_the_first_call_and_the_steps_that_repay_it(world):
    world.offer("a")
    first = World()
    first.cost = [30.0]
    result = tune(world.step(lambda on: (first.cost.pop() if first.cost else 0.06) if on else 0.1, noise=0))
    assert result.trial("a").first_call == pytest.approx(30) and result.trial("a").repaid_after == 748
    assert "first call 30.0 s, repaid after 748 steps" in result.summary


@pytest.mark.parametrize("budget_s", [3, 8, 20])
def test_it_keeps_to_its_budget(world, budget_s):
    for name in "abcdefgh":
        world.offer(name)
    result = tune(world.step(lambda on: 0.1 * 0.9 ** len(on)), budget_s=budget_s)
    assert world.time <= budget_s and result.seconds == world.time
    assert bool(result.chosen) == (budget_s > 3) and "larger `budget_s`" in result.notes[0]
    assert "Nothing helps here" not in result.summary


def test_a_remedy_that_never_finishes_is_cut_off(world):
    world.offer("a")

    def step():
        world.time += 1e-3
        while world.on:
            time.sleep(0.01)
        return torch.ones(1)

    result = tune(step, budget_s=0.4)
    assert result.trial("a").reason == "the budget ran out" and not result.interrupted and not world.on


def test_an_interrupt_returns_what_is_known(world):
    world.offer("a")
    world.offer("b")
    result = tune(
        world.step(lambda on: signal.raise_signal(signal.SIGINT) if "b" in on else 0.1 - len(on) / 20)
    )
    assert result.interrupted and not result.chosen and "a was ahead" in result.summary
    assert (result.trial("a").code, result.trial("b").reason) == ("# a", "interrupted") and not world.on


def test_what_differs_or_fails_is_not_timed(world):
    for name in "abcd":
        world.offer(name)

    def value(on):
        return 1 / ("a" not in on) * (1.01 if "b" in on else math.nan if "c" in on else 1.00001 ** len(on))

    result = tune(world.step(lambda on: 0.1 / 2 ** len(on), value))
    assert [result.trial(name).verdict for name in "abcd"] == ["failed", "differs", "differs", "faster"]
    assert "ZeroDivisionError" in result.trial("a").reason and "test_search.py" in result.trial("a").reason
    assert "the result is off by 1.0%" in result.trial("b").reason and "NaN" in result.trial("c").reason


@pytest.mark.parametrize(("lossy", "verdict"), [(False, "skipped"), (True, "faster"), (0.01, "differs")])
def test_a_lossy_remedy_has_its_error_measured(world, lossy, verdict):
    world.offer("a", lossy=True)
    result = tune(world.step(product(a=0.5), lambda on: 1.03 if on else 1.0), lossy=lossy)
    assert result.trial("a").verdict == verdict
    assert ("outputs off by 3%" in result.summary) == (verdict == "faster")


@pytest.mark.parametrize(
    ("options", "words"),
    [({"budget_s": 0}, "positive"), ({"lossy": 2}, "largest error"), ({"without": ["magic"]}, "no remedy")],
)
def test_bad_options(options, words):
    with pytest.raises(ValueError, match=words):
        tune(torch.ones, 1, **options)


def test_a_step_that_cannot_be_checked_says_why():
    batches = iter(torch.arange(1.0, 99))
    changing = tune(lambda: next(batches) * 2)
    assert "disagree" in changing.summary and "`batches` (an iterator)" in changing.notes[0]
    assert "nothing to compare" in tune(lambda: None).summary and not changing.trials


def test_several_ranks_are_refused(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(RuntimeError, match="one process"):
        tune(torch.ones, 1)


def test_a_remedy_that_beats_the_best_but_not_the_plain_step_does_not_lead(world):
    for name in "abc":
        world.offer(name)
    world.b_ran = False

    def cost(on):
        world.b_ran |= on == "b"
        if on == "c":
            signal.raise_signal(signal.SIGINT)
        return {"": 0.1, "a": 0.13 if world.b_ran else 0.087, "b": 0.104}[on]

    result = tune(world.step(cost))
    assert result.leader == ("a",) and "Interrupted. a was ahead" in result.summary


def test_the_headline_agrees_with_the_table(world):
    world.offer("a")
    world.offer("b")
    result = replace(tune(world.step(product(a=0.87, b=1.04))), leader=("b",))
    assert "a was ahead" in replace(result, interrupted=True, confirmation=None).summary
    refuted = replace(result, confirmation=result.trial("b").speedup)
    assert refuted.summary.startswith("Nothing is chosen: b won") and "The row of a" in refuted.passed_over
