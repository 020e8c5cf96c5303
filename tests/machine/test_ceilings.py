import itertools
from dataclasses import replace

import pytest
import torch

from labkit.core.devices import cpu
from labkit.core.settings import using_threads
from labkit.layers import caches, ceilings, page_faults
from labkit.machine import ceilings as roofs
from labkit.machine import load
from tests.layers.made_up import CEILINGS, MiB


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(roofs, "free_memory", lambda device: 12 * MiB)
    monkeypatch.setattr(roofs, "_KNOWN", {})


def test_the_roof_follows_the_working_set():
    assert CEILINGS.bandwidth(100) == 100e9  # the smallest rung measured slow, and that is no roof
    assert CEILINGS.bandwidth(8 * MiB) == 100e9
    assert CEILINGS.bandwidth(300 * MiB) == CEILINGS.bytes_per_s == 10e9
    assert CEILINGS.ridge == 10
    assert (CEILINGS.roof(1), CEILINGS.roof(1, MiB), CEILINGS.roof(50)) == (10e9, 100e9, 100e9)


def test_ceilings_fit_the_free_memory_and_are_remembered(little_memory, monkeypatch):
    state = torch.get_rng_state()
    first = ceilings("cpu")
    assert torch.equal(state, torch.get_rng_state())
    assert [size for size, _ in first.ladder] == [MiB // 4, MiB, 4 * MiB]
    assert "FLOP/s" in repr(first)
    monkeypatch.setattr(roofs, "_arithmetic", lambda device, dtype: 1.0)
    assert ceilings("cpu") == first
    assert ceilings("cpu", torch.float64).flops_per_s == 1.0
    with using_threads(first.threads + 1):
        assert ceilings("cpu").flops_per_s == 1.0
    assert ceilings("cpu", refresh=True).flops_per_s == 1.0


def test_bad_input():
    with pytest.raises(ValueError, match="floating point"):
        ceilings("cpu", torch.int64)
    with pytest.raises(ValueError, match="no device"):
        ceilings("abacus")


def test_a_missing_fault_counter_gives_no_cost(monkeypatch):
    monkeypatch.setattr(roofs, "page_faults", lambda: None)
    assert roofs._page_fault_seconds() is None


@pytest.mark.parametrize(("touched", "cost"), [([9, 1, 1, 1, 1], 0.004), ([9] * 5, None)])
def test_a_disturbed_second_pass_does_not_make_page_faults_free(monkeypatch, touched, cost):
    times, faults = iter([time for second in touched for time in (5, second)]), itertools.count(0, 1000)
    monkeypatch.setattr(roofs.clock, "time_calls", lambda jobs: next(times))
    monkeypatch.setattr(roofs, "page_faults", lambda: next(faults))
    assert roofs._page_fault_seconds() == cost


def test_page_faults_never_go_down():
    before = page_faults()
    assert before is None or page_faults() >= before > 0


def test_caches_are_read_from_sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "CACHE_FOLDER", tmp_path)
    monkeypatch.setattr(cpu.sys, "platform", "linux")
    assert caches() == {}
    for n, row in enumerate([("Data", 1, "32K"), ("Instruction", 1, "64K"), ("Unified", 2, "2M")]):
        (tmp_path / f"index{n}").mkdir()
        for name, value in zip(("type", "level", "size"), row, strict=True):
            (tmp_path / f"index{n}" / name).write_text(f"{value}\n")
    assert caches() == {"L1": 32 * 1024, "L2": 2 * MiB}


@pytest.mark.gpu
def test_gpu_ceilings():
    found = ceilings("cuda")
    assert found.device.index is not None and found.page_fault_s is None
    assert caches("cuda")["L2"] > 0


@pytest.mark.parametrize(("stall_s", "flops_per_s"), [(0.016, 100e9), (0, 1e8)])
def test_waiting_for_a_busy_core_does_not_end_the_sizes_and_a_slow_dtype_does(
    monkeypatch, stall_s, flops_per_s
):
    sizes = []

    def seconds(work, device, budget_s):
        if work.func is not torch.mm:
            return 1.0
        sizes.append(len(work.args[0]))
        return 2 * sizes[-1] ** 3 / flops_per_s + stall_s * (torch.get_num_threads() > 1)

    monkeypatch.setattr(roofs, "best_seconds", seconds)
    with using_threads(2):
        assert roofs._arithmetic(torch.device("cpu"), torch.float32) > flops_per_s / 2
    assert max(sizes) == (1024 if stall_s else 128)


def test_ceilings_from_a_busy_machine_are_marked_and_taken_again_when_it_is_quiet(little_memory, monkeypatch):
    free, measured = [0.3], []

    def measure(device, dtype, memory):
        measured.append(threads := torch.get_num_threads())
        rate = 100e9 if free[0] > 1 else 50e9 if threads == 1 else 1e9  # threads wait for each other
        return replace(CEILINGS, threads=threads, flops_per_s=rate)

    monkeypatch.setattr(roofs, "_measure", measure)
    monkeypatch.setattr(load, "cores_left_since", lambda before: free[0])
    with using_threads(2):
        busy = ceilings("cpu")
        assert (busy.flops_per_s, busy.disturbed) == (50e9, True) and "busy machine" in repr(busy)
        assert ceilings("cpu") is busy and measured == [2, 1]
        free[0] = 2
        assert ceilings("cpu") == CEILINGS and ceilings("cpu") == CEILINGS and measured == [2, 1, 2]
