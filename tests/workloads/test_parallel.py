from dataclasses import replace
from itertools import islice

import pytest
import torch
import torch.nn.functional as F

from labkit.workloads import parallel, ranks, tuning
from tests.workloads.strategies import data_parallel, model_parallel

pytestmark = pytest.mark.skipif(ranks.obstacle() is not None, reason=str(ranks.obstacle()))

STRATEGIES = {"data": data_parallel, "model": model_parallel}


def task(device="cpu"):
    # An odd batch, so that the two ranks' shares differ in size.
    data = [(x.double(), y) for x, y in islice(tuning.batches(33, device=device), 7)]
    return tuning.network().double().to(device), data


@pytest.fixture(scope="module")
def runs():
    return parallel.train_in_parallel(STRATEGIES, *task())


def test_gradients_equal_those_of_one_process(runs):
    model, data = task()
    F.cross_entropy(model(data[0][0]), data[0][1]).backward()
    expected = {name: p.grad for name, p in model.named_parameters()}
    front, back = runs["model"].gradients
    assert front and back and not front.keys() & back.keys()
    assert len(runs["data"].gradients) == 2
    for gradients in *runs["data"].gradients, front | back, *runs[parallel.ALONE].gradients:
        torch.testing.assert_close(gradients, expected, rtol=1e-9, atol=1e-13)


def test_training_ends_on_the_same_weights_as_in_one_process(runs):
    model, data = task()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for x, y in data:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    for run in runs.values():
        torch.testing.assert_close(run.model.state_dict(), model.state_dict())
        assert len(run.samples) == 2


def test_a_longer_budget_adds_samples_and_leaves_the_weights(runs, monkeypatch):
    monkeypatch.setenv("LABKIT_BUDGET_SCALE", "3")
    longer = parallel.train_in_parallel({"model": model_parallel}, *task())["model"]
    assert len(longer.samples) == 3 * len(runs["model"].samples)
    torch.testing.assert_close(longer.model.state_dict(), runs["model"].model.state_dict())


def test_half_the_layers_need_less_memory(runs):
    assert 0 < max(runs["model"].peak_bytes) < runs[parallel.ALONE].peak_bytes[0]


def test_speedup_pairs_the_turns(runs):
    slow = replace(runs["data"], samples=(2, 4, 6, 8, 10, 12))
    assert replace(slow, samples=(1, 2, 3, 4, 5, 6)).speedup(over=slow).estimate == pytest.approx(2)


def test_wrong_or_missing_gradients_are_caught(runs):
    expected = runs[parallel.ALONE].gradients[0]
    doubled = replace(runs["data"], gradients=(expected, {key: 2 * g for key, g in expected.items()}))
    with pytest.raises(ValueError, match="gives rank 1 a gradient for .* that differs"):
        parallel._check_gradients("summed", doubled, expected)
    cut = replace(runs["model"], gradients=({}, runs["model"].gradients[1]))
    with pytest.raises(ValueError, match="no rank a gradient"):
        parallel._check_gradients("cut", cut, expected)


def test_bad_requests_are_refused():
    with pytest.raises(ValueError, match="names the baseline"):
        parallel.train_in_parallel({parallel.ALONE: data_parallel}, *task())
    with pytest.raises(ValueError, match="data is empty"):
        parallel.train_in_parallel(STRATEGIES, tuning.network(), [])


@pytest.mark.gpu
def test_a_model_on_cuda_is_trained_on_the_cpu_and_stays_where_it_was():
    model, data = task("cuda")
    runs = parallel.train_in_parallel(STRATEGIES, model, data)
    assert model[0].weight.is_cuda and not runs["data"].model[0].weight.is_cuda
