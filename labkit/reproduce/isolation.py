"""One experiment in a process of its own. The child prints a line of JSON for each row as it is measured."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict
from importlib import import_module

import torch

from labkit.machine import Host
from labkit.machine.processes import kill_tree
from labkit.reproduce.rows import Row
from labkit.timing import Speedup

_MARK = "labkit-row "  # libraries print too
_CHILD = "import sys; from labkit.reproduce.isolation import print_rows; print_rows(*sys.argv[1:])"


def print_rows(name: str, device: str, threads: str, budget_s: str) -> None:
    def send(row: Row) -> None:
        print(_MARK + json.dumps(asdict(row)), flush=True)

    torch.set_num_threads(int(threads))
    torch.manual_seed(0)
    try:
        for row in import_module(f"labkit.reproduce.{name}").run(torch.device(device), float(budget_s)):
            send(row)
    except (MemoryError, RuntimeError) as error:
        send(Row.for_lack_of_memory(name, error))
    except KeyboardInterrupt:
        sys.exit(130)


def rows_from_new_process(name: str, machine: Host, budget_s: float) -> Iterator[Row]:
    """The child shares this process's standard error, so its progress bar and any traceback show."""
    with subprocess.Popen(
        [sys.executable, "-c", _CHILD, name, str(machine.device), str(machine.threads), str(budget_s)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},  # labkit may be an uninstalled checkout
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as child:
        try:
            for line in child.stdout or ():
                if _MARK in line:
                    fields = json.loads(line.partition(_MARK)[2])
                    yield Row(**fields | {"speedup": fields["speedup"] and Speedup(**fields["speedup"])})
            child.wait()
        finally:
            if child.poll() is None:
                kill_tree(child.pid)
    if child.returncode == 130:
        raise KeyboardInterrupt
    if child.returncode < 0:
        yield Row.skipped(name, f"signal {-child.returncode} ended its process, perhaps for lack of memory")
    elif child.returncode:
        raise RuntimeError(f"The experiment {name!r} failed. Its traceback is on standard error, above.")
