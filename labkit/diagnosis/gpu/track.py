"""A value that changes over time, such as what a thread is doing."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from labkit.recording.trace import HostSpan

T = TypeVar("T")
NEVER = 2**80  # later than any time of a trace


class Track(Generic[T]):
    def __init__(self, outside: T) -> None:
        self._times, self._values = [-NEVER, NEVER], [outside]

    @classmethod
    def of_nested(cls, spans: Iterable[HostSpan], outside: T, enter: Callable[[T, HostSpan], T]) -> Track[T]:
        """Inside a span the value is `enter(the value around it, span)`. Its parent's end also ends it."""
        track, times, values = cls(outside), [-NEVER], [outside]
        value, end, around = outside, NEVER, list[tuple[T, int]]()
        for span in spans:
            while end <= span.start:
                times.append(end)
                value, end = around.pop()
                values.append(value)
            if (inner := enter(value, span)) is not value:
                around.append((value, end))
                value, end = inner, span.end if span.end < end else end
                times.append(span.start)
                values.append(value)
        for value, outer_end in reversed(around):
            times.append(end)
            values.append(value)
            end = outer_end
        track._times, track._values = [*times, NEVER], values
        return track

    @classmethod
    def of_parts(cls, parts: Iterable[tuple[int, int, T]], outside: T) -> Track[T]:
        """The parts are in order and do not overlap."""
        track = cls(outside)
        for start, end, value in parts:
            track._times[-1:] = start, end, NEVER
            track._values += value, outside
        return track

    def at(self, time: int) -> T:
        return self._values[bisect_right(self._times, time) - 1]

    def during(self, start: int, end: int) -> Iterator[tuple[int, int, T]]:
        """The start, end and value of each part. Together they fill the interval."""
        times, values = self._times, self._values
        index = bisect_right(times, start)
        while start < end:
            if (until := times[index] if times[index] < end else end) > start:
                yield start, until, values[index - 1]
            start, index = until, index + 1


def merged(intervals: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Their union. They must be in order of their start."""
    union: list[tuple[int, int]] = []
    for start, end in intervals:
        if not union or start > union[-1][1]:
            union.append((start, end))
        elif end > union[-1][1]:
            union[-1] = union[-1][0], end
    return union


def covered(intervals: Iterable[tuple[int, int]]) -> int:
    return sum(end - start for start, end in merged(intervals))
