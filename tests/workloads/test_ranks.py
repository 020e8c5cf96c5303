import pickle
import subprocess
import sys
import threading

import psutil
import pytest
import torch
import torch.distributed as dist

from labkit.workloads import ranks
from labkit.workloads.ranks import run_ranks

pytestmark = pytest.mark.skipif(ranks.obstacle() is not None, reason=str(ranks.obstacle()))


@pytest.fixture(autouse=True)
def nothing_is_left_behind(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before
    assert not list(tmp_path.glob("labkit-ranks-*"))


def test_ranks_are_real_processes_that_talk_on_loopback_alone():
    def work(scale):
        total = torch.tensor(scale * (dist.get_rank() + 1))
        dist.all_reduce(total)
        me = psutil.Process()
        sockets = me.net_connections() if hasattr(me, "net_connections") else me.connections()
        return dist.get_rank(), me.pid, total.item(), {socket.laddr.ip for socket in sockets}

    rank, pids, totals, addresses = zip(*run_ranks(work, 10), strict=True)
    assert rank == (0, 1) and totals == (30, 30)
    assert len({*pids, psutil.Process().pid}) == 3
    assert addresses == ({"127.0.0.1"}, {"127.0.0.1"})


def test_an_error_in_one_rank_is_reported_and_stops_the_other():
    def work():
        if dist.get_rank() == 1:
            raise KeyError("lost batch")
        threading.Event().wait()

    with pytest.raises(RuntimeError, match="(?s)Rank 1 failed.*lost batch"):
        run_ranks(work)


def test_a_hang_is_stopped_at_the_time_limit():
    with pytest.raises(TimeoutError, match="every send has its recv"):
        run_ranks(lambda: threading.Event().wait(), timeout_s=0.5)


def test_an_interrupt_stops_the_ranks(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(ranks, "_wait", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_ranks(lambda: threading.Event().wait())


def test_a_rank_exits_when_its_parent_is_gone(tmp_path):
    with (tmp_path / "job").open("wb") as job:
        job.write(ranks.by_value((print, (), 2, 600)))
    with subprocess.Popen([sys.executable, "-c", ""]) as parent:
        command = [sys.executable, "-c", ranks._BOOT, str(tmp_path), "0", str(parent.pid), *sys.path]
    env = {**psutil.Process().environ(), "GLOO_SOCKET_IFNAME": ranks._loopback()}
    # That parent has ended by now. Rank 1 never comes, so rank 0 would wait.
    done = subprocess.run(command, capture_output=True, env=env, timeout=120)
    assert done.returncode == 1 and b"Traceback" not in done.stderr


def test_notebook_functions_travel_with_what_they_use():
    notebook = {"__name__": "__main__", "torch": torch, "item": threading.Lock()}
    exec(
        "BASE = 2\n"
        "def power(n): return BASE * power(n - 1) if n else torch.ones(()).item()\n"
        "def make(offset): return lambda n=3, *, sign=-1: sign * power(n) + offset\n",
        notebook,
    )
    assert pickle.loads(ranks.by_value(notebook["make"](100)))() == 92


def test_bad_requests_are_refused_before_anything_starts(monkeypatch):
    with pytest.raises(TypeError, match="needs a function"):
        run_ranks(3)
    with pytest.raises(ValueError, match="must be positive"):
        run_ranks(print, timeout_s=0)
    monkeypatch.setattr(ranks, "PROCESS_BYTES", 2**60)
    with pytest.raises(MemoryError, match="2 more Python processes"):
        run_ranks(print)
