"""Runs the step under watch, a second time if a write needs placing, and assembles the report."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from labkit.core.call import Call, require_callable
from labkit.core.interrupts import guarded
from labkit.core.reach import modules_of
from labkit.core.settings import preserved_state
from labkit.core.snapshot import restoring
from labkit.inplace.blaming.arguments import hold_arguments, overwritten
from labkit.inplace.blaming.clues import Case
from labkit.inplace.blaming.errors import watch
from labkit.inplace.blaming.patching import patched
from labkit.inplace.blaming.result import Blame
from labkit.inplace.blaming.search import SecondRun
from labkit.inplace.blaming.sites import Sites
from labkit.inplace.blaming.uncompiled import UncompiledRun
from labkit.inplace.blaming.watcher import Watcher
from labkit.inplace.blaming.write_log import Held
from labkit.internals.autograd import require_engine_access
from labkit.units import first_line

_one_at_a_time = threading.Lock()


@guarded
def blame(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Blame:
    """Run `step(*args, **kwargs)` and name the in-place writes that break its gradients.

    The step does its own forward and backward pass, and its effects stay: gradients accumulate and
    optimizers step. Where PyTorch would raise a version error, backward gets the values that were saved
    and goes on. The step runs a second time only to place a write that no operator made, such as NumPy's,
    and only after that write has been seen to spoil a gradient, or to place an error that the compiler
    raised. Other exceptions pass through.

    A finding's `.patch` has been run, and cures the step. Those runs are taken back.
    """
    require_callable(step, "blame")
    require_engine_access()
    if not _one_at_a_time.acquire(blocking=False):
        raise RuntimeError("blame is already running. Call it once, round the whole step.")
    try:
        return _investigate(Call(step, args, kwargs))
    finally:
        _one_at_a_time.release()


def _investigate(call: Call) -> Blame:
    sites = Sites(modules_of(call.job), boundary=Watcher.run.__code__)
    arguments, watcher = hold_arguments(call), Watcher(sites, call.job)
    notes: list[str] = []
    with preserved_state():
        raised, by_the_compiler = watch(watcher, call.run, notes)
    changed, cases = tuple(overwritten(arguments)), watcher.cases()
    if has_unplaced := any(case.finding.write is None for case in cases):
        cases = _place(cases, call, sites, [*(held for _, held in arguments), *watcher.unplaced], notes)
    if by_the_compiler:
        notes.append("The step ran a second time, uncompiled, to find the lines behind the compiler's error.")
        raised = _run_again(UncompiledRun(sites, call.job, raised[0].finding), call, notes) or raised
    findings, proof_runs, note = patched(
        call, sorted([*cases, *raised], key=lambda c: c.finding.kind == "silent")
    )
    return Blame(
        name=call.name,
        findings=tuple(findings),
        overwritten=changed,
        notes=(*notes, *sites.limits, *filter(None, [note])),
        backward_passes=watcher.backward_passes,
        operators=watcher.position,
        runs=1 + has_unplaced + by_the_compiler,
        proof_runs=proof_runs,
        saw_the_forward_pass=not watcher.has_older_graph,
    )


def _run_again(again: SecondRun, call: Call, notes: list[str]) -> list[Case]:
    try:
        with preserved_state(), restoring(call.job) as snapshot:
            notes += snapshot.notes()
            again.run(call.run)
    except Exception as error:  # the first run's findings stand, whatever a second run makes of the step
        notes.append(f"The second run stopped early with {type(error).__name__}: {first_line(error)}")
    return again.cases()


def _place(cases: list[Case], call: Call, sites: Sites, changed: list[Held], notes: list[str]) -> list[Case]:
    findings = [case.finding for case in cases]
    again = SecondRun(sites, call.job, [finding for finding in findings if finding.write is None], changed)
    notes.append("The step ran a second time, line by line, to place a write that no operator made.")
    known = {(finding.write, finding.saved) for finding in findings}
    new = [
        c
        for c in _run_again(again, call, notes)
        if c.finding.write and (c.finding.write, c.finding.saved) not in known
    ]
    placed: list[Case] = []
    for case, old in zip(cases, findings, strict=True):
        matches = [
            c for c in new if not old.write and (c.finding.kind, c.finding.saved) == (old.kind, old.saved)
        ]
        placed += matches or [case]
    if any(case.finding.write is None for case in placed):
        notes.append("A write could not be placed: it was made outside the step, or did not happen again.")
    return placed
