"""Run a function in several real `torch.distributed` processes, on this machine's loopback alone.

The processes meet through a file, so no rendezvous port is opened, and gloo is bound to 127.0.0.1.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from labkit.machine import require_memory
from labkit.machine.processes import kill_tree

T = TypeVar("T")

# An interpreter with torch and an optimizer loaded, not counting pages that it shares with others.
PROCESS_BYTES = 250 * 2**20

_BOOT = "import sys; sys.path[:0] = sys.argv[4:]; from labkit.workloads.ranks import _serve; _serve()"


def _loopback() -> str | None:
    interfaces = psutil.net_if_addrs()
    return next(
        (name for name in interfaces if any(a.address == "127.0.0.1" for a in interfaces[name])), None
    )


def obstacle() -> str | None:
    """Why ranks cannot be started here, or None if they can."""
    if not (dist.is_available() and dist.is_gloo_available()):
        return "this build of PyTorch has no gloo backend"
    return None if _loopback() else "no network interface has the address 127.0.0.1"


def by_value(obj: Any) -> bytes:
    """A pickle that holds the code which no other process can import, such as a notebook's classes."""
    import cloudpickle  # here, so that the module loads on a server that has only torch

    return bytes(cloudpickle.dumps(obj))


def _exit_with_parent(parent: int) -> None:
    """This polls, because on Windows a thread that waits on a pipe can keep others from loading DLLs."""
    with suppress(psutil.Error):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)
    os._exit(1)


def _serve() -> None:
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    threading.Thread(target=_exit_with_parent, args=[int(sys.argv[3])], daemon=True).start()
    fn, args, processes, timeout_s = pickle.loads((folder / "job").read_bytes())
    store = dist.FileStore(str(folder / "store"), processes)
    # Longer than the parent's limit, so that a hang is always reported as a timeout.
    patience = timedelta(seconds=timeout_s + 60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=processes, timeout=patience)
    (folder / f"result{rank}").write_bytes(pickle.dumps(fn(*args)))
    dist.barrier()
    # Gloo's threads can abort an ordinary shutdown, and all that matters is already on disk.
    os._exit(0)


def _stop(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        kill_tree(process.pid)


def _wait(ranks: list[subprocess.Popen[bytes]], folder: Path, timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while (statuses := [process.poll() for process in ranks]) != [0] * len(ranks):
        if any(statuses):
            # One rank's failure breaks the others' connections, so the cause may be in any log.
            logs = [(folder / f"log{r}").read_text("utf-8", "replace")[-1500:] for r in range(len(ranks))]
            details = "".join(f"\n--- rank {r} ---\n{log}" for r, log in enumerate(logs) if log)
            rank, status = next((r, s) for r, s in enumerate(statuses) if s)
            raise RuntimeError(f"Rank {rank} failed with status {status}, so all were stopped.{details}")
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"The ranks did not finish in {timeout_s:g} s and were stopped. Check that every send has "
                "its recv and that all ranks make the same collective calls, or raise timeout_s."
            )
        time.sleep(0.02)


def run_ranks(fn: Callable[..., T], *args: Any, processes: int = 2, timeout_s: float = 120) -> list[T]:
    """Call `fn(*args)` in each process of a new gloo group, and return the results by rank.

    `fn` may be defined in a notebook. The ranks share this process's threads equally. None outlives
    the call, whether it returns, fails, runs out of time or is interrupted.
    """
    if not callable(fn):
        raise TypeError(f"run_ranks needs a function to run, not {type(fn).__name__}.")
    if processes < 1 or not timeout_s > 0:
        raise ValueError(f"processes and timeout_s must be positive, not {processes} and {timeout_s}.")
    if reason := obstacle():
        raise RuntimeError(f"Cannot start ranks: {reason}.")
    require_memory(processes * PROCESS_BYTES, f"{processes} more Python processes", torch.device("cpu"))
    threads = str(max(1, torch.get_num_threads() // processes))
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": str(_loopback()),
        "OMP_NUM_THREADS": threads,
        "MKL_NUM_THREADS": threads,
        "PYTHONIOENCODING": "utf-8",
    }
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="labkit-ranks-")))
        (folder / "job").write_bytes(by_value((fn, args, processes, timeout_s)))
        ranks = []
        for rank in range(processes):
            log = cleanup.enter_context((folder / f"log{rank}").open("wb"))
            command = [
                sys.executable,
                "-c",
                _BOOT,
                str(folder),
                str(rank),
                str(os.getpid()),
                *map(str, sys.path),
            ]
            process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            ranks.append(cleanup.enter_context(process))
            cleanup.callback(_stop, process)
        _wait(ranks, folder, timeout_s)
        return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(processes)]
