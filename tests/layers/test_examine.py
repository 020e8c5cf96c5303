"""Counts and structure of real calls. Which verdict a real call gets is for benchmarks/xray.py."""

import copy
import pickle
import sys

import numpy as np
import pytest
import torch
from torch import nn

from labkit import host, xray
from labkit.core.call import Call
from labkit.core.repeats import repeating
from labkit.core.results import TooLarge
from labkit.layers import examine, interpreter, measuring
from tests.witness import Witness

pytestmark = pytest.mark.usefixtures("known_ceilings")


def two_lines(x, w):
    hidden = x @ w
    return torch.tanh(hidden) * 2


def by_text(picture):
    return {line.location.text: line.operators for line in picture.frontend.lines}


def names(picture):
    return {kernel.name for kernel in picture.backend.kernels}


def flops_of(picture, *words):
    return sum(k.flops for k in picture.backend.kernels if any(word in k.name for word in words))


def test_all_five_bands(capfd):
    picture = xray(two_lines, torch.randn(8, 16), torch.randn(4, 16).T.requires_grad_())
    assert picture.python.calls == 1 and 5 < picture.python.bytecodes < 30
    assert "RETURN_VALUE" in picture.python.listing
    assert by_text(picture) == {
        "hidden = x @ w": {"matmul": 1},
        "return torch.tanh(hidden) * 2": {"tanh": 1, "mul": 1},
    }
    assert {("float32[8, 16]", 512), ("float32[8, 4]", 128)} <= set(picture.frontend.saved)
    assert names(picture) == {"mm", "tanh", "mul"}
    assert picture.backend.allocated_bytes >= 3 * 128
    assert picture.abstraction.inputs[1] == ("float32[16, 4]", (1, 16), "permuted")
    assert picture.hardware.flops == 2 * 8 * 16 * 4 + 2 * 32
    assert picture.verdict in ("overhead", "memory", "compute")
    assert all(word in repr(picture) for word in ("Hardware abstraction", "Verdict", "Measured", "Estimated"))
    assert pickle.loads(pickle.dumps(picture)) == picture
    assert capfd.readouterr() == ("", "")


def test_transformer_keeps_its_fast_path():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2), torch.randn(3, 5, 16)
    expected = 2 * (2 * 15 * (4 * 16 * 16 + 2 * 16 * 32) + 4 * 3 * 5 * 5 * 16)
    training = xray(model, x)
    with torch.no_grad():
        inference = xray(model.eval(), x)
    assert inference.frontend.operators == {"_transformer_encoder_layer_fwd": 2}
    assert training.frontend.saved_bytes > inference.frontend.saved_bytes == 0
    for picture in (training, inference):
        assert flops_of(picture, "mm", "attention") == expected
        assert picture.hardware.uncounted == ()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_transformer_with_a_padding_mask():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    mask = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        picture = xray(lambda x: model(x, src_key_padding_mask=mask), torch.randn(2, 5, 16))
    assert flops_of(picture, "mm") > 0


def test_lstm():
    picture = xray(nn.LSTM(6, 8, num_layers=2), torch.randn(5, 3, 6))
    assert picture.frontend.operators["lstm"] == 1
    assert flops_of(picture, "rnn", "mm") == 2 * 5 * 3 * 4 * 8 * ((6 + 8) + (8 + 8))
    assert "rnn.py" in picture.frontend.lines[0].location.filename


def test_a_training_step_of_a_conv_net_leaves_it_as_it_was():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout())
    optimizer, x = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9), torch.randn(2, 3, 8, 8)
    before, rng = copy.deepcopy(net.state_dict()), torch.get_rng_state()

    def step(x):
        optimizer.zero_grad()
        net(x).sum().backward()
        optimizer.step()

    picture = xray(step, x)
    assert "convolution_backward" in by_text(picture)["net(x).sum().backward()"]
    assert "add_" in by_text(picture)["optimizer.step()"]
    assert picture.frontend.saved_bytes >= x.nbytes
    assert picture.hardware.uncounted == ()
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in net.parameters()) and not optimizer.state
    assert torch.equal(rng, torch.get_rng_state())


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: batch["x"].mul_(2),
        lambda batch: batch["x"].data.mul_(2),
        lambda batch: np.negative(batch["x"].numpy(), out=batch["x"].numpy()),
        lambda batch: batch["x"].unsqueeze_(0),
        lambda batch: batch.pop("x"),
    ],
)
def test_every_run_gets_the_original_arguments(change):
    batch, seen = {"x": torch.ones(3)}, Witness()

    def mutate(batch):
        seen.note(batch["x"].tolist())
        change(batch)

    picture = xray(mutate, batch)
    assert len(seen.notes) >= 9 and all(values == [1, 1, 1] for values in seen.notes)
    assert batch["x"].tolist() == [1, 1, 1] and batch["x"]._version == 0
    assert any("changes its arguments" in note for note in picture.notes)


def test_a_long_loop_is_sampled_and_still_counted():
    def loop(x):
        for _ in range(measuring.SAMPLED_ABOVE + 1):
            x = x.neg()
        return x + x

    picture = xray(loop, torch.ones(4))
    assert picture.frontend.operators == {"neg": measuring.SAMPLED_ABOVE + 1, "add": 1}
    assert by_text(picture)["x = x.neg()"] == {"neg": measuring.SAMPLED_ABOVE + 1}
    assert by_text(picture)["return x + x"] == {"add": 1}
    assert picture.backend.calls == picture.backend.allocations == measuring.SAMPLED_ABOVE + 2


