"""The words for each verdict: the figures that decided it, and advice that fits this call and machine."""

from __future__ import annotations

import mmap

from labkit.core.devices import about
from labkit.core.trees import dtype_name
from labkit.layers.costs import PRODUCTS, base_name, is_matrix_work
from labkit.layers.evidence import GENERATED, Evidence, least_seconds
from labkit.layers.result import Bound, Kernel
from labkit.machine.ceilings import format_rate
from labkit.units import format_bytes, format_ratio, format_seconds, plural, three_digits

WORTH_A_SWITCH = 1.3  # how many times as fast another dtype's arithmetic must be
MANY_FAULTS = 1000
FAR_BELOW = 0.6  # of the roof

Words = tuple[list[str], list[str]]  # the evidence, and the advice


def _named(kernel: Kernel) -> str:
    return f"{kernel.name} in {kernel.dtype}" if kernel.dtype else kernel.name


def _source(evidence: Evidence, working_set: float) -> str:
    """Where data of this size comes from at best, and how fast."""
    size, rate = evidence.ceilings.rung(working_set)
    speed = format_rate(rate, "B/s")
    if rate <= 1.5 * evidence.ceilings.bytes_per_s:
        return f"from main memory ({speed})"
    if working_set <= evidence.cache_bytes:
        return f"from a cache ({speed})"
    return f"at the {speed} that was measured on {format_bytes(size)}"


def _needs(evidence: Evidence, kernel: Kernel) -> str:
    """The comparison that decided this kernel's bound."""
    ceilings = evidence.ceilings
    moving, arithmetic = least_seconds(kernel, ceilings)
    source, faults = _source(evidence, kernel.nbytes / kernel.calls), evidence.fault_seconds_of(kernel)
    text = f"its {format_bytes(kernel.nbytes)} need {format_seconds(moving)} {source}"
    if faults > 0.05 * moving:
        text += f" and its page faults about {format_seconds(faults)}"
    if kernel.exact and kernel.flops:
        text += f", against {format_seconds(arithmetic)} for its arithmetic"
    return f"{_named(kernel)} takes {format_seconds(kernel.seconds)}. At this machine's best {text}."


def _gain_from_other_precision(evidence: Evidence) -> float:
    other = evidence.other_precision
    return other.flops_per_s / evidence.ceilings.flops_per_s if other else 1.0


def _precision(evidence: Evidence) -> list[str]:
    other, now, gain = evidence.other_precision, evidence.ceilings.dtype, _gain_from_other_precision(evidence)
    if other is None or gain < WORTH_A_SWITCH:
        return []
    why = f"its products are {format_ratio(gain)} as fast as {dtype_name(now)}'s on this machine"
    if other.dtype.itemsize > now.itemsize:
        return [
            f"Compute in {dtype_name(other.dtype)}: {why}, which has no fast units for {dtype_name(now)}."
        ]
    return [f"Lower the precision to {dtype_name(other.dtype)}, if the results allow it: {why}."]


def page_faults(evidence: Evidence, decide: bool = False) -> Words:
    """Nothing, unless they matter: by their time, or by how much of the memory that is moved is fresh."""
    count, each = evidence.page_faults or 0, evidence.ceilings.page_fault_s
    moved = sum(kernel.nbytes for kernel in evidence.kernels)
    is_much_fresh = count >= MANY_FAULTS and count * mmap.PAGESIZE > 0.2 * moved > 0
    needed = sum(least_seconds(kernel, evidence.ceilings)[1] for kernel in evidence.kernels)
    arithmetic_is_small = needed < moved / evidence.ceilings.bytes_per_s
    if not (
        decide or evidence.fault_seconds > 0.2 * evidence.seconds or (is_much_fresh and arithmetic_is_small)
    ):
        return [], []
    cost = f"at about {format_seconds(each)} each" if each else "whose cost could not be measured"
    cost += ", and they decide the verdict" if decide else ""
    fact = f"Fresh memory caused {plural(count, 'page fault')}, {cost}."
    how = (
        "in-place operators where autograd allows them"
        if evidence.saved_bytes
        else "out= or in-place operators"
    )
    return [fact], [f"Reuse memory, with {how}, so that its pages fault only once."]


def overhead(evidence: Evidence, small: list[Kernel]) -> Words:
    outside = min(1.0, evidence.python_seconds / evidence.seconds)
    if not evidence.operators and not evidence.kernels:
        facts = ["No operator ran on the calling thread. NumPy, I/O and waiting all count as Python here."]
        return facts, ["Find the slow lines with a Python profiler, such as %prun."]
    needed = sum(max(least_seconds(kernel, evidence.ceilings)) for kernel in evidence.kernels)
    facts = [
        f"Its FLOPs and bytes need {format_seconds(needed)} of the {format_seconds(evidence.seconds)}.",
        f"{plural(evidence.operators, 'operator')} ran, and even the smallest costs "
        f"{format_seconds(evidence.ceilings.operator_s)}. About {outside:.0%} of the time is outside them.",
    ]
    several = evidence.operators > 1
    advice = ["Do more in each call: pass it a larger batch."]
    if several:
        advice = ["Do more in each operator: replace loops by batched operators or torch.vmap."]
    if outside > 0.8:
        advice.insert(0, "Most of the time is in Python or another library: look there with %prun.")
    if about(evidence.ceilings.device).replays_graphs:
        advice.append('Replay the launches as a CUDA graph: torch.compile(mode="reduce-overhead").')
    elif several and evidence.may_compile and all(kernel.library != GENERATED for kernel in evidence.kernels):
        advice.append("Let torch.compile merge many small operators into one call.")
    if evidence.saved_bytes and not evidence.training:
        advice.append("If you need no gradients, torch.inference_mode() skips autograd's bookkeeping.")
    return facts, advice


