"""Findings in which one line, often far from the loop, slows down all the others."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from labkit.core.trees import dtype_name
from labkit.diagnosis.findings.case import Case, costliest, grouped
from labkit.diagnosis.operators import family_of, is_heavy
from labkit.diagnosis.places import ANOMALY_STACKS, COMPILING
from labkit.diagnosis.result import WORTH_TELLING, Finding
from labkit.edits.settings import thread_count
from labkit.units import format_ratio, plural

_NAN_CHECKS = ("isnan", "_is_any_true", "ne", "any")
_SPELLINGS = {
    torch.float64: r".*\.(double\(\)|float64|double|DoubleTensor)",
    torch.float16: r".*\.(half\(\)|float16|half)",
    torch.bfloat16: r".*\.(bfloat16\(\)|bfloat16|autocast\(.*)",
}


def anomaly_mode(case: Case) -> Iterator[Finding]:
    if case.recording.anomaly_mode:
        costs = case.where(lambda c: c.called == ANOMALY_STACKS or (c.node and c.operator in _NAN_CHECKS))
        yield case.claim(
            costs,
            "debugging switch",
            case.cause(r"(.*\.)?(set_)?detect_anomaly(\((?!False).*|=True)", costs or case.costs),
            "Anomaly detection is on. It records a Python stack for every operator, and checks every "
            "gradient.",
            "Remove it, and switch it on only while you look for the source of a NaN.",
        )


def recompiles(case: Case) -> Iterator[Finding]:
    for line, costs in grouped(case.where(lambda c: c.called == COMPILING), lambda c: c.line).items():
        reasons = case.recording.recompile_reasons
        why = (
            f" It recompiled {plural(len(reasons), 'time')}, last because of `{reasons[-1][:120]}`."
            if reasons
            else ""
        )
        yield case.claim(
            costs,
            "recompiling",
            line,
            f"`torch.compile` was still compiling after the warm-up.{why}",
            "Pass a number that changes as a tensor. Pad inputs to a few shapes, or pass `dynamic=True`. "
            "Call `torch.compile` once, before the loop.",
        )


def _times_as_slow(case: Case, dtype: torch.dtype) -> float:
    """A product in this dtype against one in float32."""
    rates = roofs.flops_per_s if (roofs := case.recording.machine.roofs) else {}
    return rates[torch.float32] / rates[dtype] if dtype in rates else 1


def too_many_threads(case: Case) -> Iterator[Finding]:
    machine = case.recording.machine
    cores, ratio = machine.cores, machine.crowding
    costs = case.where(lambda c: c.operator and family_of(c.operator) != "view" and c.phase != "data")
    if ratio > 1.3 and costs:
        yield case.claim(
            costs,
            "too many threads",
            case.cause(r"(.*\.)?set_num_threads\(.*", costs),
            f"Operators use {machine.threads} threads, and this process has {plural(cores, 'core')}. "
            f"A trial product took {format_ratio(ratio)} as long as with {plural(cores, 'thread')}.",
            f"Call `{thread_count(cores)}`, or set OMP_NUM_THREADS={cores}.",
        )


def slow_dtype(case: Case) -> Iterator[Finding]:
    """Backward runs in the dtype of its forward operator, so it is claimed with it."""
    for dtype, spelling in _SPELLINGS.items():
        wide = dtype is torch.float64
        direct = case.where(
            lambda c: c.use.dtype == dtype and (wide or is_heavy(c.operator)) and not c.remark
        )
        places = {cost.place for cost in direct}
        costs = direct + case.where(lambda c: c.node and c.operator and c.place in places)
        if case.share(costs) < WORTH_TELLING or (case.on_gpu and not wide):
            continue
        name = dtype_name(dtype)
        if wide:
            evidence = (
                f"`{costliest(direct, lambda c: c.operator)}` and other operators work in float64, which "
                "has twice the bytes of float32."
            )
            fix = (
                "Use float32, unless you need the digits. NumPy makes float64, so add `.float()` after "
                "`from_numpy`."
            )
        elif (ratio := _times_as_slow(case, dtype)) > 1.5:
            evidence = (
                f"This CPU is slow at {name}: a trial product took {format_ratio(ratio)} as long as in "
                "float32."
            )
            fix = f"Use float32 on this machine, and {name} only on hardware that has instructions for it."
        else:
            continue
        # The dtype came in where the source names it, or else with an operand that is wider than the others.
        mixed = [
            c.line
            for c in direct
            if c.operator != "to" and any(t.shape and t.dtype is torch.float32 for t in c.use.inputs)
        ]
        named = case.lines_matching(spelling)
        from_numpy = case.lines_matching(r"(.*\.)?from_numpy\(.*") if wide else []
        line = next(iter([*named, *from_numpy, *sorted(mixed)]), None) or costliest(costs, lambda c: c.line)
        yield case.claim(costs, "slow dtype", line, evidence, fix, "float64" if wide else "half precision")
