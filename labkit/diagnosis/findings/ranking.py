"""Runs the rules in their order, and ranks what they find."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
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
from labkit.diagnosis.findings.case import Case
from labkit.diagnosis.findings.growth import growing_process, growing_variables, weight_of
from labkit.diagnosis.result import WORTH_TELLING, Finding
from labkit.edits.settings import in_a_trainers_terms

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
    slowing.piling_hooks,
    slowing.slowing_line,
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


def find(case: Case, of_the_gpu: Iterable[Finding] = ()) -> tuple[Finding, ...]:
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
    # A line that is slow on the host also leaves the GPU idle. Its own finding says more.
    told = {finding.location for _, finding in merged}
    merged += [(finding.share or 0, finding) for finding in of_the_gpu if finding.location not in told]
    merged += [(weight_of(g), finding) for g in case.growth for finding in growing_variables(g)]
    return tuple(_in_its_terms(case, finding) for _, finding in sorted(merged, key=lambda pair: -pair[0]))


def _in_its_terms(case: Case, finding: Finding) -> Finding:
    return replace(finding, fix=in_a_trainers_terms(finding.fix)) if case.framework == "Trainer" else finding
