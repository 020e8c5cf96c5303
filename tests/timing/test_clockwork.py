"""The timing logic, against a fake clock."""

import io
import itertools

import pytest
import torch

from labkit import compare, sweep
from labkit.core import call
from labkit.timing import progress


def test_finds_a_small_difference_on_a_drifting_machine(fake):
    def drifting(seconds):
        return fake.costing(lambda: seconds * (1 + 3 * fake.time), noise=0.01)

    result = compare({"a": drifting(1.05e-3), "b": drifting(1e-3), "c": drifting(1.05e-3)}, budget_s=2)
    assert result.speedup("b").estimate == pytest.approx(1.05, abs=0.01)
    assert [result.verdict(name) for name in "abc"] == ["same", "faster", "same"]
    assert result.verdict("c", over="b") == "slower"
    assert result.fastest == "b"


def test_wild_noise_is_unresolved(fake):
    swings = itertools.cycle([0.1, 10])
    result = compare({"a": fake.costing(1), "b": fake.costing(lambda: next(swings))}, budget_s=0.1)
    assert (result.rounds, result.verdict("b")) == (6, "unresolved")


def test_compilation_is_reported_apart_and_never_sampled(fake):
    costs = itertools.chain([20, 0.001, 5], itertools.repeat(0.001))
    result = compare({"jit": fake.costing(lambda: next(costs))}, budget_s=0.1)
    assert result.first_call("jit") == 20
    assert max(result.timings["jit"].samples) == pytest.approx(0.001)


def test_short_calls_are_batched_and_the_budget_is_kept(fake):
    result = compare({"tiny": fake.costing(1e-6), "long": fake.costing(1e-2)}, budget_s=0.5)
    assert result.timings["tiny"].calls_per_sample >= 300
    assert result.timings["long"].calls_per_sample == 1
    assert result.seconds("tiny") == pytest.approx(1e-6)
    assert 0.5 <= fake.time < 0.65


def test_the_order_is_shuffled(fake):
    log = []
    compare({n: fake.costing(lambda n=n: log.append(n) or 1e-3) for n in "ab"}, budget_s=0.5)
    assert set(zip(log[-200::2], log[-199::2], strict=True)) == {("a", "b"), ("b", "a")}


def test_making_inputs_is_never_timed(fake, monkeypatch):
    copy = call.clone_tree
    monkeypatch.setattr(call, "clone_tree", lambda args: fake.costing(1)() or copy(args))
    result = compare({"a": lambda x: fake.costing(1e-3)(x.add_(1))}, inputs=lambda: (torch.ones(3),))
    assert [result.seconds("a"), result.first_call("a")] == pytest.approx([1e-3, 1e-3])


def interrupting(fake, at):
    def cost():
        if fake.time > at:
            raise KeyboardInterrupt
        return 0.01

    return fake.costing(cost)


def test_an_interrupt_keeps_the_finished_rounds(fake):
    result = compare({"a": fake.costing(0.01), "b": interrupting(fake, 1)}, budget_s=100)
    assert result.interrupted and "interrupted" in str(result)
    assert len(result.timings["a"].samples) == len(result.timings["b"].samples) > 6


def test_an_interrupt_before_any_round_passes_through(fake):
    with pytest.raises(KeyboardInterrupt):
        compare({"a": interrupting(fake, 0)})


def test_an_interrupt_ends_a_sweep(fake):
    result = sweep({"a": interrupting(fake, 1.5)}, [1, 2, 3], budget_s=1)
    assert result.interrupted and result.values == (1, 2)


def test_sweep_takes_variants_for_each_value(fake):
    result = sweep(lambda n: {"a": fake.costing(n * 1e-3), "b": fake.costing(1e-3)}, [1, 4], parameter="n")
    assert [result.at(n).speedup("b").estimate for n in (1, 4)] == pytest.approx([1, 4])
    with pytest.raises(KeyError, match="n = 2 was not measured"):
        result.at(2)


def test_progress_is_shown_unless_switched_off(fake, monkeypatch):
    stream = io.StringIO()
    monkeypatch.setattr(progress, "DELAY_S", 0)
    monkeypatch.setattr(progress, "open_stream", lambda: stream)
    compare({"a": fake.costing(1)}, title="Quiet", progress=False)
    compare({"a": fake.costing(1)}, title="Loud")
    assert "Loud" in stream.getvalue() and "Quiet" not in stream.getvalue()