def memory(evidence: Evidence, kernels: list[Kernel]) -> Words:
    top, ceilings = kernels[0], evidence.ceilings
    facts = [_needs(evidence, top)]
    moving, arithmetic = least_seconds(top, ceilings)
    faults_decide = top.exact and arithmetic > moving
    if top.exact and top.flops and not faults_decide:
        ridge = ceilings.flops_per_s / ceilings.bandwidth(top.nbytes / top.calls)
        facts.append(
            f"It does {three_digits(top.intensity)} FLOP/B, "
            f"and arithmetic would be the limit from {three_digits(ridge)}."
        )
    fault_facts, advice = page_faults(evidence, faults_decide)
    facts += fault_facts
    if (
        sum(kernel.calls for kernel in kernels if not is_matrix_work(kernel.name)) > 1
        and top.library != GENERATED
    ):
        advice.append(
            f"Pass over the data fewer times: fuse operators"
            f"{', by hand or with torch.compile' * evidence.may_compile}."
        )
    scattered = evidence.layouts.get("strided", 0) + evidence.layouts.get("permuted", 0)
    if scattered > 0.2 * sum(evidence.layouts.values()):
        advice.insert(0, "Some operands are permuted or strided: keep to one layout, with no gaps.")
    reached = (moving + evidence.fault_seconds_of(top)) / top.seconds
    if reached < FAR_BELOW and not faults_decide:
        facts.append(
            f"It reaches {reached:.0%} of that speed, so it is {format_ratio(1 / reached)} below its roof."
        )
        if base_name(top.name) in PRODUCTS:
            advice.insert(
                0,
                "Try the weight's other layout, `weight.t().contiguous().t()`, which gives the same result.",
            )
    if is_matrix_work(top.name) and not faults_decide:
        advice.append("Pass a larger batch, so that each weight that is read serves more rows.")
    if top.dtype in ("float32", "float64") and _gain_from_other_precision(evidence) > 0.8:
        advice.append(f"Move fewer bytes: use a narrower dtype than {top.dtype}, if the results allow it.")
    return facts, advice[:3] or [f"Give {top.name} less data: it already moves each byte about once."]


def compute(evidence: Evidence, kernels: list[Kernel]) -> Words:
    top, ceilings = kernels[0], evidence.ceilings
    fault_facts, reuse = page_faults(evidence)
    if not top.exact:
        fact = (
            f"{_named(top)} takes {format_seconds(top.seconds)}, and main memory could move its bytes in "
            f"{format_seconds(top.nbytes / ceilings.bytes_per_s)}. "
            "Its arithmetic is not fully counted, so this is by elimination."
        )
        cheaper = f"Give {top.name} less data, a cheaper formula, or a layout that vectorizes."
        return [fact, *fault_facts], [cheaper, *reuse]
    rate, ridge = top.flops / top.seconds, ceilings.flops_per_s / ceilings.bandwidth(top.nbytes / top.calls)
    facts = [
        _needs(evidence, top),
        f"It does {three_digits(top.intensity)} FLOP/B, and for data of its size memory would be the limit "
        f"below {three_digits(ridge)}. It reaches {format_rate(rate, 'FLOP/s')}, "
        f"{rate / ceilings.flops_per_s:.0%} of the roof.",
    ]
    advice = _precision(evidence)
    if rate < 0.1 * ceilings.flops_per_s:
        facts.append("That is far below both limits, so the verdict says only which of them is nearer.")
    if rate < 0.5 * ceilings.flops_per_s and not (advice and ceilings.dtype.itemsize == 2):
        advice.append("There is room under the roof: try a larger batch.")
        if "convolution" in top.name and "channels-last" not in evidence.layouts:
            advice.append("Try memory_format=torch.channels_last, which often suits convolutions.")
    advice.append(
        "Do less arithmetic: smaller layers, shorter sequences, or results kept and not recomputed."
    )
    return facts + fault_facts, (reuse + advice)[:3]


def unresolved(evidence: Evidence, possible: list[Bound]) -> Words:
    fact = f"The machine was busy, and on a quiet one the call may be {'-bound or '.join(possible)}-bound."
    fault_facts, reuse = page_faults(evidence)
    return [fact, *fault_facts], ["Close other programs, and run xray again.", *reuse]
