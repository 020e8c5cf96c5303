import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from labkit import footprint
from labkit.core.results import TooLarge
from labkit.machine.processes import run_python
from labkit.memory import recording
from labkit.views import html

MIB = 2**20
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_counts_exact_bytes_by_operator(device):
    result = footprint(lambda x: (x + x).exp().sin(), torch.ones(MIB // 4, device=device))
    assert (result.peak_bytes, result.allocated_bytes, result.retained_bytes) == (2 * MIB, 3 * MIB, MIB)
    assert result.by_operator == {"aten::add": MIB, "aten::exp": MIB, "aten::sin": MIB}
    assert result.allocations == 3 and result.device.startswith(device)
    assert "peak 2 MiB" in str(result)


@pytest.mark.parametrize("device", DEVICES)
def test_in_place_and_views_take_nothing(device):
    x = torch.ones(8, 8, device=device)
    result = footprint(lambda: x.add_(x).t()[1:])
    assert (result.peak_bytes, result.allocations) == (0, 0)


@pytest.mark.parametrize("device", DEVICES)
def test_sees_the_backward_pass(device):
    x = torch.ones(MIB // 4, device=device, requires_grad=True)
    assert footprint(x.exp().sum().backward).retained_bytes == MIB


def test_only_the_calls_own_messages_reach_stderr(capfd):
    older = [torch.ones(1000)]
    footprint(lambda: older.clear() or os.write(2, b"mine\n"))
    assert capfd.readouterr().err == "mine\n"


def test_freeing_older_memory_does_not_hide_new():
    kept = []
    footprint(lambda: kept.append(torch.ones(MIB)))
    assert footprint(lambda: kept.clear() or torch.empty(256)).peak_bytes == 1024


@given(st.lists(st.integers(0, 500), max_size=12))
def test_agrees_with_a_ledger(sizes):
    def run():
        held = []
        for size in sizes:
            held.append(torch.empty(size, dtype=torch.uint8))
            del held[:-2]

    result = footprint(run)
    assert result.allocated_bytes == sum(sizes)
    assert result.peak_bytes == max((sum(sizes[max(0, i - 2) : i + 1]) for i in range(len(sizes))), default=0)


def test_errors_pass_through_and_the_profiler_stops():
    with pytest.raises(ZeroDivisionError):
        footprint(lambda: 1 / 0)
    with pytest.raises(RuntimeError, match="already running"):
        footprint(footprint, int)
    with pytest.raises(TypeError, match="needs a function"):
        footprint(torch.ones(1))
    assert footprint(torch.ones, 4).peak_bytes == 16


def test_the_high_water_mark_counts_older_memory_and_its_release():
    model, x = nn.Sequential(*[nn.Linear(512, 512, bias=False) for _ in range(4)]), torch.ones(1, 512)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(set_to_none):
        optimizer.zero_grad(set_to_none)
        model(x).sum().backward()
        optimizer.step()

    first, steady, keeping = footprint(step, True), footprint(step, True), footprint(step, False)
    for result in (first, steady, keeping):
        sizes = [result.at_high_water[kind] // MIB for kind in ("weights", "gradients", "optimizer state")]
        assert sizes == [4, 4, 8]
    assert first.growth_bytes // MIB == 12 and steady.growth_bytes == keeping.growth_bytes == 0
    assert steady.retained_bytes == steady.replaced_bytes == 4 * MIB and "in place of 4 MiB" in str(steady)
    assert keeping.peak_bytes < steady.peak_bytes  # of their own allocations, which ranks them backwards
    assert (keeping.high_water_bytes // MIB, steady.high_water_bytes // MIB) == (17, 16)
    assert "model.0.weight float32[512, 512]" in html(steady)


@pytest.mark.parametrize("ending", [lambda y: y, lambda y: y.sum().item(), lambda y: y.sum().backward()])
def test_saved_activations_are_told_from_temporaries_with_their_lines(ending):
    def forward(x):
        kept = x.exp()
        return kept + torch.ones(8, len(x)).sum(0)

    x = torch.ones(MIB // 4, requires_grad=True)
    result = footprint(lambda: ending(forward(x)))
    assert result.at_high_water["saved activations"] == result.at_high_water["inputs and others"] == MIB
    found = {block.kind: block for block in reversed(result.largest)}
    assert found["saved activations"].location.text == "kept = x.exp()"
    assert (found["temporaries"].nbytes, found["temporaries"].name) == (8 * MIB, "aten::ones")
    assert found["temporaries"].location.text.startswith("return kept +")


def test_backward_frees_what_a_pending_graph_saved():
    x = torch.ones(MIB // 4, requires_grad=True)
    result = footprint(x.exp().sum().backward)
    assert result.at_high_water["saved activations"] == MIB and result.growth_bytes == 0


def test_the_version_check_stays_on():
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        footprint(lambda x: x.exp().add_(1).sum().backward(), torch.ones(2, requires_grad=True))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 99)), max_size=10))
def test_the_high_water_mark_agrees_with_a_count_by_hand(changes):
    def run(held):
        for place, size in changes:
            held[place] = torch.empty(size, dtype=torch.uint8)

    sizes, highest = [50] * 4, 200
    for place, size in changes:
        highest, sizes[place] = max(highest, sum(sizes) + size), size
    result = footprint(run, [torch.empty(50, dtype=torch.uint8) for _ in range(4)])
    assert (result.start_bytes, result.high_water_bytes, result.end_bytes) == (200, highest, sum(sizes))


def training_loop():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.ones(2, 8)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        with torch.profiler.record_function("mine"):
            loss = model(x).sum()
        loss.backward()
        optimizer.step()


def test_a_call_that_is_recorded_in_pieces_counts_the_same(monkeypatch):
    training_loop()
    whole, starts, start = footprint(training_loop), [], recording.Recorder._start
    monkeypatch.setattr(recording, "_EVENTS_OF_A_PIECE", 0)
    monkeypatch.setattr(
        recording.Recorder, "_start", lambda self: starts.append(self._open_ranges) or start(self)
    )
    pieces = footprint(training_loop)
    assert len(starts) > 10 and not any(starts)
    assert (pieces.timeline, pieces.at_high_water) == (whole.timeline, whole.at_high_water)


@pytest.mark.parametrize("limit", ["MOST_NODES", "MOST_RECORDS"])
def test_past_a_limit_the_call_finishes_and_is_then_refused(monkeypatch, limit):
    monkeypatch.setattr(recording, "_EVENTS_OF_A_PIECE", 0)
    monkeypatch.setattr(recording, limit, 2)
    finished = []
    with pytest.raises(TooLarge, match="too long for footprint.*one step"):
        footprint(lambda: finished.append(training_loop()))
    assert finished == [None]


def test_a_lazy_module():
    assert footprint(nn.LazyLinear(4), torch.ones(4)).at_high_water["weights"] == 80


@pytest.mark.filterwarnings("ignore")
def test_sparse_and_quantized_tensors_count():
    eye, x = torch.eye(1000), torch.ones(1000, 1)
    assert footprint(torch.mm, eye.to_sparse(), x).start_bytes == 1000 * (2 * 8 + 4) + 4000
    assert footprint(torch.mm, eye.to_sparse_csr(), x).start_bytes >= 1000 * (8 + 8 + 4) + 4000
    small = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(1000, 1000, bias=False)))
    assert footprint(small, x.T).at_high_water["weights"] == 1000 * 1000


def test_a_list_that_is_too_long_is_named():
    examples = [torch.zeros(1) for _ in range(10_001)]
    assert "leaves out the tensors in `examples`" in str(footprint(lambda: examples[0] * 2))


def test_tensors_without_memory_are_refused():
    def build_and_run():
        with torch.device("meta"):
            nn.Linear(2, 2)(torch.ones(2)).sum().backward()

    with torch._subclasses.FakeTensorMode():
        fake = nn.Linear(2, 2)
    for call in (nn.Linear(2, 2, device="meta"), fake, lambda _: build_and_run()):
        with pytest.raises(ValueError, match="meta device or is a fake"):
            footprint(call, torch.ones(2))


def test_freeing_by_resize_and_overlapping_views_of_an_array():
    weights = torch.ones(1000)
    assert footprint(lambda: (weights.untyped_storage().resize_(0), torch.ones(500))).high_water_bytes == 4000
    array = torch.ones(100).numpy()
    windows = [torch.from_numpy(array[start : start + 60]) for start in (0, 20, 40)]
    assert footprint(len, windows).start_bytes == 400


def test_the_sharded_tensors_of_fsdp2_have_their_kinds(tmp_path):
    code = """
import sys, torch, labkit
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo", init_method="file://" + sys.argv[1], rank=0, world_size=1)
mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
model = fully_shard(torch.nn.Linear(500, 500, bias=False), mesh=mesh)
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(500)).sum().backward(), optimizer.step()
kinds = labkit.footprint(lambda: (model, optimizer)).at_high_water
print(*(kinds[kind] // 10**6 for kind in ("weights", "gradients", "optimizer state", "inputs and others")))
"""
    assert run_python(code, args=[str(tmp_path / "store")]).split()[-4:] == ["1", "1", "2", "0"]


def test_a_tensor_that_is_listed_with_another_size_than_its_own_says_why():
    x, y = torch.ones(2, 2**18)
    part, spread, whole = torch.ones(2**18)[:256], torch.ones(256).expand(4, 256), torch.ones(64)
    used = footprint(lambda x, y, part, spread, whole: None, x, y, part, spread, whole)
    assert {block.name.split()[0]: (block.nbytes, block.remark) for block in used.largest} == {
        "x": (2 * MIB, "a view of 1 MiB, which shares this storage with y"),
        "part": (MIB, "a view of 1 KiB, which keeps this whole storage alive"),
        "spread": (1024, "a view that repeats these bytes, and would take 4 KiB as a copy"),
        "whole": (256, ""),
    }
    assert "shares this storage with y" in html(used) and "shares this storage with y" in str(used)
