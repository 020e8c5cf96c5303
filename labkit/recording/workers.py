"""Samples from the processes that the program starts through multiprocessing, such as a DataLoader's workers.

Each starts a sampler of its own, and leaves its samples in a private folder, where the program collects them.
"""

from __future__ import annotations

import itertools
import os
import pickle
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from labkit.core import clock
from labkit.internals.base import replaced
from labkit.recording.data import Sample
from labkit.recording.frames import Frame, Ownership, Stack
from labkit.recording.sampling import MOST_SAMPLES_OF_OTHERS, Sampler, Samples
from labkit.recording.stacks import Stacks

MOST_WORKERS = 32
MOST_STARTS = 2_000
SOONEST_S, LATEST_S = 0.02, 0.5  # between a worker's deliveries. A new one may not live long


class _Assignment(NamedTuple):
    """What a new process needs to sample itself. One that is spawned starts as it unpickles this."""

    folder: Path
    ownership: Ownership
    name: str
    asked_at: float

    def __reduce__(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        return _sample_this_process, tuple(self)


class _Delivery(NamedTuple):
    name: str
    start: tuple[float, float] | None  # in the first one only
    samples: list[Sample]


def _sample_this_process(folder: Path, ownership: Ownership, name: str, asked_at: float) -> None:
    born = last = clock.now()
    numbers = itertools.count()

    def deliver() -> bool:
        nonlocal last
        if clock.now() < last + min(max(SOONEST_S, (last - born) / 10), LATEST_S):
            return True
        number, last = next(numbers), clock.now()
        delivery = _Delivery(name, None if number else (asked_at, born), sampler.samples.kept)
        sampler.samples = Samples()
        path = folder / f"{last:020.6f}-{os.getpid()}"
        try:
            path.write_bytes(pickle.dumps(delivery))
            path.rename(f"{path}.samples")
        except OSError:  # the recording has ended, and this process goes on
            sampler.restore_switch_interval()
            return False
        return True

    sampler = Sampler(Stacks(None, ownership), deliver, others=False)
    sampler.start()


class Workers:
    def __init__(self, stacks: Stacks) -> None:
        self.samples: dict[str, Samples] = {}
        self.starts: deque[tuple[float, float]] = deque(maxlen=MOST_STARTS)
        self._stacks, self._shared = stacks, dict[tuple[Frame, ...], Stack]()
        self._folder: Path | None = None
        self._pids: dict[int, int | None] = {}  # by the worker's number, which a later worker may take over
        self._starting, self._collected = threading.local(), 0.0
        self._process = os.getpid()

    @contextmanager
    def watching(self) -> Iterator[None]:
        def wrap(start: Any) -> Any:
            def start_sampled(process: BaseProcess) -> None:
                with self._assigning(process):
                    start(process)

            return start_sampled

        try:
            with replaced(BaseProcess, "start", wrap):
                yield
        finally:
            self.collect(at_once=True)
            if self._folder is not None and os.getpid() == self._process:
                shutil.rmtree(self._folder, ignore_errors=True)  # a worker may be writing to it just now

    @contextmanager
    def _assigning(self, process: BaseProcess) -> Iterator[None]:
        free = (n for n in range(1, MOST_WORKERS + 1) if not psutil.pid_exists(self._pids.get(n) or -1))
        if os.getpid() != self._process or (number := next(free, None)) is None:
            yield
            return
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="labkit-workers-"))
        assignment = _Assignment(self._folder, self._stacks.ownership, f"worker {number}", clock.now())
        self._starting.assignment = vars(process)["_labkit_assignment"] = assignment
        try:
            yield
        finally:
            self._starting.assignment = None
            del vars(process)["_labkit_assignment"]
        self._pids[number] = process.pid

    def after_fork(self) -> None:
        """A forked process gets no pickle, so it starts its sampler here."""
        if assignment := getattr(self._starting, "assignment", None):
            self._starting.assignment = None
            _sample_this_process(*assignment)

    def collect(self, at_once: bool = False) -> None:
        if self._folder is None or not (at_once or clock.now() > self._collected + LATEST_S):
            return
        self._collected = clock.now()
        for path in sorted(self._folder.glob("*.samples")):
            with suppress(FileNotFoundError):  # the program has emptied the folder of temporary files
                self._take(pickle.loads(path.read_bytes()))
                path.unlink()

    def _take(self, delivery: _Delivery) -> None:
        self.starts.extend(filter(None, [delivery.start]))
        kept = self.samples.setdefault(delivery.name, Samples(MOST_SAMPLES_OF_OTHERS))
        if len(self._shared) > MOST_SAMPLES_OF_OTHERS:
            self._shared.clear()
        stacks = dict.fromkeys(sample.stack for sample in delivery.samples)
        frames = {stack: tuple(map(self._stacks.shared, stack.frames)) for stack in stacks}
        shared = {stack: self._shared.setdefault(key, Stack(key)) for stack, key in frames.items()}
        for sample in delivery.samples:
            kept.add(sample._replace(stack=shared[sample.stack]))
