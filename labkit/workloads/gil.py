"""The same Python function on one thread and on several, in an interpreter with or without the GIL."""

from __future__ import annotations

import inspect
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path

from labkit.machine import Feature
from labkit.machine.load import watching_load
from labkit.machine.processes import run_python
from labkit.timing import Comparison, scaled
from labkit.timing.results import Timing

IN_TURN, THREADED = "one after the other", "on threads"

_VARIABLE = "LABKIT_FREE_THREADED_PYTHON"
_IN_CHECKOUT = Path(__file__).parents[2] / ".envs" / "free-threaded" / "bin" / "python"
_PROBE = "import sysconfig; print(sysconfig.get_config_var('Py_GIL_DISABLED'))"

# Standard library only: the other interpreter has neither torch nor labkit.
_RACE = """
import json, os, platform, sys, time
from concurrent.futures import ThreadPoolExecutor

source, name, count, budget_s = json.loads(sys.argv[1])
namespace = {}
exec("from __future__ import annotations\\n" + source, namespace)
work = namespace[name]

def in_turn():
    return [work() for _ in range(count)]

def threaded():
    return [future.result() for future in [pool.submit(work) for _ in range(count)]]

# A scheduler can leave short-lived threads on the core that woke them, so each gets a core of its own.
cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
places = iter([cores[i * (len(cores) - 1) // (count - 1)] for i in range(count)] if cores else [])

samples = {in_turn: [], threaded: []}
with ThreadPoolExecutor(count, initializer=lambda: cores and os.sched_setaffinity(0, [next(places)])) as pool:
    order, deadline = list(samples), time.perf_counter() + budget_s
    while len(samples[in_turn]) < 9 or time.perf_counter() < deadline and len(samples[in_turn]) < 500:
        for variant in order:
            start = time.perf_counter()
            variant()
            samples[variant].append(time.perf_counter() - start)
        order.reverse()
gil = getattr(sys, "_is_gil_enabled", lambda: True)()
print("\\n" + json.dumps([platform.python_version(), gil, *samples.values()]))
"""


def _is_free_threaded(python: str) -> bool:
    return run_python(_PROBE, python=python, env={"PYTHON_GIL": "1"}, timeout_s=60).strip() == "1"


def find_free_threaded() -> str | None:
    """A Python built without the GIL: the one named in the environment, the checkout's, or one on PATH."""
    if named := os.environ.get(_VARIABLE):
        python = shutil.which(named)
        if python is None or not _is_free_threaded(python):
            problem = "is not a program" if python is None else "is not a free-threaded build"
            raise ValueError(
                f"{_VARIABLE} is {named!r}, which {problem}. Point it at python3.14t, or unset it."
            )
        return python
    for candidate in (str(_IN_CHECKOUT), "python3.14t", "python3.13t"):
        try:
            if (python := shutil.which(candidate)) and _is_free_threaded(python):
                return python
        except RuntimeError:  # a version manager's shim is on PATH even when its Python is not active
            continue
    return None


def free_threading() -> Feature:
    found = find_free_threaded() is not None
    cure = f"Run `make free-threaded` in the checkout, or set `{_VARIABLE}`."
    return Feature("Free threading", found, *(("", "") if found else ("no such Python was found", cure)))


def race_threads(
    work: Callable[[], object],
    *,
    python: str | None = None,
    gil: bool = True,
    threads: int = 2,
    budget_s: float = 2.0,
    timeout_s: float = 120,
) -> Comparison:
    """Time `threads` calls of `work`, one after the other and then on a thread each, in a new process.

    Only the source of `work` travels, so it must import what it needs. `python` defaults to this one, and
    `gil=False` needs a free-threaded build.
    """
    python = python or sys.executable
    if threads < 2:
        raise ValueError(f"A race of threads needs at least 2, and got {threads}.")
    if not inspect.isfunction(work) or work.__name__ == "<lambda>" or work.__closure__:
        raise TypeError("The work runs in another process, so it must be a self-contained `def` function.")
    if not gil and not _is_free_threaded(python):
        raise ValueError(f"{python} cannot switch its GIL off. Pass python=find_free_threaded().")
    job = [textwrap.dedent(inspect.getsource(work)), work.__name__, threads, scaled(budget_s)]
    env = {"PYTHON_GIL": str(int(gil))}
    with watching_load(threads) as load:
        printed = run_python(_RACE, python=python, env=env, timeout_s=timeout_s, args=[json.dumps(job)])
    version, gil_was_on, *samples = json.loads(printed.splitlines()[-1])
    timings = {
        name: Timing(tuple(times[1:]), calls_per_sample=1, first_call=times[0], mutates=False)
        for name, times in zip((IN_TURN, THREADED), samples, strict=True)
    }
    title = f"Python {version}, GIL {'on' if gil_was_on else 'off'}"
    return Comparison(timings, title, "cpu", threads, checked=False, interrupted=False, disturbed=load.cause)
