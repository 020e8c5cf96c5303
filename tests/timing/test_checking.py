"""`compare` says exactly what it compared."""

import collections
import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from labkit import ResultsDiffer, compare, sweep
from labkit.core.agreement import Tolerance, agreement, difference, summary
from labkit.views import html


def race(variants, *args, **options):
    return compare(variants, inputs=lambda: args, budget_s=0.01, **options)


def stepping(model, rate=0.1, **zeroing):
    optimizer, x = torch.optim.SGD(model.parameters(), rate), torch.ones(2, 4)

    def step():
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad(**zeroing)

    return step


def test_nothing_to_compare_is_not_checked():
    model = nn.Linear(4, 4)
    for result in (
        race({"a": lambda: None, "b": lambda: None}),
        race(dict.fromkeys("ab", lambda x: None), torch.ones(2)),  # an argument that nobody touched
        race(dict.fromkeys("ab", lambda: (model, None, torch.empty(0)))),
        race({"a": stepping(model), "b": stepping(copy.deepcopy(model), 0.2)}, restore=True),
    ):
        assert not result.checked and "not checked" in result.method and "agree" not in result.method


def test_variants_without_a_result_are_compared_by_their_arguments_gradients():
    leaf, backward = torch.ones(3, requires_grad=True), lambda t: t.sum().backward()
    assert "arguments' gradients agree" in race(dict.fromkeys("ab", backward), leaf).method
    with pytest.raises(ResultsDiffer, match="gradient of the argument t has 7 where 1"):
        race({"a": backward, "b": lambda t: backward(7 * t)}, leaf)


@pytest.mark.parametrize("fused", [False, True])
def test_by_default_state_is_shared_and_the_result_says_that_weights_changed(fused):
    layer = nn.Linear(4, 4)
    layer(torch.ones(4)).sum().backward()
    variants, before = {"Adam": torch.optim.Adam(layer.parameters(), fused=fused).step}, layer.weight.clone()
    result = race(variants)
    assert result.changed_weights == 2 and "the race changed 2 weight tensors" in result.method
    assert not torch.equal(layer.weight, before)
    assert (
        not race(variants, restore=True).changed_weights
        and not race({"a": layer}, torch.ones(4)).changed_weights
    )


@pytest.mark.parametrize("order", [1, -1])
def test_with_restore_a_variant_that_leaves_the_weights_alone_differs(order):
    variants = [("step", stepping(nn.Linear(4, 4), 1e-6)), ("nothing", lambda: None)]
    with pytest.raises(ResultsDiffer, match="one of them changes the weights"):
        race(dict(variants[::order]), restore=True)


def test_with_restore_shared_weights_and_gradients_are_compared():
    model = nn.Linear(4, 4)
    same = race({"a": stepping(model), "b": stepping(model, set_to_none=False)}, restore=True)
    assert same.checked and same.compared == {"b": ("weights",)}
    with pytest.raises(ResultsDiffer, match=r"`model.weight`"):
        race({"a": stepping(model), "b": stepping(model, 0.2)}, restore=True)
    with pytest.raises(ResultsDiffer, match="the gradient of"):
        race({k: lambda k=k: (model.weight.sum() * len(k)).backward() for k in ("a", "bb")}, restore=True)


def test_a_gradient_that_is_only_rounding_error_is_no_difference():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(64, 4)  # the bias has no effect
    variants = {
        "a": lambda: model(x).exp().sum().backward(),
        "b": lambda: model(x.flip(0)).exp().sum().backward(),
    }
    assert race(variants, restore=True).compared == {"b": ("gradients",)}


def test_python_floats_get_the_tolerance_of_where_they_came_from():
    v = torch.randn(10_000, generator=torch.Generator().manual_seed(0))
    single, double = (v * v).sum().item(), (v.double() @ v.double()).item()
    assert not difference(single, (v @ v).item()) and not difference(single, double)
    assert difference(double * (1 + 1e-6), double) and difference(1.00001, 1.0)
    assert difference(torch.tensor(single * 1.01).item(), single)


def test_float8():
    assert race(dict.fromkeys("ab", lambda x: x.to(torch.float8_e4m3fn)), torch.randn(100)).checked


