"""`xray`: run the passes, and put together the five bands and the verdict."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from labkit.core.call import Call, require_callable
from labkit.core.clock import scaled
from labkit.core.devices import about
from labkit.core.interrupts import guarded
from labkit.core.repeats import repeating
from labkit.core.schedulers import naming_finished_schedulers
from labkit.core.trees import describe, tensors_in
from labkit.internals.profiler import require_no_profiler
from labkit.layers import measuring
from labkit.layers.costs import is_matrix_work
from labkit.layers.evidence import GENERATED, Evidence, least_seconds
from labkit.layers.interpreter import MOST_BYTECODES, disassemble
from labkit.layers.kernel_stats import layout_of
from labkit.layers.result import (
    ABOVE_THE_ROOF,
    Abstraction,
    Backend,
    Frontend,
    Hardware,
    Kernel,
    Python,
    XRay,
)
from labkit.layers.verdict import judge
from labkit.machine import host
from labkit.machine.ceilings import FLOAT_TYPES, Ceilings, ceilings
from labkit.machine.load import threads_to_feed, watching_load
from labkit.units import plural


@naming_finished_schedulers
@guarded
def xray(fn: Callable[..., Any], *args: Any, budget_s: float = 0.3, **kwargs: Any) -> XRay:
    """Show the call `fn(*args, **kwargs)` at each of the five layers, and say what bounds it.

    The verdict is "overhead", "memory" or "compute", or "unresolved" if a busy machine leaves it open. `fn`
    runs at least nine times, each from the same state, which is put back afterwards. It is timed for about
    `budget_s`. The first use also measures the machine's `ceilings`.
    """
    require_callable(fn, "xray")
    if isinstance(budget_s, bool) or not isinstance(budget_s, int | float) or not 0 < budget_s < math.inf:
        raise ValueError(f"budget_s is {budget_s!r}. Give the seconds to spend on timing, such as 0.3.")
    require_no_profiler("xray")
    call = Call(fn, args, kwargs)
    with repeating(call) as repeats:
        subject = measuring.Subject(repeats)
        with watching_load(threads_to_feed(subject.device)) as load:
            timings = measuring.time_calls(subject, scaled(budget_s))
            seconds = statistics.median(timing.seconds for timing in timings)
            whole = measuring.outline(subject, seconds)
            stats, watched_seconds = measuring.detail(subject, whole)
        bytecodes, calls = measuring.bytecodes(subject)
        saved, threads = measuring.saved_tensors(subject), torch.get_num_threads()
    device, mutates, not_put_back = subject.device, repeats.mutates, repeats.snapshot.notes()
    training = stats.ran_backward or any(module.training for module in repeats.modules)
    del subject, repeats  # their copies would crowd the memory that the ceilings are measured in

    kind, kernels, sampled = about(device), stats.kernels(), stats.sampled
    roofs = ceilings(device, dtype if (dtype := stats.dtype()) in FLOAT_TYPES else torch.float32)
    timed = kind.reports_kernel_times and not stats.lost_kernels
    if not timed:
        kernels = tuple(
            replace(kernel, seconds=max(*least_seconds(kernel, roofs), 1e-9)) for kernel in kernels
        )
    backend = Backend(kernels, round(stats.allocations), round(stats.allocated_bytes))
    counts = [timing.page_faults for timing in timings if timing.page_faults is not None]
    faults = statistics.median_low(counts) if counts else None
    outside = whole.seconds - whole.inside_seconds
    if kind.is_accelerator:  # the host also waits for the device, which is no work of Python's
        outside = min(outside, whole.seconds - backend.seconds)
    python_seconds = max(0.0, outside) * min(1.0, seconds / whole.seconds)
    layouts, disturbed = stats.layouts(), load.cause or roofs.cause
    frontend = Frontend(whole.operators, stats.lines(), *saved)
    evidence = Evidence(
        seconds=seconds,
        kernels=kernels,
        ceilings=roofs,
        operators=frontend.dispatched,
        python_seconds=python_seconds,
        page_faults=faults,
        layouts=layouts,
        saved_bytes=saved.nbytes,
        training=training,
        may_compile=kind.may_compile(),
        other_precision=_other_precision(kernels, roofs, seconds),
        most_overhead=max(0.0, watched_seconds - backend.seconds) if timed and not sampled else math.inf,
        cache_bytes=max(kind.caches().values(), default=0),
        disturbed=bool(disturbed),
    )
    hardware = Hardware(
        flops=sum(kernel.flops for kernel in kernels),
        nbytes=sum(kernel.nbytes for kernel in kernels),
        working_set=max((kernel.nbytes // kernel.calls for kernel in kernels), default=0),
        ceilings=roofs,
        uncounted=tuple(dict.fromkeys(kernel.name for kernel in kernels if not kernel.counted)),
    )
    too_fast = hardware.share_of_roof(seconds) > ABOVE_THE_ROOF
    cpu_seconds, wall_seconds = sum(t.cpu_seconds for t in timings), sum(t.seconds for t in timings)
    # Windows counts CPU time in ticks of 16 ms, so a shorter stretch says nothing.
    starved = not kind.is_accelerator and wall_seconds > 0.1 and cpu_seconds < 0.7 * wall_seconds
    estimated = "So kernel times are lower bounds from FLOPs and bytes, and overhead is overstated."
    notes = {
        f"No FLOP count for: {', '.join(hardware.uncounted)}.": hardware.uncounted,
        "Generated code is opaque: its bytes are taken to be the call's inputs and what it allocates.": any(
            kernel.library == GENERATED for kernel in kernels
        ),
        f"Loops were sampled: a line's first {measuring.SAMPLED_VISITS} visits stand for the rest.": sampled,
        "The call changes its arguments or their gradients, so each run got new copies.": mutates,
        "What autograd saves was not seen: torch.func does not allow saved-tensor hooks.": saved.tensors
        is None,
        "The process was often not running: the call waits for something, or the machine is busy.": starved,
        "This system does not count page faults.": faults is None,
        f"The profiler cannot time {device.type} kernels. {estimated}": not kind.reports_kernel_times,
        f"The profiler lost {plural(stats.lost_kernels, 'kernel')}. {estimated}": stats.lost_kernels,
        f"Allocations on {device.type} cannot be counted.": not kind.reports_allocations,
        "The call is above its roof. It does less work than its shapes suggest, or uses TF32, or the "
        "machine was busy when the ceilings were measured: ceilings(refresh=True).": too_fast,
    }
    return XRay(
        name=call.name,
        machine=host(device).summary,
        samples=tuple(timing.seconds for timing in timings),
        python=Python(bytecodes, calls, bytecodes >= MOST_BYTECODES, python_seconds, disassemble(fn)),
        frontend=frontend,
        backend=backend,
        abstraction=Abstraction(
            instruction_set=kind.instruction_set(),
            threads=threads,
            busy_cores=cpu_seconds / wall_seconds,
            layouts=layouts,
            inputs=tuple(map(_argument, tensors_in(call.arguments))),
            page_faults=faults,
        ),
        hardware=hardware,
        diagnosis=judge(evidence),
        measured=(
            "the call's time",
            *["kernel times"] * timed,
            "bytecodes, operators and allocations" if kind.reports_allocations else "bytecodes and operators",
            *["page faults"] * (faults is not None),
            "the ceilings",
        ),
        estimated=(
            "FLOPs and bytes, from shapes",
            *["kernel times"] * (not timed),
            "time outside operators",
            "the verdict's shares",
        ),
        notes=(*not_put_back, *(note for note, applies in notes.items() if applies)),
        disturbed=disturbed,
    )


def _other_precision(kernels: tuple[Kernel, ...], roofs: Ceilings, seconds: float) -> Ceilings | None:
    """Whether a dtype is fast depends on the hardware, so it is measured before it is recommended."""
    if sum(kernel.seconds for kernel in kernels if is_matrix_work(kernel.name)) < 0.25 * seconds:
        return None
    narrow = torch.float16 if about(roofs.device).emulates_bfloat16() else torch.bfloat16
    return ceilings(roofs.device, narrow if roofs.dtype == torch.float32 else torch.float32)


def _argument(t: torch.Tensor) -> tuple[str, tuple[int, ...], str]:
    if t.layout != torch.strided or t.is_nested:
        return describe(t), (), "not strided"
    return describe(t), t.stride(), layout_of(t.shape, t.stride())
