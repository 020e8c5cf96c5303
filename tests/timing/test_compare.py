"""Inputs, result checks and bad input, on real tensors."""

import gc
import math
import weakref

import numpy as np
import pytest
import torch

from labkit import ResultsDiffer, compare, sweep
from labkit.core import call, clock
from labkit.timing import VariantFailed, inputs


def race(variants, *args, **options):
    return compare(variants, inputs=lambda: args, budget_s=0.01, **options)


@pytest.mark.parametrize(
    "write",
    [lambda x: x.add_(1), lambda x: x.data.add_(1), lambda x: np.add(x.numpy(), 1, out=x.numpy())],
    ids=["in place", "data", "numpy"],
)
def test_every_call_of_a_mutating_variant_gets_fresh_inputs_with_their_strides(write):
    x, seen = torch.zeros(4, 6)[:, ::2].t(), set()

    def variant(batch):
        seen.add((float(batch["x"].sum()), batch["x"].stride()))
        write(batch["x"])

    assert race({"a": variant}, {"x": x}).timings["a"].mutates
    assert seen == {(0.0, x.stride())}
    assert not x.any()


def test_a_variant_that_writes_only_once_warm_is_noticed():
    seen = []

    def variant(x):
        seen.append(float(x))
        if len(seen) > 1:
            x += 1

    result = race({"a": variant}, torch.zeros(()))
    assert result.timings["a"].mutates and not any(seen[-result.rounds :])


def test_objects_that_cannot_be_copied_are_made_anew():
    class Batch:
        def __init__(self):
            self.x = torch.zeros(2)

    seen = set()
    compare({"a": lambda b: seen.add(float(b.x.add_(1)[0]))}, inputs=lambda: (Batch(),), budget_s=0.01)
    assert seen == {1.0}


def test_an_input_keeps_the_graph_behind_it():
    w = torch.ones(2, requires_grad=True)
    compare({"backward": lambda loss: loss.backward()}, inputs=lambda: ((w * w).sum(),), budget_s=0.01)
    assert w.grad.min() > 2


def test_fresh_inputs_take_bounded_memory(monkeypatch):
    alive, most, copy = weakref.WeakSet(), [], call.clone_tree

    def counted(args):
        twin = copy(args)
        alive.add(twin[0][0].untyped_storage())
        most.append(len(alive))
        return twin

    monkeypatch.setattr(call, "clone_tree", counted)
    race({"touch": lambda x: x[0].add_(1)}, torch.zeros(inputs.BATCH_BYTES // 16))
    assert max(most) <= 4


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda x: {"y": [x + 1]}, r"\['y'\]\[0\] has 2 where 1"),
        (lambda x: {"y": [x[:1]]}, "shape"),
        (lambda x: {"y": [x * math.nan]}, "NaN"),
        (lambda x: {"z": [x]}, "holds"),
        (lambda x: None, "holds|is a"),
    ],
)
def test_differing_results_are_refused(other, words):
    with pytest.raises(ResultsDiffer, match=f"'b' differs from 'a'.*({words})"):
        race({"a": lambda x: {"y": [x]}, "b": other}, torch.ones(3))
    assert not race({"a": lambda x: x, "b": other}, torch.ones(3), check=False).checked


def test_nan_in_every_variant_is_no_agreement():
    with pytest.raises(ValueError, match="'a' cannot be the baseline.*NaN"):
        race({"a": torch.log, "b": torch.log}, -torch.ones(2))


def test_tiny_values_are_still_compared():
    with pytest.raises(ResultsDiffer):
        race({"a": lambda x: x, "b": lambda x: 2 * x}, torch.full((3,), 1e-9))


def test_a_shared_output_buffer_does_not_hide_a_difference():
    out = torch.empty(2)
    with pytest.raises(ResultsDiffer):
        race(
            {"a": lambda x: torch.add(x, 1, out=out), "b": lambda x: torch.add(x, 2, out=out)}, torch.ones(2)
        )


def test_variants_without_a_result_are_judged_by_what_they_wrote():
    def adding(amount):
        def variant(x):
            x += amount

        return variant

    with pytest.raises(ResultsDiffer):
        race({"a": adding(1), "b": adding(2)}, torch.ones(2))


def test_rounding_dropout_and_infinities_agree():
    x = torch.randn(64, 64)
    assert race({"a": lambda x: x @ x, "b": lambda x: (x.double() @ x.double()).float()}, x).checked
    assert race(dict.fromkeys("ab", torch.nn.Dropout()), x).checked
    assert race(dict.fromkeys("ab", lambda x: (x.abs() / 0, "text", 3, np.ones(2))), x).checked


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: compare({}), ValueError, "no variants"),
        (lambda: compare([abs]), TypeError, "must map names"),
        (lambda: compare({"a": 3}), TypeError, "'a' is a int"),
        (lambda: compare({1: abs}), TypeError, "not a string"),
        (lambda: compare({"a": abs}, inputs=(1,)), TypeError, "inputs must be a callable"),
        (lambda: compare({"a": abs}, inputs=lambda: torch.ones(1)), TypeError, "must return a tuple"),
        (lambda: sweep({"a": abs}, []), ValueError, "no values"),
        (lambda: race({"a": abs}, 1).speedup("b"), KeyError, "Choose from"),
        *[
            (lambda bad=bad: compare({"a": int}, budget_s=bad), ValueError, "budget_s")
            for bad in (0, -1, math.nan, math.inf, "2", None, True)
        ],
    ],
)
def test_bad_input(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_a_bad_scale_is_named(monkeypatch):
    monkeypatch.setenv("LABKIT_BUDGET_SCALE", "fast")
    with pytest.raises(ValueError, match="LABKIT_BUDGET_SCALE"):
        compare({"a": int})


def test_a_failing_variant_is_named_and_nothing_is_left_behind():
    def settings():
        return (
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            gc.isenabled(),
            torch.get_rng_state().tolist(),
        )

    calls = iter(range(3))

    def vandal():
        torch.set_num_threads(3)
        torch.set_grad_enabled(False)
        torch.rand(1)
        return 1 / (2 - next(calls))

    before = settings()
    with pytest.raises(VariantFailed, match="'vandal' raised ZeroDivisionError") as caught:
        race({"vandal": vandal})
    assert caught.value.__cause__.__traceback__ is not None
    assert settings() == before


def test_runs_on_meta():
    result = race({"a": torch.add, "b": torch.Tensor.add_}, *torch.ones(2, 3, device="meta"))
    assert [result.timings[name].mutates for name in "ab"] == [False, True]


@pytest.mark.gpu
def test_on_cuda_the_queue_is_drained():
    x = torch.randn(2048, 2048, device="cuda")
    assert race({"a": lambda: x @ x}).device == str(x.device)
    assert torch.cuda.current_stream().query()
    assert clock.gpu_seconds(torch.mm, lambda: (x, x), x.device) > 0
