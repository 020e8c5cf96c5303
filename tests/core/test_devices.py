"""Devices that are not here, imitated after torch's documented behaviour."""

import io
import sys
from types import SimpleNamespace

import pytest
import torch

import labkit
from labkit import ResultsDiffer, compare, footprint, host
from labkit.core import clock, devices
from labkit.core.devices import Cuda, Device, Mps, out_of_memory
from labkit.internals import profiler
from labkit.internals.base import Unavailable
from labkit.machine import features
from labkit.machine.processes import run_python
from labkit.reproduce.rows import Row
from labkit.timing import checking
from tests.contract.training import WITH_TORCHSCRIPT
from tests.layers.made_up import CEILINGS

GPU = torch.device("cuda", 0)


class Card:
    """Stands in for `torch.cuda` or `torch.xpu`: work is queued, and takes its time when it is waited for."""

    def __init__(self):
        self.time, self.queue, self.allocated = 0.0, [], 0

    def launch(self, seconds):
        self.queue.append(seconds)
        self.allocated += 1

    def synchronize(self, device):
        self.time += sum(self.queue)
        self.queue.clear()

    def compute_on_the_host(self):
        self.time += 1e-5

    is_available = is_initialized = device_count = memory_reserved = lambda self, *device: 1
    get_rng_state = lambda self, device: torch.zeros(1)  # noqa: E731
    memory_stats = lambda self, device: {"allocation.all.allocated": self.allocated}  # noqa: E731


@pytest.fixture(params=["cuda", "xpu"])
def card(request, monkeypatch):
    card = Card()
    card.name = f"{request.param}:0"
    monkeypatch.setattr(Device, "_module", card)
    for module in (devices, labkit.core.settings):
        monkeypatch.setattr(module, "accelerator_kinds", lambda: (request.param,))
    monkeypatch.setattr(clock, "now", lambda: card.time)
    return card


def test_a_race_waits_for_the_device_that_it_uses_and_names_it(card):
    card.launch(99)  # earlier work, which is not the variants' to pay for
    race = compare({"a": lambda: card.launch(4e-3), "b": lambda: card.launch(1e-3)}, budget_s=0.1)
    assert race.first_call("a") == pytest.approx(4e-3) and race.speedup("b").estimate == pytest.approx(4)
    assert race.device == card.name and not race.notes


def test_a_cpu_race_stays_a_cpu_race_while_the_device_holds_memory(card):
    race = compare({"a": card.compute_on_the_host}, budget_s=0.1)
    assert race.device == "cpu" and race.timings["a"].calls_per_sample == 32


def test_a_race_after_profiling_says_that_launches_are_slower(card, monkeypatch):
    monkeypatch.setattr(profiler, "attached_to", {card.name.partition(":")[0]})
    assert "stays attached" in compare({"a": lambda: card.launch(1e-3)}, budget_s=0.1).notes[0]
    assert not compare({"a": card.compute_on_the_host}, budget_s=0.1).notes


@pytest.mark.parametrize("card", ["xpu"], indirect=True)
def test_footprint_says_where_it_cannot_count(card):
    with pytest.raises(Unavailable, match="cannot count memory on xpu.*Move the call to the CPU"):
        footprint(card.launch, 1)
    assert footprint(torch.ones, 4).peak_bytes == 16


def test_a_mac_uses_its_cpu_unless_told_otherwise(monkeypatch):
    monkeypatch.delenv("LABKIT_DEVICE", raising=False)
    monkeypatch.setattr(Cuda, "count", lambda self: 0)
    monkeypatch.setattr(Cuda, "why_absent", lambda self: "")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 2**33)
    assert host().device.type == "cpu" and "LABKIT_DEVICE=mps" in host().facts()["GPU"]
    monkeypatch.setenv("LABKIT_DEVICE", "mps")
    assert (host().device.type, host().device_name) == ("mps", "Apple GPU") and "GPU" not in host().facts()
    assert not (Mps.has_float64 or Mps.reports_allocations or Mps.reports_kernel_times)


def test_a_driver_that_is_too_old_is_named(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).\nMore.")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    assert "driver on your system is too old" in host("cpu").facts()["GPU"]
    with pytest.raises(ValueError, match="too old"):
        host("cuda")


@pytest.mark.parametrize(
    ("generation", "convolves", "agrees"), [(8, True, True), (8, False, False), (7, True, False)]
)
def test_float32_is_checked_loosely_only_where_tf32_was_used(monkeypatch, generation, convolves, agrees):
    monkeypatch.setattr(checking, "accelerators_of", lambda tensors: [GPU])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    x = torch.rand(1, 1, 8) + 1
    work = (lambda: torch.conv1d(x, x)) if convolves else (lambda: x @ x.mT)
    variants = {"a": work, "b": lambda: work() * 1.002}
    if agrees:
        assert compare(variants, budget_s=0.01).checked
    else:
        with pytest.raises(ResultsDiffer):
            compare(variants, budget_s=0.01)


def test_running_out_of_gpu_memory_in_a_race_skips_one_row():
    def too_large():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    with pytest.raises(RuntimeError) as caught:
        compare({"a": too_large})
    assert Row.for_lack_of_memory("block", caught.value).note.startswith("skipped: CUDA out of memory")
    assert out_of_memory(RuntimeError("something else")) is None
    with pytest.raises(RuntimeError, match="something else"):
        Row.for_lack_of_memory("block", RuntimeError("something else"))


