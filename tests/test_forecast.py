"""`forecast` against `footprint`, what it refuses, what it leaves alone, and `largest_batch`."""

import copy
import functools
import signal
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from labkit import footprint, forecast, largest_batch, load, save
from labkit.course import memory_bars
from labkit.memory import CannotForecast
from labkit.memory.fitting import bytes_in, last_that_fits
from labkit.views import html
from labkit.workloads.llama import LLAMA_8B, SMALL, Llama


def trained(model, x, optimizer=torch.optim.AdamW, run=lambda model, x: model(x)):
    optimizer = optimizer(model.parameters())

    def step():
        optimizer.zero_grad()
        run(model, x).float().square().mean().backward()
        optimizer.step()

    return step


def mlp(batch=512, dtype=torch.float32, device="cpu", **options):
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Dropout(), nn.Linear(256, 64)).to(device, dtype)
    return trained(model, torch.randn(batch, 64).to(device, dtype), **options)


def convolutions(batch=8):
    block = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(True), nn.MaxPool2d(2), nn.Conv2d(16, 16, 3)]
    return trained(nn.Sequential(*block, nn.BatchNorm2d(16), nn.ReLU()), torch.randn(batch, 3, 64, 64))


def inference():
    model, x = nn.Sequential(nn.Linear(64, 256), nn.Tanh()).eval(), torch.randn(256, 64)
    return torch.inference_mode()(lambda: model(x))


def with_autocast(model, x):
    with torch.autocast("cpu"):
        return model(x)


def clipped(parameters):
    optimizer = torch.optim.SGD(parameters, momentum=0.9)
    weights = optimizer.param_groups[0]["params"]
    optimizer.register_step_pre_hook(lambda *_: (nn.utils.clip_grad_norm_(weights, 1.0), None)[1])
    return optimizer


def as_vision_models_are_made():
    rates = [rate.item() for rate in torch.linspace(0, 0.2, 2)] + torch.linspace(0.1, 0.2, 2).tolist()
    model = nn.Sequential(nn.Linear(64, 64), *map(nn.Dropout, rates))
    nn.init.trunc_normal_(model[0].weight, std=0.02)
    return trained(model, torch.randn(256, 64))


BUILDS = {
    "vision": as_vision_models_are_made,
    "mlp": mlp,
    "float64": lambda: mlp(dtype=torch.float64),
    "bfloat16": lambda: mlp(dtype=torch.bfloat16),
    "autocast": lambda: mlp(run=with_autocast),
    "checkpoint": lambda: mlp(run=functools.partial(checkpoint, use_reentrant=False)),
    "fused": lambda: mlp(optimizer=functools.partial(torch.optim.AdamW, fused=True)),
    "foreach": lambda: mlp(2, optimizer=functools.partial(torch.optim.Adam, foreach=True)),
    "clipped": lambda: mlp(optimizer=clipped),
    "inference": inference,
    "llama": lambda: trained(Llama(SMALL), torch.randint(100, (2, 64))),
    "encoder": lambda: trained(nn.TransformerEncoderLayer(64, 4, 256), torch.randn(64, 8, 64)),
    "deep copies": lambda: trained(
        nn.Sequential(*map(copy.deepcopy, [nn.Linear(64, 64)] * 3)), torch.randn(9, 64)
    ),
    "convolutions": convolutions,
}


@pytest.mark.parametrize("name", BUILDS)
def test_a_forecast_agrees_with_the_footprint_of_a_steady_step(name):
    (step := BUILDS[name]())()
    measured, foreseen = footprint(step), forecast(BUILDS[name])
    tolerance = 0.1 if name == "convolutions" else 0.02
    assert foreseen.high_water_bytes == pytest.approx(measured.high_water_bytes, rel=tolerance)
    assert (foreseen.start_bytes, foreseen.end_bytes) == (measured.start_bytes, measured.end_bytes)
    for kind in ("weights", "optimizer state"):
        assert foreseen.at_high_water[kind] == measured.at_high_water[kind]


def test_a_model_far_larger_than_the_machine_has_its_kinds_and_lines():
    def build():
        return trained(nn.Linear(2**20, 2**20, bias=False), torch.randn(2**22, 2**20), torch.optim.SGD)

    found = forecast(build)
    assert found.at_high_water["weights"] == 2**42 and found.end_bytes == 2 * 2**42 + 2**44
    saved = next(block for block in found.largest if block.kind == "saved activations")
    assert (saved.nbytes, saved.name) == (2**44, "aten::mm") and "model(x)" in saved.location.text
    assert LLAMA_8B.parameters == 8_030_261_248
    assert SMALL.parameters == sum(weight.numel() for weight in Llama(SMALL).parameters())


def test_it_says_what_a_card_adds_in_every_form(tmp_path):
    save(found := forecast(mlp), tmp_path / "step.json")
    again = load(tmp_path / "step.json")
    assert again.is_forecast and again.at_high_water == found.at_high_water
    for text in (str(again), html(again)):
        assert all(words in text for words in ("Forecast", "context", "workspaces", "fragmentation"))
    bars = memory_bars({"<b>": found}, limit=2**20, device="cpu").markup
    assert "&lt;b&gt;" in bars and "Forecast for cpu" in bars