def test_a_floor_and_a_lossy_variant_race_while_the_rest_are_checked():
    variants = {
        "copy": torch.clone,
        "rough": lambda x: x * 2.02,
        "exact": lambda x: x * 2,
        "sum": lambda x: x + x,
    }
    options = {"floors": ["copy"], "lossy": ["rough"]}
    result = race(variants, torch.randn(100), **options)
    assert result.errors == {"rough": pytest.approx(0.01, rel=1e-3)} and result.compared == {
        "sum": ("results",)
    }
    assert result.baseline == "copy" != result.fastest
    swept = sweep(variants, [4], inputs=lambda n: (torch.ones(n),), budget_s=0.01, **options)
    for text in (str(result), html(result), str(swept), html(swept)):
        assert "lossy: off by 1%" in text and "a floor: not checked" in text and "results agree" in text
    for name, wrong in {"sum": torch.neg, "rough": lambda x: x[1:]}.items():
        with pytest.raises(ResultsDiffer, match=f"'{name}' differs from 'exact'"):
            race(variants | {name: wrong}, torch.randn(100), **options)


def test_bad_names():
    with pytest.raises(ValueError, match="lossy names 'c'.*Choose from"):
        race({"a": int, "b": int}, lossy=["c"])
    with pytest.raises(ValueError, match="Every variant"):
        race({"a": int}, floors="a")


@given(st.integers(1, 100_000), st.floats(0, 1, exclude_max=True))
def test_a_summary_shows_a_change_to_any_one_element(size, place):
    t = torch.ones(size)
    other = t.clone()
    other[int(place * size)] = 2
    assert agreement(summary(other), summary(t), Tolerance()).problem
    assert not agreement(summary(t.clone()), summary(t), Tolerance()).problem


def test_updates_are_compared_however_small_and_whatever_adam_makes_of_rounding():
    torch.manual_seed(0)
    model, x = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True), torch.randn(4, 3, 16)

    def adam(pieces=1, **options):
        optimizer = torch.optim.AdamW(model.parameters(), **options)

        def step():
            for piece in x.chunk(pieces):
                model(piece).exp().sum().backward()
            optimizer.step()

        return step

    assert race({"whole": adam(), "halves": adam(2)}, restore=True).checked
    with pytest.raises(ResultsDiffer, match="updates of the weights differ"):
        race({"down": adam(lr=2e-6), "up": adam(lr=2e-6, maximize=True)}, restore=True)


def test_neither_a_count_nor_a_mask_loosens_the_check():
    assert difference(100_005.0, 100_000.0)
    assert difference(torch.tensor([5, -7, -1e9]), torch.tensor([1, 2, -1e9]))


def test_unusual_arguments_and_results():
    jagged = torch.nested.nested_tensor(
        [torch.ones(2), torch.ones(3)], layout=torch.jagged, requires_grad=True
    )
    assert race({"a": lambda t: t * 2, "b": lambda t: t + t}, jagged).checked
    tagged = torch.ones(2)
    tagged.scale = 2
    assert race(dict.fromkeys("ab", lambda t: collections.deque([t * t.scale])), tagged).checked


class Output:
    def __init__(self, values):
        self.values = values


class Elementwise(Output):
    def __eq__(self, other):
        return self.values == other.values


@pytest.mark.parametrize("restore", [False, True])
@pytest.mark.parametrize(
    "hand_back", [lambda t: t, Output, Elementwise, torch.clone, torch.Tensor.numpy, torch.sum]
)
def test_a_variant_must_write_all_of_a_shared_buffer(hand_back, restore):
    x, y = torch.randn(2, 1000)
    out = x + y  # as after trying it once

    def adding(count):
        return lambda: hand_back((torch.add(x[:count], y[:count], out=out[:count]), out)[1])

    with pytest.raises(ResultsDiffer, match="write every element"):
        compare({"all": adding(1000), "a few": adding(10)}, budget_s=0.01, restore=restore)
    assert compare({"all": adding(1000), "too": adding(1000)}, budget_s=0.01, restore=restore).checked
    assert torch.equal(out, x + y)


def test_an_argument_that_holds_the_result_already():
    x = torch.randn(1000)
    variants = {"all": lambda x, out: torch.neg(x, out=out), "none": lambda x, out: out}
    with pytest.raises(ResultsDiffer, match="write every element"):
        compare(variants, inputs=lambda: (x, -x), budget_s=0.01)


def test_an_object_is_compared_as_it_was_when_it_was_returned():
    x, out = torch.randn(100), torch.zeros(100)
    variants = {"neg": lambda: Output(torch.neg(x, out=out)), "abs": lambda: Output(torch.abs(x, out=out))}
    with pytest.raises(ResultsDiffer, match="the result.values"):
        compare(variants, budget_s=0.01)
