"""A step whose learning-rate scheduler has ended gets one sentence, with the cure."""

import traceback

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import labkit
from labkit.core.schedulers import SchedulerFinished
from labkit.views import html

TOTAL = 10
QUICKLY = {"without": ["torch.compile", "threads"], "budget_s": 1e3}


def one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=TOTAL)


def from_a_table(optimizer):
    return lr_scheduler.LambdaLR(optimizer, ([1.0] * (TOTAL + 1)).__getitem__)


def trained(steps, schedule=one_cycle):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = schedule(optimizer)

    def step():
        optimizer.zero_grad()
        model(torch.ones(2, 4)).square().sum().backward()
        optimizer.step()
        scheduler.step()

    for _ in range(steps):
        step()
    return step, scheduler


@pytest.mark.parametrize(
    ("steps", "schedule"), [(TOTAL, one_cycle), (TOTAL - 2, one_cycle), (TOTAL, from_a_table)]
)
def test_tune_says_so_and_leaves_the_scheduler_as_it_was(steps, schedule):
    step, scheduler = trained(steps, schedule)
    result = labkit.tune(step, **QUICKLY)
    assert f"a {type(scheduler).__name__}, finished" in result.summary and "new scheduler" in html(result)
    assert not result.trials and result.code == "" and scheduler.last_epoch == steps
    with result.applied() as same:
        assert same is step and labkit.plot(result).data


def test_a_scheduler_that_ends_during_a_trial_is_not_held_against_the_remedy(monkeypatch):
    step, scheduler = trained(0)
    monkeypatch.setattr(
        "labkit.tuning.search.Search._try", lambda *_: [scheduler.step() for _ in range(TOTAL + 1)]
    )
    result = labkit.tune(step, **QUICKLY)
    assert "finished its 10 steps" in result.summary and not result.rejected


@pytest.mark.parametrize(
    ("steps", "measure"),
    [
        (TOTAL, labkit.xray),
        (TOTAL, labkit.footprint),
        (TOTAL, lambda step: labkit.compare({"step": step}, restore=True)),
        (TOTAL, lambda step: labkit.sweep({"step": step}, [1])),
        (1, lambda step: labkit.compare({"step": step})),
    ],
)
def test_the_other_instruments_raise_one_sentence(steps, measure):
    with pytest.raises(
        SchedulerFinished, match=r"OneCycleLR, finished its 10 steps.*new scheduler"
    ) as caught:
        measure(trained(steps)[0])
    assert len(traceback.format_exception(caught.value)) <= 5 and len(caught.value._render_traceback_()) == 1


def test_another_error_of_a_scheduler_is_raised_as_it_is():
    step, _ = trained(1, lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (2 - n)))
    with pytest.raises(ZeroDivisionError):
        labkit.tune(step, **QUICKLY)
