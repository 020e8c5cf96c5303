"""The rules that turn costs into findings.

Each rule claims some costs, and a cost is claimed once, so the shares of the findings never overlap. The
last rule takes whatever is left and is not the model's own arithmetic.

case        the costs that are still unclaimed, and what a rule may ask about the run
frameworks  evaluation, saving, logging and collation inside a Trainer or Lightning
threads     another thread that holds the loop up
switches    one line that slows down all the others: anomaly mode, recompiles, threads, a dtype
waste       work that need not be done: constants, oversized temporaries, unused gradients, evaluation
needless    work that the model is given and need not do: padding, a prefix, recomputation, a graph
slowing     steps that get slower as the run goes on
overhead    too many small operators: loops, tiny batches, chains of pointwise operators
remainder   any other costly line, with a name and a fix from `hints`
growth      variables that hold more after each step, and a process that grows
lessons     the lesson that teaches each finding
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from labkit.core.frames import Location
from labkit.diagnosis.findings import (
    frameworks,
    needless,
    overhead,
    remainder,
    slowing,
    switches,
    threads,
    waste,
)
from labkit.diagnosis.findings.case import WORTH_TELLING, Case
from labkit.diagnosis.findings.growth import growing_process, growing_variables, weight_of
from labkit.diagnosis.result import Finding

RULES = (
    threads.busy_thread,
    frameworks.jobs_beside_training,
    switches.anomaly_mode,
    switches.recompiles,
    switches.too_many_threads,
    switches.slow_dtype,
    waste.dense_embedding,
    waste.indexing_in_a_loop,
    waste.seen_in_the_dataflow,
    waste.unused_gradients,
    needless.recomputation,
    needless.repeated_prefix,
    needless.padding,
    waste.frequent_evaluation,
    slowing.slowing_steps,
    overhead.small_operators_in_a_loop,
    overhead.tiny_batches,
    overhead.attention_by_hand,
    overhead.pointwise_chains,
    overhead.optimizer_loop,
)
# These are about a whole call of the model or a whole job, so several can share a line and all be told.
_STAND_ALONE = {"needless recomputation", "prefix computed again", "padding", "frequent evaluation"}
_STAND_ALONE |= {"frequent saving", "frequent logging", "slow collation"}
_ALWAYS_TOLD = {"debugging switch", "needless recomputation", "hooks pile up"}
MEMORY_WEIGHT = 0.2  # the share of time that ranks equal with a finding about memory


def find(case: Case) -> tuple[Finding, ...]:
    """One finding for a line's time and one for its memory, the costliest first."""
    patterns = [finding for rule in RULES for finding in rule(case)]
    memory = [
        *(f for f in patterns if f.share is None),
        *needless.unused_graphs(case),
        *growing_process(case),
    ]
    by_line: dict[tuple[Location, str], list[Finding]] = defaultdict(list)
    for finding in [*(f for f in patterns if f.share is not None), *remainder.costly_lines(case)]:
        by_line[finding.location, finding.kind if finding.kind in _STAND_ALONE else ""].append(finding)
    merged = [(MEMORY_WEIGHT, finding) for finding in memory]
    for findings in by_line.values():
        total = sum(finding.share or 0 for finding in findings)
        # A pattern says more than "a costly line" does, so it speaks for the line unless it is tiny.
        best = max(findings, key=lambda f: (f.share or 0) * (5 if f in patterns else 1))
        least = WORTH_TELLING if best in patterns else 1.5 * WORTH_TELLING
        if total >= least or best.kind in _ALWAYS_TOLD:
            merged.append((total, replace(best, share=min(total, 1))))
    merged += [(weight_of(g), finding) for g in case.growth for finding in growing_variables(g)]
    return tuple(_in_its_terms(case, finding) for _, finding in sorted(merged, key=lambda pair: -pair[0]))


def _in_its_terms(case: Case, finding: Finding) -> Finding:
    fix = finding.fix
    for plain, trainers in frameworks.TRAINERS_WORDS.items() if case.framework == "Trainer" else ():
        fix = fix.replace(plain, trainers)
    return replace(finding, fix=fix)
