"""From evidence to a verdict. Nothing here reads a clock.

Each kernel's measured time goes to whichever limit its FLOPs and bytes come nearest, and the time outside
kernels is overhead. The largest share is the verdict.
"""

from __future__ import annotations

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
    # Unless its data is minute, a kernel with unknown arithmetic may really be working all that time.
    slack = SETUP_SLACK**2 if kernel.exact or needed * SETUP_SLACK < dispatch else SETUP_SLACK
    if needed < dispatch and kernel.seconds < slack * dispatch:
        return "overhead"
    if kernel.exact:
        return "compute" if compute > memory else "memory"
    # Nothing says that its data was in a cache, so memory is ruled out only at its slowest.
    slowest = kernel.nbytes / ceilings.bytes_per_s + fault_seconds
    return "compute" if kernel.seconds - dispatch > MEMORY_SLACK * slowest else "memory"


def judge(evidence: Evidence) -> Diagnosis:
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
    shares = {bound: time / sum(seconds.values()) for bound, time in seconds.items()}
    verdict, second, _ = sorted(shares, key=shares.__getitem__, reverse=True)

    culprits = [kernel for kernel, bound in zip(kernels, bounds, strict=True) if bound == verdict]
    explain = {"overhead": explaining.overhead, "memory": explaining.memory, "compute": explaining.compute}[
        verdict
    ]
    facts, advice = explain(evidence, sorted(culprits, key=lambda kernel: -kernel.seconds))
    if shares[verdict] - shares[second] < 0.15:
        facts.append(f"It is a close call: {second} takes {shares[second]:.0%}, so expect to treat both.")
    return Diagnosis(verdict, shares, bounds, tuple(facts), tuple(advice))
