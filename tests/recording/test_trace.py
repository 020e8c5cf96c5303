"""A live recording and its file give the same `Trace`."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from labkit import diagnose
from labkit.diagnosis.gpu import gpu_of
from labkit.diagnosis.gpu.account import Account
from labkit.diagnosis.traces.reporting import report
from labkit.internals.profiler import profiling
from labkit.internals.profiler_events import inferred_category
from labkit.machine.processes import run_python
from labkit.recording.flops import flops_of
from labkit.recording.trace import read_trace, trace_of


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    model = nn.Sequential(
        nn.Conv2d(4, 6, 3, stride=2, padding=1), nn.ConvTranspose2d(6, 2, 2), nn.Flatten(), nn.Linear(50, 3)
    )
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0), torch.ones(10, 4, 8, 8)
    with FlopCounterMode(display=False) as counter:
        model(x[:5]).sum().backward()
    with profiling(detailed=True) as profile:
        for batch in torch.utils.data.DataLoader(x, 5):
            model(batch).sum().backward()
            optimizer.step()
    path = tmp_path_factory.mktemp("trace") / "trace.json"
    profile.export_chrome_trace(str(path))
    return profile, path, counter.get_total_flops()


def test_both_feeders_give_the_same_spans(recorded):
    def spans(trace):
        return [
            (s.thread, s.kind, s.name, s.end - s.start, s.sequence, s.is_backward, s.flops)
            for thread in trace.threads.values()
            for s in thread
        ]

    live, read = trace_of(recorded[0]), read_trace(recorded[1])
    assert spans(live) == spans(read) != []
    assert sorted(n for _, n in live.allocations) == sorted(n for _, n in read.allocations) != []
    assert report(Account(live), "").counts.flops == recorded[2]


def test_a_trace_from_a_cpu_has_steps_phases_and_the_flops_that_torch_counts(recorded):
    run = diagnose(recorded[1])
    assert (run.steps, run.gpu, run.counts.flops) == (2, None, recorded[2])
    assert all(run.phases[phase] > 0 for phase in ("data", "forward", "backward", "optimizer"))
    assert run.operators and {lane.kind for lane in run.lanes} == {"steps", "loop", "thread"}


def test_the_flops_of_attention_are_those_of_torchs_formulas():
    from torch.utils.flop_counter import sdpa_backward_flop_count, sdpa_flop_count

    q, k, v, out = [2, 3, 5, 8], [2, 3, 7, 8], [2, 3, 7, 4], [2, 3, 5, 4]
    name = "aten::_scaled_dot_product_flash_attention"
    assert flops_of(name, {"Input Dims": [q, k, v]}) == sdpa_flop_count(q, k, v)
    assert flops_of(f"{name}_backward", {"Input Dims": [out, q, k, v]}) == sdpa_backward_flop_count(
        out, q, k, v
    )
    assert flops_of("aten::convolution", {"Input Dims": [q, k]}) is None  # its strides are not given


@pytest.mark.parametrize(
    ("name", "device", "category"),
    [
        ("aten::mm", "CPU", "cpu_op"),
        ("cuLaunchKernel", "CPU", "cuda_runtime"),
        ("gemm", "CUDA", "kernel"),
        ("Memcpy DtoD (Device -> Device)", "CUDA", "gpu_memcpy"),
        ("Stream Sync", "CUDA", "cuda_sync"),
    ],
)
def test_an_event_that_names_no_category_gets_one(name, device, category):
    raw = SimpleNamespace(
        name=lambda: name,
        device_type=lambda: SimpleNamespace(name=device),
        is_user_annotation=lambda: False,
        is_python_function=lambda: False,
    )
    assert inferred_category(raw) == category


def test_reading_a_file_imports_no_torch(recorded):
    code = (
        "import sys; from labkit.recording.trace import *; read_trace(sys.argv[1]); print('torch' in "
        "sys.modules)"
    )
    assert run_python(code, args=[str(recorded[1])], timeout_s=300).strip() == "False"


@pytest.mark.gpu
def test_a_live_recording_has_the_kernels_of_its_file(tmp_path):
    x = torch.ones(256, 256, device="cuda")
    with profiling("cuda") as profile:
        (x @ x).sum().item()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    live, read = gpu_of(trace_of(profile)), gpu_of(read_trace(tmp_path / "trace.json"))
    assert live.kernels == read.kernels and live.name == read.name
    assert {work.name for work in live.by_operator} == {"aten::matmul", "aten::sum"}
