"""An instrument that repeats a call leaves everything that the call can reach as it was."""

import functools
import itertools
import queue
import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

from labkit import jit_graph
from labkit.core.values import clone_tree, identical
from tests.contract.training import ONCE, REPEATING, Slotted, Trainer, assert_identical
from tests.witness import Witness

each = pytest.mark.parametrize("look", REPEATING.values(), ids=REPEATING)
STEPS = 0


@each
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_training_afterwards_is_bit_for_bit_the_same(look, earlier_steps):
    def trained(look):
        trainer = Trainer(fused=bool(earlier_steps))  # a fused step bumps no version
        for _ in range(earlier_steps):
            trainer.learn()
        before = trainer.state()
        notes = look(lambda: trainer.learn()).notes
        assert_identical(trainer.state(), before)
        return [[trainer.learn() for _ in range(12)], trainer.state()], notes

    (watched, notes), (plain, _) = trained(look), trained(lambda step: types.SimpleNamespace(notes=()))
    assert_identical(watched, plain)
    assert not any("Not put back" in note for note in notes)
    takes_a_first_step = look is REPEATING["tune"]
    assert any("optimizer's first step" in note for note in notes) == (
        not earlier_steps and not takes_a_first_step
    )


@each
def test_each_run_sees_the_same_workload(look):
    trainer, seen = Trainer(), Witness()
    look(lambda: seen.note(round(trainer.learn(), 3)))
    if (
        look is REPEATING["tune"]
    ):  # it takes a few steps in a row, some of them in bfloat16 or without dropout
        assert seen.notes.count(seen.notes[1]) > 10 and len(set(seen.notes)) < len(seen.notes) / 3
    elif look is REPEATING["advise"]:  # it also tries the edits in the other mode
        assert seen.notes.count(seen.notes[0]) > 5 and len(set(seen.notes)) <= 2
    else:
        assert len(seen.notes) > 1 and len(set(seen.notes)) == 1


@each
def test_a_pending_graph_still_works(look):
    trainer = Trainer()
    (model,) = trainer.parts["models"]
    pending = model(trainer.data.rows).sum()
    expected = torch.autograd.grad(pending, list(model.parameters()), retain_graph=True)
    look(trainer.learn)
    pending.backward()
    assert identical(tuple(p.grad for p in model.parameters()), expected)


@each
def test_globals_closures_and_other_modules(look, monkeypatch):
    config = types.ModuleType("settings_of_mine")
    config.__file__, config.epoch, calls = __file__, 0, 0
    monkeypatch.setitem(sys.modules, config.__name__, config)

    def step(x, log=[]):  # noqa: B006
        global STEPS, NEW
        nonlocal calls
        import settings_of_mine

        STEPS, NEW, calls, step.count = STEPS + 1, 1, calls + 1, step.count + 1
        settings_of_mine.epoch += 1
        log.append(1)
        return x + 1

    step.count = 0
    look(step, torch.ones(2))
    assert (STEPS, calls, step.count, config.epoch, step.__defaults__) == (0, 0, 0, 0, ([],))
    assert "NEW" not in globals()


