"""A thread that looks at the stacks of the program's threads every few milliseconds.

An operator releases the GIL, so the thread sees the line that called it. Python code holds the GIL, so
while the thread runs, the interpreter is told to hand the GIL over as soon as it is asked for. That would
hide a fight over the GIL among the program's own threads, so it ends once another of them is busy.
"""

from __future__ import annotations

import ctypes
import random
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from labkit.core import clock
from labkit.recording.data import Sample
from labkit.recording.snapshots import stack_of_thread
from labkit.recording.stacks import Stacks

# A short run needs its samples close together. Each one takes a core from the operators for a moment, so
# the interval grows with their number.
SHORTEST_INTERVAL_S, LONGEST_INTERVAL_S, SAMPLES_PER_MS = 1e-3, 0.02, 20
MOST_SAMPLES, MOST_SAMPLES_OF_OTHERS = 10_000, 600  # past this, neighbours are merged
MOST_THREADS = 24
OTHER_THREADS_EVERY = 4  # samples
BUSY = 0.2  # of a core
_HAND_OVER_S = 1e-6
_PR_SET_TIMERSLACK = 29


class Samples:
    """Holds at most `most` samples, whose seconds add up to those of all that were added."""

    def __init__(self, most: int = MOST_SAMPLES) -> None:
        self.kept: list[Sample] = []
        self._most = most
        self._random = random.Random(0)  # the program's own generator must not move

    def add(self, sample: Sample) -> None:
        self.kept.append(sample)
        if len(self.kept) >= self._most:
            self._thin()

    def _thin(self) -> None:
        """Of two neighbours one stays, by a chance in proportion to its time, and takes the time of both."""
        span = 2 * sum(sample.seconds for sample in self.kept) / len(self.kept)
        thinned = self.kept[:1]
        for sample in self.kept[1:]:
            if (last := thinned[-1]).seconds < span:
                both = last.seconds + sample.seconds
                chosen = last if self._random.random() * both < last.seconds else sample
                cpu = chosen.cpu_seconds and chosen.cpu_seconds * both / chosen.seconds
                thinned[-1] = chosen._replace(seconds=both, cpu_seconds=cpu)
            else:
                thinned.append(sample)
        self.kept = thinned


class _CpuClock:
    """The time that one thread has run. Linux has a clock for each, under a number made from its id."""

    def __init__(self, thread: threading.Thread) -> None:
        self._number = (~thread.native_id << 3) | 6 if sys.platform == "linux" and thread.native_id else None
        self._last: float | None = None
        self.since_last()

    def since_last(self) -> float | None:
        before, self._last = self._last, None
        if self._number is not None:
            with suppress(OSError):  # the thread has ended
                self._last = time.clock_gettime(self._number)
        return None if before is None or self._last is None else self._last - before


class Sampler:
    """Samples the thread that makes it, and with `others` the process's other threads too.

    `go_on()` is called after each sample, and ends the sampling by returning False.
    """

    def __init__(self, stacks: Stacks, go_on: Callable[[], bool], others: bool = True) -> None:
        self.samples = Samples()
        self.threads: dict[str, Samples] = {}
        self._stacks, self._go_on, self._watches_others = stacks, go_on, others
        self._watched, self._count, self._running = threading.current_thread(), 0, True
        self._clocks: dict[threading.Thread, _CpuClock] = {}
        self._thread = threading.Thread(target=self._run, name="labkit sampler", daemon=True)
        self._usual_switch_interval = sys.getswitchinterval()

    def start(self) -> None:
        sys.setswitchinterval(_HAND_OVER_S)
        self._thread.start()

    def stop(self) -> None:
        self._running = False
        if self._thread.is_alive():
            self._thread.join()
        self.restore_switch_interval()

    def restore_switch_interval(self) -> None:
        if sys.getswitchinterval() <= 2 * _HAND_OVER_S:  # or the program has set its own
            sys.setswitchinterval(self._usual_switch_interval)

    def look_closely(self) -> None:
        """The program has begun another kind of work, which may be all that matters and may be short."""
        self._count = 0

    @property
    def interval(self) -> float:
        return min(max(SHORTEST_INTERVAL_S, self._count / SAMPLES_PER_MS / 1000), LONGEST_INTERVAL_S)

    def _run(self) -> None:
        if sys.platform == "linux":
            # Linux lets a timer be 50 µs late. A shorter piece of Python would be charged to what follows it.
            ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        jitter, process, cpu = random.Random(0), psutil.Process(), _CpuClock(self._watched)
        last = last_of_others = clock.now()
        resident = 0
        while self._running:
            # A fixed interval could keep time with a loop. And if a long call has held the GIL since the last
            # sample, the wait is already over: that call's line must be seen before the program moves on.
            wait = last + self.interval * (0.5 + jitter.random()) - clock.now()
            now, snapshot = stack_of_thread(self._watched.ident or 0, after_s=wait)
            ran, stack = cpu.since_last(), self._stacks.read(snapshot, self._stacks.frames_outside)
            del snapshot  # it holds the modules that were running
            if self._watches_others and self._count % OTHER_THREADS_EVERY == 0:
                self._sample_others(now - last_of_others)
                last_of_others, resident = now, process.memory_info().rss
            if stack is not None:
                self.samples.add(Sample(now, now - last, stack, ran, resident))
            last, self._count = now, self._count + 1
            if not self._go_on():
                return

    def _sample_others(self, seconds: float) -> None:
        others = [t for t in threading.enumerate() if t not in (self._thread, self._watched)][:MOST_THREADS]
        self._clocks = {thread: self._clocks.get(thread) or _CpuClock(thread) for thread in others}
        for thread, cpu in self._clocks.items():
            now, snapshot = stack_of_thread(thread.ident or 0)
            if (stack := self._stacks.read(snapshot)) and stack.frames:
                is_new = thread.name not in self.threads
                name = "other threads" if is_new and len(self.threads) >= MOST_THREADS else thread.name
                samples = self.threads.setdefault(name, Samples(MOST_SAMPLES_OF_OTHERS))
                samples.add(Sample(now, seconds, stack, cpu.since_last()))
                if _is_busy(samples.kept[-10:]):
                    self.restore_switch_interval()


def _is_busy(samples: list[Sample]) -> bool:
    seconds = sum(sample.seconds for sample in samples)
    return len(samples) > 2 and sum(sample.cpu_seconds or 0 for sample in samples) > BUSY * seconds