@pytest.mark.parametrize(
    "look",
    [
        lambda x: x.sum().item(),
        lambda x: 1 if x.max() > 0 else 0,
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: float(x[0]),
        lambda x: torch.equal(x, x + 1),
    ],
)
def test_code_that_needs_values_is_refused_at_its_line(look):
    with pytest.raises(CannotForecast, match="needs the values") as refused:
        forecast(lambda: functools.partial(look, torch.randn(8)))
    assert f"test_forecast.py:{look.__code__.co_firstlineno}" in str(refused.value)
    assert type(torch.ones(1)) is torch.Tensor


def test_a_recurrent_layer_whose_workspace_is_unknown_is_refused_with_a_cure_that_works():
    def build():
        return trained(nn.LSTM(32, 64), torch.randn(8, 64, 32), run=lambda model, x: model(x)[0])

    if torch.backends.mkldnn.is_available():
        with pytest.raises(CannotForecast, match=r"mkldnn.flags\(enabled=False\)"):
            forecast(build)
    with torch.backends.mkldnn.flags(enabled=False):
        (step := build())()
        assert forecast(build).high_water_bytes == pytest.approx(footprint(step).high_water_bytes, rel=0.05)


def test_a_build_that_returns_no_step_is_told_so():
    with pytest.raises(TypeError, match="return step"):
        forecast(lambda: mlp()())


def test_a_real_model_is_refused_and_left_as_it_was():
    model = nn.Linear(4, 4)
    before = model.weight.detach().clone()
    with pytest.raises(CannotForecast, match="inside `build`"):
        forecast(lambda: trained(model, torch.randn(2, 4)))
    assert model.weight.grad is None and torch.equal(model.weight, before)


def test_a_module_that_the_step_imports_keeps_real_tensors(tmp_path, monkeypatch):
    (tmp_path / "colour_means.py").write_text("import torch\nMEAN = torch.full([300], 0.5)")
    monkeypatch.syspath_prepend(tmp_path)
    assert forecast(lambda: lambda: __import__("colour_means").MEAN * 2).peak_bytes == 1200
    assert sys.modules.pop("colour_means").MEAN.sum().item() == 150


def test_an_interrupt_leaves_torch_as_it_was():
    swap = torch.utils.swap_tensors
    with pytest.raises(KeyboardInterrupt):
        forecast(lambda: mlp(run=lambda model, x: signal.raise_signal(signal.SIGINT)))
    assert type(torch.ones(1)) is torch.Tensor and torch.utils.swap_tensors is swap


def test_what_existed_is_as_it_was(tmp_path):
    counter, log, teacher = torch.zeros(()), [], nn.Linear(4, 4).requires_grad_(False)
    (path := tmp_path / "last.txt").write_text("good")
    mask = functools.cache(lambda n: torch.ones(n))

    def build():
        teacher.double()

        def step():
            counter.add_(1)
            log.append(teacher(torch.randn(2, 4).double()) * mask(4))
            path.write_text("fake")

        return step

    state = torch.get_rng_state()
    assert forecast(build).growth_bytes == 64
    assert (counter.item(), log, path.read_text()) == (0, [], "good") and torch.equal(
        torch.get_rng_state(), state
    )
    assert teacher(mask(4)).dtype == torch.float32 and type(teacher(mask(4))) is torch.Tensor


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_device_that_is_not_here_is_refused():
    with pytest.raises(CannotForecast, match="Build on the CPU"):
        forecast(mlp, device="cuda")


@pytest.mark.gpu
def test_a_forecast_for_a_gpu_agrees_with_it():
    (step := mlp(8192, device="cuda"))()
    foreseen = forecast(mlp, 8192, device="cuda")
    assert foreseen.device == "cuda:0"
    assert foreseen.high_water_bytes == pytest.approx(footprint(step).high_water_bytes, rel=0.1)


def test_the_largest_batch_fits_and_the_next_does_not():
    n = largest_batch(mlp, "1GiB")
    assert forecast(mlp, n).high_water_bytes <= 2**30 < forecast(mlp, n + 1).high_water_bytes


def test_no_batch_fits_or_every_batch_does():
    with pytest.raises(ValueError, match="Not even a batch of 1 fits in 24 B"):
        largest_batch(mlp, 24)
    with pytest.raises(ValueError, match="makes its batch from `n`"):
        largest_batch(lambda n: lambda: torch.ones(4), "1MiB")


@given(
    lines=st.lists(st.tuples(st.integers(0, 10**9), st.integers(1, 10**7)), min_size=1, max_size=3),
    limit=st.integers(1, 10**9),
    chunk=st.sampled_from([1, 1, 8]),
)
def test_the_search_finds_the_edge(lines, limit, chunk):
    def needs(n):
        tried.append(n)
        return max(fixed + each * -(-n // chunk) * chunk for fixed, each in lines)

    tried = []
    n = last_that_fits(needs, limit)
    assert len(tried) <= (12 if chunk == 1 else 45)
    assert needs(n + 1) > limit and (n == 0 or needs(n) <= limit)


def test_sizes_as_people_type_them():
    assert {bytes_in(size) for size in ("24GiB", " 24 gib ", "24576MiB", "24.0\xa0GiB", 24 * 2**30)} == {
        24 * 2**30
    }
    assert bytes_in("1.5 GB") == bytes_in(1.5e9) == 1_500_000_000
    for wrong in ("24", "24G", "1,5 GB", "-1GiB", "", None, True, 0, float("nan")):
        with pytest.raises(ValueError, match='such as "24GiB"'):
            bytes_in(wrong)