@each
def test_a_model_that_no_walk_can_find(look, monkeypatch):
    model = nn.BatchNorm1d(2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    monkeypatch.setattr(torch.utils, "registry", (model, optimizer), raising=False)
    before = clone_tree(model.state_dict())

    def step():
        hidden, stepper = torch.utils.registry
        hidden(torch.randn(4, 2)).exp().sum().backward()
        stepper.step()

    look(step)
    assert identical(model.state_dict(), before) and not optimizer.state and model.weight.grad is None


@each
def test_tensors_keep_their_memory_shape_and_role(look):
    grown, swapped, frozen, total = torch.ones(2), torch.ones(2), nn.Parameter(torch.ones(2)), torch.zeros(())
    shared, sparse = np.ones(3), torch.eye(2).to_sparse()
    alias, address = torch.from_numpy(shared), swapped.data_ptr()

    def step():
        grown.resize_(5).fill_(2)
        swapped.data = torch.zeros(3)
        total.add_(frozen.sum())
        frozen.requires_grad_(False)
        alias.mul_(2)
        sparse.mul_(2)

    look(step)
    assert grown.tolist() == swapped.tolist() == [1, 1] and swapped.data_ptr() == address
    assert frozen.requires_grad and total.is_leaf and not total.requires_grad and total == 0
    assert shared.tolist() == [1, 1, 1] and torch.equal(sparse.to_dense(), torch.eye(2))


@pytest.mark.parametrize("name", ["xray", "compare", "tune"])
def test_a_lazy_module_is_lazy_afterwards(name):
    layer = nn.LazyLinear(2)
    REPEATING[name](layer, torch.ones(3))
    assert type(layer) is nn.LazyLinear and layer(torch.ones(5)).shape == (2,)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls = nn.BatchNorm1d(2), 0

    def forward(self, x, gain: float = 1.0):
        self.calls += 1
        return (self.norm(x) * gain).tanh()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("look", [jit_graph, REPEATING["xray"], REPEATING["compare"]])
@pytest.mark.parametrize("prepare", [lambda module: module, lambda module: torch.jit.script(module)])
def test_scripted_modules(look, prepare):
    module = prepare(Counting())
    before, pending = clone_tree(module.state_dict()), module.norm.weight.square().sum()
    look(module, torch.randn(4, 2), gain=2.0)
    assert identical(module.state_dict(), before) and module.calls == 0 and module.norm.weight.grad is None
    pending.backward()


@each
def test_what_cannot_be_put_back_is_named(look, tmp_path):
    batches, jobs, table = itertools.repeat(torch.ones(2)), queue.Queue(), functools.cache(lambda n: n)
    with open(tmp_path / "log", "w") as log:
        holder = types.SimpleNamespace(log=log)

        def step():
            print(table(1), jobs.empty(), file=holder.log)
            return next(batches) + 1

        notes = " ".join(look(step).notes)
    for named in ("`batches` (an iterator)", "`holder.log` (a file)", "`jobs` (a library object)", "`table`"):
        assert named in notes


@pytest.mark.parametrize("name", ["xray", "advise"])
def test_an_iterator_that_runs_dry_is_named_in_the_error(name):
    batches = iter([torch.ones(2)])
    with pytest.raises(StopIteration) as caught:
        REPEATING[name](lambda: next(batches).exp() + 1)
    assert "This was run 2" in caught.value.__notes__[0] and "`batches`" in caught.value.__notes__[0]


def test_a_rewritten_history_is_named():
    hidden = torch.ones(2, requires_grad=True) * 2
    assert "autograd history of `hidden`" in REPEATING["xray"](lambda: hidden.mul_(2)).notes[0]


@each
@pytest.mark.parametrize("fails_at", [1, 2])
def test_after_an_exception(look, fails_at):
    trainer, runs = Trainer(), Witness()
    before = trainer.state()

    def step():
        runs.note(trainer.learn())
        if len(runs.notes) >= fails_at:
            torch.set_grad_enabled(False)
            raise LookupError("mine")

    with pytest.raises(Exception, match="mine"):
        look(step)
    assert_identical(trainer.state(), before)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("look", ONCE.values(), ids=ONCE)
def test_an_instrument_that_runs_once_has_the_effects_of_one_call(look):
    def trained(look):
        trainer = Trainer()
        look(trainer.learn)
        return trainer.state()[:5]  # the global generators are put back, as after any instrument

    assert_identical(trained(look), trained(lambda step: step()))


@each
def test_hooks_and_the_state_behind_them(look):
    weight, seen, local, key = nn.Parameter(torch.ones(2)), [], threading.local(), Slotted()
    weight.register_hook(lambda grad: seen.append(1))
    keyed, values, local.count = {key: 0}, {0: torch.zeros(())}.values(), 0

    def double(leaf):
        leaf.grad.mul_(2)

    def step():
        weight.register_post_accumulate_grad_hook(double)
        nn.Tanh()(weight).sum().backward()
        local.count += 1
        next(iter(keyed)).steps += 1
        next(iter(values)).add_(1)

    forwards = []
    with nn.modules.module.register_module_forward_hook(lambda *_: forwards.append(1)):
        look(step)
    assert (seen, forwards, local.count, key.steps, *values) == ([], [], 0, 0, 0)
    weight.sum().backward()
    assert weight.grad.tolist() == [1, 1]


def test_autocast_forgets_its_casts_of_changed_weights():
    layer, x = nn.Linear(2, 2), torch.ones(2)
    with torch.autocast("cpu"):
        expected = layer(x)
    with torch.autocast("cpu"):
        REPEATING["xray"](lambda: (layer.weight.data.add_(1), layer(x)))
        assert torch.equal(layer(x), expected)


@each
def test_a_graph_from_before_the_call_is_not_freed(look):
    weight = torch.ones(2, requires_grad=True)
    features = weight.exp()
    with pytest.raises((ValueError, RuntimeError), match="graph of `features`"):
        look(lambda: features.sum().backward())
    features.sum().backward()
    assert torch.equal(weight.grad, features)
