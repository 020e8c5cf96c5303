"""Which runtime calls made the host wait for the GPU."""

from __future__ import annotations

import re

from labkit.recording.trace import HostSpan, Trace

_SYNCHRONIZES = re.compile(r".*synchronize|ur(EventWait|QueueFinish)$", re.IGNORECASE)
_COPIES_AT_ONCE = re.compile(r"(cuda|cu|hip)Memcpy(?!.*Async)")
# Intel's names have M for host memory that is not pinned, and H for pinned memory.
_TO_HOST, _TO_DEVICE = re.compile(r"DtoH|D2[HM]"), re.compile(r"HtoD|[HM]2D")


def direction(copy: str) -> str:
    """For the name of a copy, "from" or "to" the device, or "" if the host's memory has no part in it."""
    return "from" if _TO_HOST.search(copy) else "to" if _TO_DEVICE.search(copy) else ""


def waits_in(trace: Trace) -> set[HostSpan]:
    """An asynchronous copy waits only if the host's memory is pageable, and no copy within a device does."""
    calls = [span for spans in trace.threads.values() for span in spans if span.kind == "runtime"]
    names = {call.name for call in calls}
    blocking = {name for name in names if _SYNCHRONIZES.match(name) or _COPIES_AT_ONCE.match(name)}
    waits = {call for call in calls if call.name in blocking}
    for event in trace.device_events:
        if event.kind == "copy" and event.launch and event.launch.kind == "runtime":
            if "Pageable" in event.name:
                waits.add(event.launch)
            elif "DtoD" in event.name:
                waits.discard(event.launch)
    return waits
