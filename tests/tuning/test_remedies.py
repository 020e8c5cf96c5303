"""Each remedy on a real model: its pasted code must do what was tried, and `applied` must leave no trace."""

import threading

import pytest
import torch
from torch import nn

from labkit import load, plot, save, tune
from labkit.core.devices import Cpu
from labkit.core.values import clone_tree, identical
from labkit.internals import dynamo
from labkit.views import html
from tests.witness import Witness

pytestmark = pytest.mark.usefixtures("always_a_winner")

PROGRAM = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolve, self.drop = nn.Conv2d(3, 4, 3), nn.Dropout(0.2)
        self.blocks = nn.Sequential(nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 8))

    def forward(self, x):
        return self.blocks(self.drop(self.convolve(x)).flatten(1))

class Trainer:
    def __init__(self):
        self.parts = {"net": Net().to(device)}
        self.adam = torch.optim.Adam(self.parts["net"].parameters())

    def step(self, x):
        loss = self.parts["net"](x).square().mean()
        loss.backward()
        self.adam.step()
        self.adam.zero_grad()
        return loss.item()

torch.manual_seed(0)
trainer, x = Trainer(), torch.randn(4, 3, 6, 6, device=device)
net = trainer.parts["net"]
trainer.step(x)
"""
INFERENCE = "net.eval()\ndef infer(x):\n    return net(x)"


def program(more="", device="cpu"):
    exec(PROGRAM + more, names := {"device": device, "tune": tune})
    return names


def effects(names, step):
    """Three more steps: their results, the weights, and what the operators saw."""
    seen, net = [], names["net"]

    def look(_, inputs, output):
        seen.append((output.dtype, output.stride(), output.is_inference(), torch.get_num_threads()))

    torch.manual_seed(1)
    with net.convolve.register_forward_hook(look), net.blocks[1].register_forward_hook(look):
        results = [step(names["x"]) for _ in range(3)]
    group = names["trainer"].adam.param_groups[0]
    return results, clone_tree(list(net.convolve.parameters())), seen, group["fused"], group["foreach"]


@pytest.mark.filterwarnings("ignore:(?s).*quantiz")
@pytest.mark.parametrize(
    ("remedies", "step"),
    [
        *(
            ([name], "trainer.step")
            for name in ("fused optimizer", "foreach optimizer", "threads", "autocast")
        ),
        (["fused optimizer", "channels-last"], "trainer.step"),
        (["inference mode", "autocast"], "infer"),
        (["int8"], "infer"),
    ],
)
def test_pasted_code_does_what_applied_does(remedies, step, only):
    plain, tried, pasted = (program(INFERENCE * (step == "infer")) for _ in range(3))
    result = eval(f"tune({step}, x, lossy=True, **options)", tried, {"options": only(*remedies)})
    assert len(result.chosen) == len(remedies), result
    with result.applied() as tuned:
        inside = effects(tried, tuned)
    before = effects(plain, eval(step, plain))
    exec(result.code, pasted)
    assert identical(effects(pasted, eval(step, pasted)), inside) and not identical(inside, before)
    torch.set_num_threads(2)
    assert identical(effects(tried, eval(step, tried))[2:], before[2:])
    assert tried["trainer"].adam.state[tried["net"].convolve.weight]["exp_avg"].is_contiguous()


def test_checkpointing_is_shown_with_its_memory_and_its_code_runs(only):
    def build():
        torch.manual_seed(0)
        blocks = (nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 8)) for _ in range(6))
        return nn.Sequential(nn.Linear(8, 8), *blocks)

    model, x = build(), torch.randn(256, 8)
    result = tune(lambda: model(x).sum().backward(), **only("checkpointing"))
    trial = result.trial("checkpointing")
    assert not result.chosen and trial.peak_bytes < result.baseline.peak_bytes / 2
    assert "No optimizer stepped" in result.notes[0] and "model[1:7]" in trial.code
    exec(trial.code, {"model": model})
    runs = []
    model[1][0].register_forward_hook(lambda *_: runs.append(1))
    model(x).sum().backward()
    assert len(runs) == 2


def test_a_view_that_channels_last_breaks_is_named(only):
    layer = nn.Conv2d(3, 4, 3)
    result = tune(lambda x: layer(x).view(2, -1), torch.randn(2, 3, 5, 5), **only("channels-last"))
    (trial,) = result.trials
    assert trial.status == "failed" and "view(2, -1)" in trial.reason and "`reshape`" in trial.reason
    assert layer.weight.is_contiguous()


def test_a_wrong_gradient_is_found_behind_dropout_and_zero_grad(only):
    names = program()
    names["net"].convolve.bias.register_hook(lambda g: g * (1 + names["net"].convolve.weight.is_contiguous()))
    (trial,) = tune(names["trainer"].step, names["x"], **only("channels-last")).trials
    assert trial.status == "differs" and trial.without_dropout and "convolve.bias" in trial.reason


def test_an_object_with_no_name_gets_one_that_is_explained(only):
    def make():
        layer = nn.Linear(2, 2)
        sgd = torch.optim.SGD(layer.parameters(), 0.1)
        return lambda: (layer(torch.ones(2)).sum().backward(), sgd.step())

    optimizer = "taken"
    code = tune(make(), **only("fused optimizer")).code
    assert code.startswith("# `optimizer_` stands for your SGD") and "optimizer_.param_groups" in code
    assert optimizer == "taken"


def test_a_key_that_is_no_plain_text_stays_out_of_the_code(only):
    parts = {"a'] and print('<b>') or ['": nn.Conv2d(2, 2, 2)}
    result = tune(lambda x: next(iter(parts.values()))(x), torch.ones(1, 2, 3, 3), **only("channels-last"))
    assert "print" not in result.code and "<b>'" not in html(result)


def test_what_is_in_use_or_missing_is_skipped(monkeypatch):
    monkeypatch.setattr(Cpu, "may_compile", lambda self: False)
    layer = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
    result = tune(torch.inference_mode()(lambda x: layer(x)), torch.ones(1, 2, 3, 3), budget_s=1e6)
    assert result.skipped["already in use"] == ["channels-last", "inference mode"]
    assert result.skipped["needs a CUDA device"] == ["cuDNN autotuner", "CUDA graphs"]
    assert "no compiler was found" in result.trial("torch.compile").reason


def test_a_loaded_result_reads_the_same_and_cannot_be_applied(only, tmp_path):
    result = tune(nn.Linear(2, 2), torch.ones(2), **only("inference mode"))
    again = load(save(result, tmp_path / "tuned.json"))
    assert (str(again), html(again), plot(again)) == (str(result), html(result), plot(result))
    with pytest.raises(RuntimeError, match="Paste its `.code`"):
        again.applied()


@pytest.mark.parametrize("model", ["net", "net.blocks"])
def test_pasted_code_compiles_stock_modules_too(model, only, quick_compiler):
    names = program("y = torch.ones(2, 64)")
    batch = "x" if model == "net" else "y"
    result = eval(f"tune({model}, {batch}, **options)", names, {"options": only("torch.compile")})
    assert "forward" not in vars(eval(model, names))
    before = dynamo.graphs_compiled()
    exec(f"{result.code}\n{model}({batch})", names)
    assert dynamo.graphs_compiled() == before + 1


def test_a_function_with_no_module_is_compiled_itself(only, quick_compiler):
    def activation(x):
        return x * x.sigmoid()

    result = tune(activation, torch.ones(3), **only("torch.compile"))
    assert result.code == "activation = torch.compile(activation)"
    with result.applied() as tuned:
        assert tuned is not activation and torch.equal(tuned(torch.ones(3)), activation(torch.ones(3)))


def test_a_model_that_recompiles_in_every_step_is_not_chosen(only, quick_compiler):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    (trial,) = tune(Counting(), torch.ones(2), **only("torch.compile")).trials
    assert trial.status == "failed" and "compiles again" in trial.reason


@pytest.mark.compiler
@pytest.mark.slow
def test_dropout_under_the_real_compiler(only):
    model = nn.Sequential(nn.Dropout(0.5))
    result = tune(model, torch.ones(64), **only("torch.compile"))
    assert result.trial("torch.compile").without_dropout and "with dropout off" in result.check


def test_cudnns_autotuner_gets_a_thread_of_its_own(only, monkeypatch):
    """cuDNN's plans are cached for each thread, and the cache does not record whether a plan was tuned."""
    monkeypatch.setattr(Cpu, "tunes_convolutions", True)
    layer, seen = nn.Conv2d(2, 2, 2), Witness()

    def step(x):
        engine_threads = torch.autograd.is_multithreading_enabled()
        seen.note((torch.backends.cudnn.benchmark, threading.get_ident(), engine_threads))
        layer(x).sum().backward()

    result = tune(step, torch.ones(1, 2, 3, 3), **only("cuDNN autotuner"))
    hosted = {(tuned, thread) for tuned, thread, engine_threads in seen.notes if not engine_threads}
    assert {tuned for tuned, _ in hosted} == {False, True}, "the plain step must lose its engine threads too"
    assert len({thread for _, thread in hosted} - {threading.get_ident()}) == 2
    assert not result.chosen and not torch.backends.cudnn.benchmark
    assert "top of the program" in result.notes[0] and "cudnn.benchmark = True" in result.notes[0]
    assert all(line.startswith("#") for line in result.trial("cuDNN autotuner").code.splitlines())


def test_tf32_is_switched_on_and_off(only, monkeypatch):
    monkeypatch.setattr(Cpu, "has_tf32", lambda self: True)

    def settings():
        return torch.backends.cuda.matmul.fp32_precision, torch.get_float32_matmul_precision()

    before, result = settings(), tune(nn.Linear(2, 2), torch.ones(2), lossy=True, **only("TF32"))
    with result.applied():
        assert settings() == ("tf32", "high")
    assert settings() == before


@pytest.mark.gpu
def test_the_whole_menu_on_a_gpu():
    names = program(device="cuda")
    before = clone_tree(names["trainer"].adam.state_dict())
    result = eval("tune(trainer.step, x, lossy=True, budget_s=1e6)", names)
    assert not result.rejected and {"fused optimizer", "cuDNN autotuner"} <= {t.name for t in result.timed}
    assert identical(names["trainer"].adam.state_dict(), before)
    exec(result.trial("fused optimizer").code + "\ntrainer.step(x)", names)
