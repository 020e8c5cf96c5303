"""What `tune` lets through trains as the plain step does, and its headline claims no more than was timed."""

import copy
import textwrap

import pytest
import torch
from torch import nn

from labkit import footprint, tune
from labkit.core.devices import Cpu
from labkit.tuning.checking import NEVER_BEYOND
from labkit.tuning.remedies import states

pytestmark = pytest.mark.usefixtures("always_a_winner")


class Training:
    """A small convolution in front of a large head, which would hide it in a norm over all weights."""

    def __init__(self, in_autocast=False):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(48, 400), nn.Linear(400, 1))
        self.prompt = nn.Parameter(torch.zeros(1, 2, 5, 5))
        self.adam = torch.optim.Adam([self.prompt, *self.model.parameters()])
        self.batches, self.in_autocast = torch.randn(9, 4, 2, 5, 5), in_autocast

    def step(self, x):
        self.adam.zero_grad()
        with torch.autocast("cpu", enabled=self.in_autocast):
            loss = self.model(x + self.prompt).float().square().mean()
        loss.backward()
        self.adam.step()
        return loss.item()

    def train(self):
        for x in self.batches:
            self.step(x)
        return self

    def next_updates(self):
        weights = self.adam.param_groups[0]["params"]
        before = [weight.detach().clone() for weight in weights]
        self.step(self.batches[0])
        return [weight.detach() - old for weight, old in zip(weights, before, strict=True)]


def assert_same_updates(ours, theirs):
    for got, want in zip(ours.next_updates(), theirs.next_updates(), strict=True):
        assert (got - want).norm() < 0.01 * want.norm()


@pytest.mark.parametrize("in_autocast", [False, True])
def test_one_small_scrambled_update_is_found(in_autocast, only, monkeypatch):
    """Adam's moments keep their old layout, and the fused kernel pairs them with the wrong weights."""
    run = Training(in_autocast).train()
    run.model.to(memory_format=torch.channels_last)
    monkeypatch.setattr(states, "aligning_code", lambda names, optimizers: [])
    result = tune(run.step, run.batches[0], **only("fused optimizer"))
    (trial,) = result.trials
    assert trial.status == "differs" and "the update of `self.model.0.weight`" in trial.reason
    assert all(limit <= NEVER_BEYOND[aspect] <= 0.05 for aspect, limit in result.limits.items())


@pytest.mark.parametrize("converted", [False, True])
def test_the_pasted_code_trains_every_tensor_as_before(converted, only):
    run, plain = Training().train(), Training().train()
    if converted:
        run.model.to(memory_format=torch.channels_last)
    result = tune(run.step, run.batches[0], **only("fused optimizer", "channels-last"))
    assert len(result.chosen) == 2 - converted
    exec(result.code, {"torch": torch, "run": run})
    assert_same_updates(run, plain)


def test_a_checkpoint_from_inside_applied_resumes_in_the_plain_program(only):
    run, resumed = Training(), Training()
    result = tune(run.step, run.batches[0], **only("fused optimizer", "channels-last"))
    assert len(result.chosen) == 2
    with result.applied():
        run.train()
        weights, state = copy.deepcopy((run.model.state_dict(), run.adam.state_dict()))
    resumed.model.load_state_dict(weights), resumed.adam.load_state_dict(state)
    resumed.prompt.data.copy_(run.prompt)
    assert not resumed.adam.param_groups[0]["fused"]
    assert_same_updates(resumed, run)


def test_a_step_that_rounding_throws_about_is_not_checked(only):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Flatten())
    result = tune(lambda x: (1e7 * model(x)).sin(), torch.randn(2, 8, 6, 6), **only("channels-last"))
    assert result.trial("channels-last").status == "not checked" and not result.chosen
    assert "not checked" in result.summary


@pytest.mark.filterwarnings("ignore:(?s).*quantiz")
@pytest.mark.parametrize("returned", [lambda ids: ids, torch.Tensor.tolist])
def test_token_ids_are_judged_by_the_share_that_changed(returned, only):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 64)).eval().requires_grad_(False), torch.randn(200, 64)
    model[0].weight.mul_(0.02).add_(torch.randn(64)), model[0].bias.zero_()

    def ids(x):
        return returned(model(x).argmax(-1) + 1_000_000)

    assert "of its elements" in tune(ids, x, lossy=0.01, **only("int8")).trial("int8").reason
    exact, result = torch.as_tensor(ids(x)), tune(ids, x, lossy=0.99, **only("int8"))
    with result.applied():
        changed = (torch.as_tensor(ids(x)) != exact).float().mean().item()
    assert result.trial("int8").errors["outputs"] == pytest.approx(changed)


def test_the_code_runs_in_the_function_that_called_tune(only):
    start = "import torch\nlayer = torch.nn.Linear(2, 2)\ndef predict(x): return layer(x)\ndef main():\n"
    exec(start + "    return tune(predict, torch.ones(2), **options)", names := {"tune": tune})
    names["options"] = only("inference mode")
    code = names["main"]().code
    exec(start + textwrap.indent(f"{code}\nreturn tuned(torch.ones(2))", "    "), pasted := {})
    assert pasted["main"]().is_inference()


def test_channels_last_leaves_3d_convolutions_alone(only):
    model = nn.Sequential(nn.Conv3d(2, 2, 2), nn.Flatten(1, 2), nn.Conv2d(4, 2, 2))
    exec(
        tune(model, torch.ones(1, 2, 3, 4, 4), **only("channels-last")).code, {"model": model, "torch": torch}
    )
    assert model[0].weight.is_contiguous() and not model[2].weight.is_contiguous()


def test_the_headline_says_what_was_timed(only):
    run = Training()
    options = only("channels-last")
    assert "no backward pass" in tune(run.model, run.batches[0], **options).summary
    assert "optimizer" in tune(run.step, run.batches[0], **options).summary.partition("Timed:")[2]


def test_memory_is_the_whole_high_water_mark(only):
    run = Training().train()
    weights = sum(weight.nbytes for weight in run.model.parameters())
    peak = tune(run.step, x := run.batches[0].clone(), **only("fused optimizer")).baseline.peak_bytes
    assert peak == footprint(run.step, x).high_water_bytes > 4 * weights


def test_backward_runs_outside_autocast(only):
    run, seen = Training(), set()
    result = tune(run.step, run.batches[0], lossy=True, **only("autocast"))
    run.prompt.register_hook(lambda gradient: seen.add(("backward", torch.is_autocast_enabled("cpu"))))
    run.model[2].register_forward_hook(lambda *_: seen.add(("forward", torch.is_autocast_enabled("cpu"))))
    with result.applied() as step:
        step(run.batches[0])
    assert seen == {("forward", True), ("backward", False)}


def test_a_new_grad_scaler_does_not_hide_the_optimizer(only):
    layer, scaler = nn.Linear(2, 2), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    adam = torch.optim.Adam(layer.parameters())

    def step(x):
        adam.zero_grad()
        scaler.scale(layer(x).half().sum().float()).backward()
        scaler.step(adam), scaler.update()

    result = tune(step, torch.ones(2), **only("foreach optimizer"))
    assert "weights" in result.trial("foreach optimizer").errors
    assert scaler.get_scale() == 2.0**20 and not adam.state


def test_cuda_graphs_that_replay_nothing_are_not_timed(only, quick_compiler, monkeypatch):
    monkeypatch.setattr(Cpu, "replays_graphs", True)
    model = nn.Sequential(nn.Linear(2, 2))
    (trial,) = tune(model, torch.ones(2), **only("CUDA graphs")).trials
    assert trial.status != "timed" and "no CUDA graph was recorded" in trial.reason