def test_torchscript_counts_as_missing_where_its_fuser_cannot_compile(monkeypatch):
    monkeypatch.setattr(features, "_optimized_graph", lambda device: RuntimeError("nvrtc: error: no sm_120"))
    feature = features.probe_torchscript.__wrapped__(GPU)
    assert not feature and ("nvrtc" in feature.reason or "switched off" in feature.reason)


def test_cuda_events_time_a_call(monkeypatch):
    log = []

    def event(enable_timing):
        return SimpleNamespace(
            record=lambda: log.append("record"), synchronize=list, elapsed_time=lambda end: 2.0
        )

    monkeypatch.setattr(torch.cuda, "Event", event)
    monkeypatch.setattr(torch.cuda, "device", lambda device: io.StringIO())
    monkeypatch.setattr(Device, "synchronize", lambda self: log.append("wait"))
    assert clock.gpu_seconds(log.append, lambda: ("call",), GPU) == 2e-3  # events count milliseconds
    assert log[:4] == ["wait", "record", "call", "record"]


def double(x):
    return (x * 2).tanh()


def test_results_print_under_the_code_pages_of_windows(monkeypatch):
    monkeypatch.setattr("labkit.layers.examine.ceilings", lambda device, dtype: CEILINGS)
    x = torch.ones(2, requires_grad=True)
    results = [look(double, x) for look in WITH_TORCHSCRIPT.values()]
    race = compare({"a": int, "b": int}, precision=0.1, budget_s=0.01)
    results += [race, race.speedup("b"), labkit.autograd_graph(double(x)), CEILINGS, host()]
    for encoding in ["gbk", "cp932", "cp1251", "cp437", "ascii"]:
        console = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
        monkeypatch.setattr(sys, "stdout", console)
        print(*results, sep="\n")
        assert "1.00 us" in console.buffer.getvalue().decode(encoding).replace("µ", "u")


@pytest.mark.gpu
def test_a_snapshot_takes_no_memory_of_the_gpu():
    from labkit.core.snapshot import restoring

    weight = torch.ones(2**24, device="cuda")
    before = torch.cuda.memory_allocated()
    with restoring(weight):
        assert torch.cuda.memory_allocated() == before
        weight.add_(1)
    assert weight.eq(1).all()


@pytest.mark.gpu
def test_a_first_footprint_is_not_charged_for_the_workspace_of_cublas():
    from labkit.machine.processes import run_python

    code = (
        "import torch, labkit; x = torch.ones(256, 256).cuda(); print(labkit.footprint(x.mm, x).peak_bytes)"
    )
    assert run_python(code).strip() == str(4 * 256 * 256)


@pytest.mark.parametrize(
    ("capability", "works"),
    [((7, 0), False), ((6, 1), False), ((7, 5), True), ((8, 9), True), ((13, 0), True)],
)
def test_a_card_that_this_torch_has_no_code_for_is_passed_over(capability, works, monkeypatch):
    monkeypatch.delenv("LABKIT_DEVICE", raising=False)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    for name, value in {"count": 1, "name": "Old Card", "total_memory": 1}.items():
        monkeypatch.setattr(Cuda, name, lambda self, value=value: value)
    assert host().device.type == ("cuda" if works else "cpu")
    if not works:
        assert "no code for the Old Card" in host().facts()["GPU"] and "older CUDA" in host().unused_gpu
        with pytest.raises(ValueError, match="no code for"):
            host("cuda")


def test_the_first_recording_asks_for_the_gpu_too(monkeypatch):
    """Kineto is set up once in a process, for the activities of its first recording."""
    cpu, gpu = torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA
    monkeypatch.setattr(torch.autograd, "_supported_activities", lambda: {cpu, gpu})
    monkeypatch.setattr(profiler, "_has_recorded", False)
    first, second = profiler.profiler_for(memory=True), profiler.profiler_for(memory=True)
    assert (first.kineto_activities, first.use_device, second.kineto_activities) == ({cpu, gpu}, None, {cpu})


def test_diagnose_neither_starts_nor_stops_the_profiler_in_a_graph_capture(monkeypatch):
    capturing, layer, states = [False], torch.nn.Linear(2, 2), []
    monkeypatch.setattr(profiler, "is_capturing_a_graph", lambda: capturing[0])
    with labkit.diagnose():
        for captured in [False, True, True, True, False, False, True, True, True, False]:
            capturing[0], before = captured, profiler.profiler_is_running()
            layer(torch.ones(2)).sum().backward()
            states += [(before, profiler.profiler_is_running())] * captured
    assert all(before == after for before, after in states) and any(before for before, _ in states)


@pytest.mark.gpu
def test_a_footprint_does_not_hide_kernels_from_later_profilers():
    code = """
import torch, labkit
labkit.footprint(torch.ones, 4)
with torch.profiler.profile() as profile:
    torch.ones(4, device="cuda").exp()
print(any(event.device_type.name == "CUDA" for event in profile.events()))
"""
    assert run_python(code).split()[-1] == "True"
