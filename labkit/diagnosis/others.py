"""What other threads and workers did, and how much of the loop's time went on waiting for them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from labkit.diagnosis.places import (
    AWAITING_THE_GIL,
    AWAITING_WORKERS,
    IMPORTING,
    STARTING_WORKERS,
    Place,
    Places,
    Seen,
)
from labkit.recording.data import Recording, Sample
from labkit.recording.seconds import Seconds

BUSY = 0.25  # of a core
_BLOCKING_CALLS = ("get", "acquire", "join", "recv", "wait")  # a lock's methods leave no frame

Work = Seconds[tuple[str, Seen]]  # by the name of the thread or worker


def is_waiting(sample: Sample, seen: Seen) -> bool:
    stood_still = sample.cpu_seconds is not None and sample.cpu_seconds < BUSY * sample.seconds
    return seen.waits or (stood_still and seen.call.rpartition(".")[2] in _BLOCKING_CALLS)


class Others:
    """Between `start` and `end`."""

    def __init__(self, recording: Recording, places: Places, start: float, end: float) -> None:
        self._places, self._start, self._end = places, start, end
        self.in_workers = self._work_of(recording.workers)
        threads = self._work_of(recording.threads, "cpu_seconds")
        # A library's threads, such as Jupyter's, have no line to mend.
        self.in_threads = Work(
            {key: t for key, t in self._work_of(recording.threads).items() if key[1].place.lines}
        )
        self.running = Work({key: t for key, t in threads.items() if key[1].place.lines})
        starts = sorted(recording.worker_starts)
        self._asked = [asked for asked, _ in starts]
        self._ready = list(accumulate((ready for _, ready in starts), max))

    def _work_of(self, lanes: Mapping[str, Sequence[Sample]], measure: str = "seconds") -> Work:
        work = Work()
        for name, samples in lanes.items():
            for sample in samples:
                seen = self._places(sample.stack)
                is_work = not is_waiting(sample, seen) and seen.called != IMPORTING
                if is_work and self._start <= sample.time <= self._end:
                    work[name, seen] += getattr(sample, measure) or 0
        return work

    def _is_starting_a_worker(self, time: float) -> bool:
        """A spawned worker imports torch before it does anything, and the loop waits for it meanwhile."""
        return bool(index := bisect_right(self._asked, time)) and time <= self._ready[index - 1]

    def loops_time(self, samples: Iterable[Sample]) -> Seconds[Seen]:
        """The seconds of the loop's own samples. Those in which a busy thread held it up are set apart."""
        total, stalls = Seconds[Seen](), Seconds[Seen]()
        for sample in samples:
            seen = self._places(sample.stack)
            seen = seen._replace(waits=is_waiting(sample, seen))
            if seen.called == AWAITING_WORKERS and self._is_starting_a_worker(sample.time):
                seen = seen._replace(called=STARTING_WORKERS)
            total[seen] += sample.seconds
            if not seen.waits and sample.cpu_seconds is not None and not seen.call.endswith("sleep"):
                stalls[seen] += sample.seconds - sample.cpu_seconds
        if (running := self.running.total()) < BUSY * total.total() or stalls.total() <= 0:
            return total
        # The loop cannot have lost more time to the threads than they ran for.
        caused = min(1.0, running / stalls.total())
        for seen, seconds in stalls.items():
            total[seen] -= (lost := caused * max(seconds, 0))
            total[Seen(Place(()), AWAITING_THE_GIL)] += lost
        return total

    def behind(self, seen: Seen) -> Work:
        """The work that the loop is waiting for, if it is waiting."""
        if seen.called == AWAITING_THE_GIL:
            return self.running
        if seen.called == AWAITING_WORKERS:
            return Work({key: t for key, t in self.in_workers.items() if key[1].place.phase == "data"})
        if seen.waits and seen.called != STARTING_WORKERS:
            return Work(self.in_threads | {k: t for k, t in self.in_workers.items() if k[1].place.lines})
        return Work()
