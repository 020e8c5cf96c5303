"""The rules that turn costs into findings.

Each rule claims some costs, and a cost is claimed once, so the shares of the findings never overlap. The
last rule takes whatever is left and is not the model's own arithmetic.

case        the costs that are still unclaimed, and what a rule may ask about the run
switches    one line that slows down all the others: anomaly mode, recompiles, threads, a dtype
waste       work that need not be done: constants, oversized temporaries, unused gradients, evaluation
overhead    too many small operators: loops, tiny batches, chains of pointwise operators, waits for a GPU
remainder   any other costly line, with a name and a fix from `hints`
growth      variables that hold more after each step
lessons     the lesson that teaches each finding
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from labkit.core.frames import Location
from labkit.diagnosis.findings import overhead, remainder, switches, waste
from labkit.diagnosis.findings.case import WORTH_TELLING, Case
from labkit.diagnosis.findings.growth import growing_variables, weight_of
from labkit.diagnosis.result import Finding, Growth

RULES = (
    switches.anomaly_mode,
    switches.recompiles,
    switches.too_many_threads,
    switches.slow_dtype,
    waste.dense_embedding,
    waste.indexing_in_a_loop,
    waste.seen_in_the_dataflow,
    waste.unused_gradients,
    waste.frequent_evaluation,
    overhead.waits_for_the_gpu,
    overhead.small_operators_in_a_loop,
    overhead.tiny_batches,
    overhead.attention_by_hand,
    overhead.pointwise_chains,
    overhead.optimizer_loop,
)


def find(case: Case, growth: tuple[Growth, ...]) -> tuple[Finding, ...]:
    """One finding for a line's time and one for its memory, the costliest first."""
    patterns = [finding for rule in RULES for finding in rule(case)]
    by_line: dict[Location, list[Finding]] = defaultdict(list)
    for finding in [*patterns, *remainder.costly_lines(case)]:
        by_line[finding.location].append(finding)
    merged = []
    for findings in by_line.values():
        total = sum(finding.share or 0 for finding in findings)
        # A pattern says more than "a costly line" does, so it speaks for the line unless it is tiny.
        best = max(findings, key=lambda f: (f.share or 0) * (5 if f in patterns else 1))
        if (
            total >= (WORTH_TELLING if best in patterns else 1.5 * WORTH_TELLING)
            or best.kind in switches.ALWAYS_TOLD
        ):
            merged.append((total, replace(best, share=min(total, 1))))
    merged += [(weight_of(g), finding) for g in growth for finding in growing_variables(g)]
    return tuple(finding for _, finding in sorted(merged, key=lambda pair: -pair[0]))
