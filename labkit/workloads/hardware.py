"""Scaffolding of lessons 03 to 05: races between settings of a process."""

from __future__ import annotations

import ast
import base64
import os
import pickle
import random
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from statistics import median
from typing import Any, TypeVar

import psutil
import torch

from labkit.core import clock
from labkit.core.interrupts import raise_if_stopped
from labkit.core.settings import using_threads
from labkit.machine.load import watching_load
from labkit.machine.processes import kill_tree, run_python
from labkit.timing import Comparison
from labkit.timing.results import Timing
from labkit.units import plural

T = TypeVar("T")

FEWEST_REPEATS = 8  # a median of fewer than six samples has no 95% interval
SETTLE_S = 0.01  # after a change of the thread count, threads start up or spin for a moment

# The affinity is set before torch is imported, because its threads inherit it when they start.
_RUNNER = """
import base64, pickle, sys
if cpus := [int(cpu) for cpu in sys.argv[2:]]:
    import psutil
    psutil.Process().cpu_affinity(cpus)
names = {"__name__": "__main__"}
exec(compile(sys.argv[1], "<script>", "exec"), names)
if "result" not in names:
    sys.exit("The script must leave what it measured in a variable called `result`.")
print("\\n" + base64.b64encode(pickle.dumps(names["result"])).decode())
"""

# Answers each line of its input, a job's number, with a line that holds the job's time.
_TIMER = """
import sys, time, torch
answers, sys.stdout = sys.stdout, sys.stderr
torch.set_num_threads(1)
names = {"__name__": "__main__"}
exec(compile(sys.argv[1], "<script>", "exec"), names)
if not names.get("jobs"):
    sys.exit("The script must leave its functions in a dictionary called `jobs`.")
def answer(value):
    print("answer", ascii(value), file=answers, flush=True)
answer((torch.backends.cpu.get_cpu_capability(), list(names["jobs"])))
for line in sys.stdin:
    job = list(names["jobs"].values())[int(line)]
    job()
    start = time.perf_counter()
    job()
    answer(time.perf_counter() - start)
"""


def simd_levels() -> list[str]:
    """The values of ATEN_CPU_CAPABILITY that are safe here, plainest first.

    Torch does not check the variable against the processor, and a level too high is an illegal instruction.
    """
    best = torch.backends.cpu.get_cpu_capability().lower().replace(" ", "")
    ladder = ["default", "avx2", "avx512"]
    if best in ladder:
        return ladder[: ladder.index(best) + 1]
    return ["default"] if best == "noavx" else ["default", best]


