"""Starting the profiler, putting marks in its record, and reading the allocator's events from it."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from labkit.internals.base import private

_CHATTER = re.compile(rb"^(USDT|STAGE):\d{4}-|CPUAllocator\.cpp:\d+\] Memory block of unknown size")

MARK, ALLOCATION = "labkit: ", "[memory]"
_ERRORS_ONLY = 2  # a log level of c10

#: The kinds of device that this process has profiled. NVIDIA's CUPTI stays attached afterwards and slows each
#: launch. TEARDOWN_CUPTI=1 would detach it, but can hang when two recordings follow each other, as xray's do.
attached_to: set[str] = set()
_has_recorded = False

_TORCH = os.path.dirname(torch.__file__) + os.sep
# The parts of torch that call Python without having opened a range in the profiler.
_OPENS_NO_RANGE = tuple(
    _TORCH + name.replace("/", os.sep)
    for name in ("nn/modules/", "utils/_contextlib.py", "amp/", "_tensor.py", "autograd/__init__.py")
)
# The parts whose ranges are all `record_function`s, which `close_range` can end early.
OPENS_PYTHON_RANGES = tuple(
    _TORCH + name.replace("/", os.sep)
    for name in ("optim/", "utils/data/", "nn/parallel/", "nn/utils/", "autograd/profiler.py", "profiler/")
)


class Mark(NamedTuple):
    time_ns: int
    name: str


class AllocatorEvent(NamedTuple):
    time_ns: int
    pointer: int
    nbytes: int  # negative when freed
    device: torch.device
    operator: str  # the outermost operator that was running, or "" between operators


def named_range() -> Callable[[str], Any]:
    """A context manager like `record_function`, which is not itself an operator and costs far less."""
    with private("Profiling"):
        return torch._C._profiler._RecordFunctionFast


def profiler_is_running() -> bool:
    with private("Profiling"):
        return bool(torch._C._autograd._profiler_enabled())


def range_depth_change(code: CodeType) -> int:
    """1 if the function opens a `record_function` range, -1 if it closes one, and otherwise 0."""
    return {"record_function.__enter__": 1, "record_function.__exit__": -1}.get(code.co_qualname, 0)


def close_range(record_function: Any) -> None:
    """End the range now. Its own exit then does nothing, so the profiler can be stopped inside it."""
    with private("Profiling"), torch._C.DisableTorchFunction():
        if record_function.record is not None:
            torch.ops.profiler._record_function_exit._RecordFunction(record_function.record)


def may_be_in_a_range(frame: FrameType | None, except_in: tuple[str, ...] = ()) -> bool:
    """Whether torch may have called this code from inside an operator or a range of its own.

    A range that begins in one recording and ends in the next writes to memory that has been freed.
    """
    while frame is not None:
        filename = frame.f_code.co_filename
        if filename.startswith(_TORCH) and not filename.startswith(_OPENS_NO_RANGE + except_in):
            return True
        frame = frame.f_back
    return False


def is_capturing_a_graph() -> bool:
    """Starting or stopping the profiler waits for the GPU, and that would ruin the capture."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def would_start_the_driver() -> bool:
    """The profiler starts NVIDIA's driver, which reads CUDA_VISIBLE_DEVICES then and never again."""
    return not torch.cuda.is_initialized() and torch.cuda.device_count() > 0  # which asks NVML instead


def require_no_profiler(instrument: str) -> None:
    if profiler_is_running():
        raise RuntimeError(
            f"{instrument} uses torch's profiler, which is already running. Call it outside that block."
        )


@contextmanager
def without_profiler_chatter() -> Iterator[None]:
    """Hold back stderr, where the profiler logs from C++, and pass on afterwards what is not its own."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as original:
        try:
            os.dup2(held.fileno(), 2)
            yield
        finally:
            os.dup2(original.fileno(), 2)
            held.seek(0)
            original.writelines(line for line in held if not _CHATTER.search(line))


@contextmanager
def without_allocator_warnings() -> Iterator[None]:
    """Silence C++ warnings, such as the profiler's about memory that is older than its recording.

    Unlike `without_profiler_chatter`, this leaves stderr live, for a program that prints as it runs.
    """
    level = _log_level()
    before, level.value = level.value, max(level.value, _ERRORS_ONLY)
    try:
        yield
    finally:
        level.value = before


@functools.cache
def _log_level() -> ctypes.c_int:
    """c10's own variable. In a build that hides it, the warnings are printed."""
    name = {"darwin": "libc10.dylib", "win32": "c10.dll"}.get(sys.platform, "libc10.so")
    with suppress(OSError, ValueError):
        return ctypes.c_int.in_dll(ctypes.CDLL(name), "FLAGS_caffe2_log_level")
    return ctypes.c_int()


def profiler_for(activity: str | None = None, *, shapes: bool = False, memory: bool = False) -> Any:
    """`activity` is the kind of device whose kernels are to be recorded too."""
    global _has_recorded
    attached_to.update(filter(None, [activity]))
    profile = torch.autograd.profiler.profile(
        use_device=activity, use_kineto=True, record_shapes=shapes, profile_memory=memory
    )
    if not _has_recorded:
        # From torch 2.13 on, a process whose first recording leaves the GPU out can never record a kernel,
        # not even in the user's own profiler. `use_device` would ask for it too, and take memory on GPU 0.
        with private("Profiling"):
            profile.kineto_activities |= torch.autograd._supported_activities()
        _has_recorded = True
    return profile


@contextmanager
def profiling(activity: str | None = None, *, detailed: bool = False) -> Iterator[Any]:
    with without_profiler_chatter(), profiler_for(activity, shapes=detailed, memory=detailed) as profile:
        yield profile


def operators_run_by(job: Callable[[], Any]) -> list[str]:
    """Their names, as in "aten::convolution". Inside another profiler none can be seen."""
    if profiler_is_running():
        return []
    with profiling() as profile:
        job()
    return list({event.name() for event in profile.kineto_results.events()})


def allocator_events(profile: Any) -> list[AllocatorEvent | Mark]:
    """Every allocation and release in a finished recording, and labkit's marks, in order."""
    events: list[AllocatorEvent | Mark] = []
    devices: dict[torch.device, torch.device] = {}  # one object for each, since there can be a million events
    with private("footprint"):
        # Comparing two of torch's enums takes microseconds, and a name is read anyway.
        pending = [(root, "") for root in profile.kineto_results.experimental_event_tree()[::-1]]
        while pending:
            event, operator = pending.pop()
            if (name := event.name) == ALLOCATION:
                fields = event.extra_fields
                device = devices.setdefault(reported := fields.device, reported)
                events.append(
                    AllocatorEvent(event.start_time_ns, fields.ptr, fields.alloc_size, device, operator)
                )
            elif name.startswith(MARK):
                events.append(Mark(event.start_time_ns, name.removeprefix(MARK)))
            elif not operator:
                operator = sys.intern(name.removeprefix("autograd::engine::evaluate_function: "))
            if name != ALLOCATION and (children := event.children):
                pending += [(child, operator) for child in reversed(children)]
    return sorted(events, key=lambda event: event.time_ns)
