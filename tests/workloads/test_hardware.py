import os
import threading

import psutil
import pytest
import torch

from labkit.workloads import hardware
from labkit.workloads.hardware import allowed_cpus, run_elsewhere, simd_levels


@pytest.mark.parametrize(
    ("best", "levels"),
    [
        ("AVX512", ["default", "avx2", "avx512"]),
        ("AVX2", ["default", "avx2"]),
        ("DEFAULT", ["default"]),
        ("NO AVX", ["default"]),
        ("SVE256", ["default", "sve256"]),
    ],
)
def test_no_level_is_above_the_processors(best, levels, monkeypatch):
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: best)
    assert simd_levels() == levels


def test_the_result_comes_back_whatever_is_printed():
    script = "import os; print('noise', end=''); result = {1: os.environ['LEVEL']}"
    assert run_elsewhere(script, env={"LEVEL": "low"}) == {1: "low"}


def test_only_the_other_process_is_pinned():
    if (cpus := allowed_cpus()) is None:
        pytest.skip("needs CPU affinity")
    assert (
        run_elsewhere("import psutil; result = psutil.Process().cpu_affinity()", cpus=cpus[-1:]) == cpus[-1:]
    )
    assert allowed_cpus() == cpus


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs thread affinity")
def test_each_worker_has_its_own_cpu():
    cpus, both_started = allowed_cpus(), threading.Barrier(2)

    def where(_):
        both_started.wait(60)
        return tuple(os.sched_getaffinity(0))

    with hardware.on_two_cores() as pool:
        assert sorted(pool.map(where, range(2))) == [(cpus[0],), (cpus[-1],)]
    assert allowed_cpus() == cpus


def test_bad_input(monkeypatch):
    with pytest.raises(RuntimeError, match="variable called `result`"):
        run_elsewhere("answer = 1")
    with pytest.raises(TimeoutError):
        run_elsewhere("while True: pass", timeout_s=0.1)
    monkeypatch.setattr(hardware, "allowed_cpus", lambda: None)
    with pytest.raises(ValueError, match="no affinity"):
        run_elsewhere("result = 1", cpus=[0])


def test_a_spent_budget_still_gives_enough_samples_for_an_interval():
    assert hardware.repeated(lambda: 1, budget_s=1e-9) == [1] * hardware.FEWEST_REPEATS


def test_thread_counts_take_turns_and_the_setting_is_restored():
    before, seen = torch.get_num_threads(), []
    race = hardware.race_threads(lambda: seen.append(torch.get_num_threads()), [2, 1, 2], budget_s=1e-9)
    assert race.names == ("1 thread", "2 threads") and race.rounds == hardware.FEWEST_REPEATS
    assert sum(a != b for a, b in zip(seen, seen[1:], strict=False)) >= race.rounds
    assert set(seen) == {1, 2} and torch.get_num_threads() == before
    with pytest.raises(ValueError, match="1 or more"):
        hardware.race_threads(lambda: None, [0])


def test_each_simd_level_has_a_process_which_ends_with_the_race():
    before = psutil.Process().children()
    races = hardware.race_simd("print('noise'); jobs = {'a × b': int, 'c': print}", budget_s=1e-9)
    assert list(races) == ["a × b", "c"]
    assert races["c"].names[-1] == torch.backends.cpu.get_cpu_capability()
    assert len(races["c"].names) == min(2, len(simd_levels()))
    assert set(psutil.Process().children()) <= set(before)


def test_a_simd_script_that_fails_or_hangs(monkeypatch):
    monkeypatch.setattr(hardware, "simd_levels", lambda: ["default"])
    with pytest.raises(RuntimeError, match="called `jobs`"):
        hardware.race_simd("work = 1")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        hardware.race_simd("jobs = {'a': lambda: 1 / 0}")
    with pytest.raises(TimeoutError):
        hardware.race_simd("while True: pass", timeout_s=0.1)