def allowed_cpus() -> list[int] | None:
    """The CPUs that this process may run on, or None where the system has no affinity, as on macOS."""
    process = psutil.Process()
    return sorted(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else None


def on_two_cores() -> ThreadPoolExecutor:
    """Two worker threads, each pinned to its own CPU where the system can pin a thread.

    Left alone, the scheduler may run two short jobs on one core. Linux numbers the two hardware threads
    of a core side by side or half the list apart, so the first and the last CPU are on different cores.
    """
    if not hasattr(os, "sched_setaffinity"):
        return ThreadPoolExecutor(2)
    cpus = sorted(os.sched_getaffinity(0))
    free = [cpus[0], cpus[-1]]
    return ThreadPoolExecutor(2, initializer=lambda: os.sched_setaffinity(0, [free.pop()]))


def run_elsewhere(
    script: str, *, env: Mapping[str, str] | None = None, cpus: Sequence[int] = (), timeout_s: float = 180
) -> Any:
    """Run `script` in a new process, confined to `cpus` if any are given, and return its `result`."""
    if not set(cpus) <= set(allowed := allowed_cpus() or ()):
        cure = f"Choose from {list(allowed)}." if allowed else "This system has no affinity, so pass no cpus."
        raise ValueError(f"The process cannot be confined to CPUs {list(cpus)}. {cure}")
    printed = run_python(_RUNNER, env=env, timeout_s=timeout_s, args=[script, *map(str, cpus)])
    return pickle.loads(base64.b64decode(printed.split()[-1]))


def repeated(measure: Callable[[], T], budget_s: float) -> list[T]:
    """The results of calling `measure` until the budget is spent, and at least eight of them."""
    raise_if_stopped()
    return [measure() for _ in clock.rounds(clock.scaled(budget_s), FEWEST_REPEATS)]


def _in_turns(
    samplers: Mapping[str, Callable[[], float]], budget_s: float, title: str, threads: int
) -> Comparison:
    """A race in shuffled rounds, between functions that each take one sample and return its seconds."""
    shuffler, first = random.Random(), {name: sample() for name, sample in samplers.items()}

    def one_round() -> dict[str, float]:
        return {name: samplers[name]() for name in shuffler.sample(list(samplers), len(samplers))}

    with watching_load(threads) as load:
        rounds = repeated(one_round, budget_s)
    timings = {name: Timing(tuple(r[name] for r in rounds), 1, first[name], False) for name in samplers}
    return Comparison(timings, title, "cpu", threads, checked=False, interrupted=False, disturbed=load.cause)


def race_threads(fn: Callable[[], object], counts: Iterable[int], budget_s: float = 0.5) -> Comparison:
    """Race a CPU function against itself, as variants "1 thread", "2 threads" and so on, fewest first.

    The counts take turns, and changing the count is not timed.
    """
    if not (counts := sorted(set(counts))) or counts[0] < 1:
        raise ValueError(f"Pass thread counts of 1 or more, such as [1, 2]. Got {counts}.")

    def sample(count: int) -> float:
        with using_threads(count):
            for _ in clock.rounds(SETTLE_S):
                fn()
            return median(clock.time_calls([fn]) for _ in clock.rounds(SETTLE_S / 2))

    return _in_turns({plural(n, "thread"): partial(sample, n) for n in counts}, budget_s, "", counts[-1])


@contextmanager
def _timer_at(level: str, script: str, timeout_s: float) -> Iterator[Callable[..., Any]]:
    """A process at one SIMD level. `ask()` reads its level and jobs, and `ask(number)` times a job."""
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            [sys.executable, "-c", _TIMER, script],
            env={**os.environ, "ATEN_CPU_CAPABILITY": level},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            bufsize=0,
        ) as process,
    ):

        def ask(number: int | None = None) -> Any:
            assert process.stdin and process.stdout
            watchdog = threading.Timer(timeout_s, kill_tree, [process.pid])
            asked = clock.now()  # before the watchdog starts, so that its kill always counts as a timeout
            watchdog.start()
            try:
                if number is not None:
                    with suppress(OSError):  # it has ended, which the read below reports
                        process.stdin.write(b"%d\n" % number)
                for line in process.stdout:
                    if line.startswith(b"answer "):
                        return ast.literal_eval(line[7:].decode().strip())
            finally:
                watchdog.cancel()
            if clock.now() - asked >= timeout_s:
                raise TimeoutError(f"The process at SIMD level {level} gave no answer in {timeout_s:g} s.")
            process.wait()
            errors.seek(0)
            said = errors.read().decode(errors="replace")[-2000:]
            raise RuntimeError(f"The process at SIMD level {level} failed:\n{said}")

        try:
            yield ask
        finally:
            if process.poll() is None:
                kill_tree(process.pid)


def race_simd(script: str, budget_s: float = 1, timeout_s: float = 180) -> dict[str, Comparison]:
    """For each function in the script's `jobs`, race the plainest SIMD level against the best, on one thread.

    Each level has a process of its own, and the two take turns. The variants have the names that the
    processes report, so there is one variant where torch has one level.
    """
    levels = simd_levels()
    with ExitStack() as running:
        timers = [
            running.enter_context(_timer_at(level, script, timeout_s))
            for level in dict.fromkeys([levels[0], levels[-1]])
        ]
        names, jobs = zip(*(ask() for ask in timers), strict=True)
        return {
            job: _in_turns(
                {name: partial(ask, number) for name, ask in zip(names, timers, strict=True)},
                budget_s,
                job,
                1,
            )
            for number, job in enumerate(jobs[0])
        }