def test_sampling_is_dropped_if_it_misses_a_large_operator():
    def loop(x):
        for _ in range(500):
            x.neg()

    made_up = measuring.Outline({"neg": 10**6}, seconds=1e6, inside_seconds=1e6, longest_seconds=1e6)
    with repeating(Call(loop, (torch.ones(4),))) as repeats:
        assert not measuring.detail(measuring.Subject(repeats), made_up)[0].sampled


def test_operators_after_a_long_stretch_of_python_are_kept(monkeypatch):
    def late(x):
        for _ in range(1000):
            pass
        return x.neg()

    monkeypatch.setattr(interpreter, "MOST_STEPS", 100)
    (line,) = xray(late, torch.ones(4)).frontend.lines
    assert (line.location, line.operators) == (None, {"neg": 1})


def test_pure_python():
    picture = xray(lambda: [None for _ in range(200_000)])
    assert picture.python.capped and picture.frontend.dispatched == 0
    assert picture.verdict == "overhead"  # there is no kernel, so no clock can make it anything else


def test_operators_without_a_formula_are_named():
    picture = xray(lambda x: (x.sort(), torch.fft.rfft(x), x.to_sparse() @ x), torch.randn(8, 8))
    assert {"sort", "_fft_r2c"} <= set(picture.hardware.uncounted)
    assert "sort" in picture.notes[0]


def test_function_transforms():
    picture = xray(torch.func.grad(lambda x: x.sin().sum()), torch.ones(4))
    assert "cos" in names(picture) and picture.frontend.saved is None


def test_generators_and_caught_exceptions_keep_their_lines():
    def pieces(x):
        yield x.sin()
        raise KeyError

    def gather(x):
        try:
            for piece in pieces(x):
                piece.cos()
        except KeyError:
            x.tan()

    expected = {"yield x.sin()": {"sin": 1}, "piece.cos()": {"cos": 1}, "x.tan()": {"tan": 1}}
    assert by_text(xray(gather, torch.ones(2))) == expected


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted():
    if not host().torchscript:
        pytest.skip("needs TorchScript")
    assert names(xray(torch.jit.script(two_lines), torch.randn(8, 16), torch.randn(16, 4))) >= {"mm", "tanh"}


def test_watching_compiles_nothing_more():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    fn = torch.compile(two_lines, backend=backend, fullgraph=True)
    picture = xray(fn, torch.randn(8, 16), torch.randn(16, 4, requires_grad=True))
    assert len(graphs) == 1 and "mm" in names(picture)


@pytest.mark.compiler
def test_inductor_is_seen_as_it_runs():
    picture = xray(torch.compile(two_lines), torch.randn(32, 16), torch.randn(16, 32))
    assert picture.frontend.operators == {"compiled graph": 1}
    assert names(picture) == {"mm", "generated code"}


@pytest.mark.parametrize("fails_at", range(1, 10))
def test_an_interrupt_comes_through_and_leaves_nothing(fails_at, monkeypatch):
    monkeypatch.setattr(examine, "scaled", lambda seconds: 0)
    calls, tracer, threads = iter(range(1, 100)), sys.gettrace(), torch.get_num_threads()

    def fail(x):
        if next(calls) == fails_at:
            torch.set_grad_enabled(False)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        xray(fail, torch.ones(1))
    assert sys.gettrace() is tracer and torch.is_grad_enabled() and torch.get_num_threads() == threads
    assert xray(torch.neg, torch.ones(1)).frontend.operators == {"neg": 1}


def test_no_fault_counter(monkeypatch):
    monkeypatch.setattr(measuring, "page_faults", lambda: None)
    picture = xray(torch.neg, torch.ones(1))
    assert picture.abstraction.page_faults is None and "does not count page faults" in repr(picture)


def test_the_text_names_the_dtype_the_costliest_lines_and_the_activations():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).double(), torch.ones(2, 64).double()
    picture = xray(lambda: model(x).sum().backward())
    assert (picture.frontend.activation_bytes, picture.frontend.saved_weight_bytes) == (2 * 1024, 32 * 1024)
    text = repr(picture)
    assert "saved for backward: 2 KiB of activations" in text and "float64" in {
        k.dtype for k in picture.backend.kernels
    }
    assert "Costliest lines" in text and "model(x).sum().backward()" in text and "inference_mode" not in text


def test_too_many_operators_are_refused(monkeypatch):
    monkeypatch.setattr(measuring, "MOST_OPERATORS", 10)
    x = torch.zeros(())
    with pytest.raises(TooLarge, match="up to 10 operators"):
        xray(lambda: [x.add_(1) for _ in range(1000)])
    assert x == 0


def test_bad_input():
    with pytest.raises(TypeError, match="not the result"):
        xray(torch.ones(1))
    with pytest.raises(ValueError, match="budget_s"):
        xray(torch.neg, torch.ones(1), budget_s=-1)
    with pytest.raises(ValueError, match="meta"):
        xray(torch.neg, torch.ones(1, device="meta"))
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="already running"):
        xray(torch.neg, torch.ones(1))


@pytest.mark.gpu
def test_gpu_kernels_and_their_backward():
    net = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(8 * 30 * 30, 4)).cuda()
    picture = xray(lambda x: net(x).sum().backward(), torch.randn(4, 8, 32, 32, device="cuda"))
    assert {"cuDNN", "cuBLAS"} <= {kernel.library for kernel in picture.backend.kernels}
    assert "convolution_backward" in names(picture) and picture.backend.allocations > 0
    assert "sm_" in picture.abstraction.instruction_set
