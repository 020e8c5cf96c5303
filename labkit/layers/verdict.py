"""From evidence to a verdict. Nothing here reads a clock.

Each kernel's measured time goes to whichever limit its FLOPs and bytes come nearest, and the time outside
kernels is overhead. The largest share is the verdict. On a busy machine it stands only if it would also be
the verdict with shorter times and higher ceilings.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from labkit.core.devices import about
from labkit.layers import explaining
from labkit.layers.evidence import Evidence, least_seconds
from labkit.layers.result import Bound, Diagnosis, Kernel
from labkit.machine.ceilings import Ceilings

# A kernel with unknown arithmetic is compute-bound if it takes this many times what its bytes need.
MEMORY_SLACK = 3
# The profiler adds to every dispatch, and libraries have set-up costs that the smallest operator lacks.
SETUP_SLACK = 10


def _bound(kernel: Kernel, ceilings: Ceilings, fault_seconds: float) -> Bound:
    memory, compute = least_seconds(kernel, ceilings)
    memory += fault_seconds
    dispatch = kernel.calls * kernel.dispatches * ceilings.operator_s
    needed = max(memory, compute)
    if kernel.exact:  # its time has no say: a tiny product can wait milliseconds for a thread to wake
        return "overhead" if needed < dispatch else "compute" if compute > memory else "memory"
    # Unless its data is minute, a kernel with unknown arithmetic may really be working all that time.
    slack = SETUP_SLACK**2 if needed * SETUP_SLACK < dispatch else SETUP_SLACK
    if needed < dispatch and kernel.seconds < slack * dispatch:
        return "overhead"
    # Nothing says that its data was in a cache, so memory is ruled out only at its slowest.
    slowest = kernel.nbytes / ceilings.bytes_per_s + fault_seconds
    return "compute" if kernel.seconds - dispatch > MEMORY_SLACK * slowest else "memory"


def _divide(evidence: Evidence) -> tuple[dict[Bound, float], tuple[Bound, ...]]:
    """The shares of the call's time, and the bound of each kernel."""
    ceilings, kernels = evidence.ceilings, evidence.kernels
    bounds = tuple(_bound(kernel, ceilings, evidence.fault_seconds_of(kernel)) for kernel in kernels)
    seconds: dict[Bound, float] = {"overhead": 0.0, "memory": 0.0, "compute": 0.0}
    for kernel, bound in zip(kernels, bounds, strict=True):
        if bound != "overhead":
            # A CPU kernel's time includes its own dispatch. A GPU kernel's does not.
            dispatch = (
                kernel.calls
                * kernel.dispatches
                * ceilings.operator_s
                * (not about(ceilings.device).is_accelerator)
            )
            seconds[bound] += max(
                kernel.seconds - dispatch, min(kernel.seconds, max(least_seconds(kernel, ceilings)))
            )
    work = sum(seconds.values())
    most = evidence.most_overhead + sum(kernel.seconds for kernel in kernels) - work
    seconds["overhead"] = max(0.0, min(evidence.seconds - work, most)) if work else 1.0
    return {bound: time / sum(seconds.values()) for bound, time in seconds.items()}, bounds


def _on_a_quiet_machine(evidence: Evidence) -> Iterator[Evidence]:
    """The extremes of what it could have measured: every kernel at its roof, under each pair of ceilings."""
    measured = evidence.ceilings
    # Disturbed ceilings are at least those of one thread, so all threads reach at most this much more.
    gains = {1, measured.threads if measured.disturbed and not about(measured.device).is_accelerator else 1}
    outside = max(0.0, evidence.seconds - sum(kernel.seconds for kernel in evidence.kernels))
    for arithmetic, memory in itertools.product(gains, gains):
        ladder = tuple((size, rate * memory) for size, rate in measured.ladder)
        ceilings = replace(measured, flops_per_s=measured.flops_per_s * arithmetic, ladder=ladder)
        kernels = []
        for kernel in evidence.kernels:
            least = max(least_seconds(kernel, ceilings)) + evidence.fault_seconds_of(kernel)
            least += kernel.calls * kernel.dispatches * ceilings.operator_s
            kernels.append(replace(kernel, seconds=min(kernel.seconds, least)))
        seconds = min(outside, evidence.most_overhead) + sum(kernel.seconds for kernel in kernels)
        yield replace(evidence, seconds=seconds, kernels=tuple(kernels), ceilings=ceilings)


def judge(evidence: Evidence) -> Diagnosis:
    shares, bounds = _divide(evidence)
    verdict, second, _ = sorted(shares, key=shares.__getitem__, reverse=True)
    if evidence.disturbed:
        others = [_divide(quiet)[0] for quiet in _on_a_quiet_machine(evidence)]
        possible = list(dict.fromkeys([verdict, *(max(each, key=each.__getitem__) for each in others)]))
        if len(possible) > 1:
            facts, advice = explaining.unresolved(evidence, possible)
            return Diagnosis("unresolved", shares, bounds, tuple(facts), tuple(advice))

    culprits = [kernel for kernel, bound in zip(evidence.kernels, bounds, strict=True) if bound == verdict]
    explain = {"overhead": explaining.overhead, "memory": explaining.memory, "compute": explaining.compute}[
        verdict
    ]
    facts, advice = explain(evidence, sorted(culprits, key=lambda kernel: -kernel.seconds))
    if shares[verdict] - shares[second] < 0.15:
        facts.append(f"It is a close call: {second} takes {shares[second]:.0%}, so expect to treat both.")
    return Diagnosis(verdict, shares, bounds, tuple(facts), tuple(advice))
