import os
import sys

import psutil
import pytest
import torch

from labkit import host
from labkit.core import limits
from labkit.machine import require_memory
from labkit.machine.processes import run_python

GIB = 2**30
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000",
    "sys/fs/cgroup/pod/memory.max": str(GIB),
    "sys/fs/cgroup/pod/memory.stat": f"anon {GIB - 100}\nfile 5",
}
VERSION_1 = {
    "proc/self/cgroup": "3:cpu,cpuacct:/docker/abc\n2:memory:/docker/abc",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": str(GIB),
    "sys/fs/cgroup/memory/memory.stat": f"total_rss {GIB - 100}",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_container_limits_are_seen(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "ROOT", tmp_path)
    machine = host("cpu")
    assert (machine.cores, machine.threads, machine.memory_bytes) == (1, 1, GIB)
    require_memory(100, "This")
    with pytest.raises(MemoryError, match="This needs about 101 B, and cpu has 100 B free"):
        require_memory(101, "This")


def test_without_cgroups_the_whole_machine_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROOT", tmp_path)
    assert limits.cpu_quota() is None and limits.memory_limit() == psutil.virtual_memory().total


def test_the_argument_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("LABKIT_DEVICE", "tpu")
    assert host("cpu").device == torch.device("cpu")
    with pytest.raises(ValueError, match="no device 'tpu'.*unset LABKIT_DEVICE"):
        host()


@pytest.mark.parametrize("device", ["cuda:99", "cpu:1", "gpu", "cuda:x"])
def test_an_absent_device_is_refused(device):
    with pytest.raises(ValueError, match="There is no device.*Choose"):
        host(device)


def test_each_missing_feature_has_a_reason_and_a_cure():
    code = "import labkit; print(*labkit.host('cpu').features[:3], sep='\\n')"
    compiler, *jit = run_python(code, env={"CXX": "/nonexistent", "PYTORCH_JIT": "0"}).splitlines()
    assert compiler.startswith("no: no C++ compiler was found. ")
    assert len(jit) == 2 and all(line.startswith("no: ") and "PYTORCH_JIT" in line for line in jit)


def test_the_report_names_every_feature():
    machine = host()
    assert all(feature.name in machine.report() for feature in machine.features)
    assert all(feature.works or (feature.reason and feature.cure) for feature in machine.features)


@pytest.mark.gpu
def test_cuda_is_chosen_and_named():
    assert host().device.type == "cuda" and host().device_name == torch.cuda.get_device_name()


def test_a_failing_process_shows_its_error():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run_python("1 / 0")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows reports children differently")
def test_a_process_past_its_limit_is_stopped():
    before = psutil.Process(os.getpid()).children()
    with pytest.raises(TimeoutError, match="was stopped"):
        run_python("import time; time.sleep(600)", timeout_s=0.3)
    assert set(psutil.Process(os.getpid()).children()) <= set(before)
