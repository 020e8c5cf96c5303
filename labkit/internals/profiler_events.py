"""A finished recording's events, in the terms of the file that the profiler would write."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from labkit.internals.base import private
from labkit.internals.profiler import ALLOCATION

_RUNTIME = re.compile(r"(cuda|cu|hip|ur|ze)[A-Z]\w+$")
_ON_DEVICE = {"Memcpy": "gpu_memcpy", "Memset": "gpu_memset"}
_SYNCS = ("Context Sync", "Stream Sync", "Event Sync", "Stream Wait Event")


def inferred_category(raw: Any) -> str:
    """For the releases of torch whose events do not name their category."""
    name = raw.name()
    if raw.device_type().name != "CPU":
        if raw.is_user_annotation():
            return "gpu_user_annotation"
        return "cuda_sync" if name in _SYNCS else _ON_DEVICE.get(name[:6], "kernel")
    if raw.is_user_annotation():
        return "user_annotation"
    if raw.is_python_function():
        return "python_function"
    return "cuda_runtime" if _RUNTIME.match(name) else "cpu_op"


def events_of(
    profile: Any, wants_shapes: Callable[[str], bool]
) -> Iterator[tuple[str, str, int, int, int, int, dict[str, Any]]]:
    """Each event's category, name, process or device, thread or stream, start, end and arguments."""
    with private("Reading a profile"):
        if profile.kineto_results is None:
            raise ValueError("The profile has no events yet. Read it after its `with` block has ended.")
        for raw in profile.kineto_results.events():
            name, start = raw.name(), raw.start_ns()
            category = raw.activity_type() if hasattr(raw, "activity_type") else inferred_category(raw)
            if name == ALLOCATION:
                args = {"Bytes": raw.nbytes()}
            elif category in ("cpu_op", "user_annotation"):
                args = {
                    "External id": raw.correlation_id(),
                    "Sequence number": raw.sequence_nr(),
                    "Fwd thread id": raw.fwd_thread_id(),
                    "flops": raw.flops(),
                }
                if wants_shapes(name):
                    args |= {"Input Dims": raw.shapes(), "Concrete Inputs": raw.concrete_inputs()}
            else:
                args = {"External id": raw.linked_correlation_id(), "correlation": raw.correlation_id()}
            end = start + raw.duration_ns()
            yield category, name, raw.device_index(), raw.device_resource_id(), start, end, args


def cards() -> dict[str, str]:
    """The name of each CUDA device by its number. This never starts the driver."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return {str(number): torch.cuda.get_device_name(number) for number in range(count)}


def rank_and_world_size() -> tuple[int | None, int | None]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None, None
