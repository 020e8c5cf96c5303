import random
import warnings

import pytest
import torch
from torch import nn

from labkit.core.reach import modules_of
from labkit.core.settings import preserved_state
from labkit.core.snapshot import restoring


def test_settings_return_after_an_interrupt():
    before = list(warnings.filters), random.getstate(), torch.get_num_threads()
    with pytest.raises(KeyboardInterrupt), preserved_state():
        warnings.simplefilter("ignore")
        random.random()
        torch.set_num_threads(before[2] + 1)
        raise KeyboardInterrupt
    assert (warnings.filters, random.getstate(), torch.get_num_threads()) == before


def test_a_training_step_is_undone_through_a_closure():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), torch.randn(4, 3)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        model(x).square().sum().backward()
        optimizer.step()
        model.eval()

    grad = model[0].weight.grad = torch.ones(3, 3)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with restoring(step):
        step()
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert model[0].weight.grad is grad and grad.eq(1).all() and model[0].bias.grad is None
    assert model.training and not optimizer.state
    assert modules_of(step) == list(model.modules())
