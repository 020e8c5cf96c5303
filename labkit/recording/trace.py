"""What torch's profiler saw, from a file or from a finished recording."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from labkit.recording.trace_events import Builder, DeviceEvent, HostSpan, as_text
from labkit.recording.trace_files import read_events

__all__ = ["DeviceEvent", "HostSpan", "Trace", "read_trace", "trace_of"]


@dataclass(frozen=True, repr=False)
class Trace:
    """Times are nanoseconds on the profiler's clock. Events are in order of their start, outer ones first."""

    threads: dict[str, tuple[HostSpan, ...]]
    device_events: tuple[DeviceEvent, ...] = ()
    steps: tuple[HostSpan, ...] = ()  # the `ProfilerStep` ranges, which `threads` leaves out
    allocations: tuple[tuple[int, int], ...] = ()  # time and bytes, if memory was profiled
    cards: dict[str, str] = field(default_factory=dict)  # the name of each device, where it is known
    rank: int | None = None
    world_size: int | None = None

    @property
    def card(self) -> str:
        """The name of the card that did the work, or "" if it is not known."""
        return self.cards.get(self.device_events[0].device, "") if self.device_events else ""

    def __repr__(self) -> str:
        spans = sum(map(len, self.threads.values()))
        return f"<Trace of {spans:,} host spans and {len(self.device_events):,} device events>"


def read_trace(path: str | os.PathLike[str]) -> Trace:
    """Read a Chrome trace that `torch.profiler` wrote, packed or not. Raises `UnreadableTrace`."""
    builder = Builder()
    header = read_events(Path(path).expanduser(), builder)
    job, devices = header.get("distributedInfo"), header.get("deviceProperties")
    rank, size = (job.get(key) if isinstance(job, dict) else None for key in ("rank", "world_size"))
    cards = {
        str(device.get("id", number)): as_text(device.get("name") or "")
        for number, device in enumerate(devices if isinstance(devices, list) else [])
        if isinstance(device, dict)
    }
    return Trace(
        *builder.finish(),
        cards=cards,
        rank=rank if isinstance(rank, int) and rank >= 0 else None,
        world_size=size if isinstance(size, int) else None,
    )


def trace_of(profile: Any) -> Trace:
    """The trace of a `torch.autograd.profiler.profile` that has ended."""
    from labkit.internals import profiler_events

    builder = Builder()
    for event in profiler_events.events_of(profile, builder.wants_shapes):
        builder.add(*event)
    return Trace(*builder.finish(), profiler_events.cards(), *profiler_events.rank_and_world_size())
