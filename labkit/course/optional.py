"""Parts of a lesson that not every machine can run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from labkit.core.call import Call
from labkit.core.interrupts import guarded
from labkit.core.reach import modules_of
from labkit.core.trees import device_of
from labkit.course.output import note
from labkit.internals.compiler import toolchain_errors
from labkit.machine import Feature, host
from labkit.units import first_line


def _left_out(what: str, why: str) -> None:
    note(f"Left out: {what}. {why}", "warn")


def available(feature: Feature, what: str) -> bool:
    """Whether the feature works. If not, say in one line that `what` is left out."""
    if not feature:
        _left_out(what, f"{feature.name} does not work here: {feature.reason}. {feature.cure}")
    return feature.works


def has_gpu(what: str) -> bool:
    """Whether the lesson runs on CUDA. If not, say in one line that `what` is left out."""
    found = host().device.type == "cuda"
    if not found:
        _left_out(what, "That needs a CUDA device.")
    return found


@guarded
def compiled(fn: Callable[..., Any], *args: Any, **options: Any) -> Callable[..., Any] | None:
    """`torch.compile(fn, **options)`, called once on a copy of `args`. None and a note if it cannot be."""
    what = "the compiled variant"
    if not available(host(device_of(args, *modules_of(fn))).compile, what):
        return None
    fast = torch.compile(fn, **options)
    try:
        Call(fast, args).copy().run()
    except toolchain_errors() as error:
        _left_out(what, f"The compiler failed: {first_line(error)}.")
        return None
    return fast
