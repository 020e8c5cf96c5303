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
from labkit.inplace.blaming.errors import finding_of_error
from labkit.inplace.blaming.result import Blame, Finding
from labkit.inplace.blaming.search import SecondRun
from labkit.inplace.blaming.sites import Sites
from labkit.inplace.blaming.uncompiled import UncompiledRun
from labkit.inplace.blaming.watcher import Watcher
from labkit.inplace.blaming.write_log import Held
from labkit.internals.autograd import require_engine_access
from labkit.internals.dynamo import compile_failure
from labkit.units import first_line

_one_at_a_time = threading.Lock()


@guarded
def blame(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Blame:
    """Run `step(*args, **kwargs)` and name the in-place writes that break its gradients.

    The step does its own forward and backward pass, and its effects stay: gradients accumulate and
    optimizers step. Where PyTorch would raise a version error, backward gets the values that were saved
    and goes on. The step runs a second time only to place a write that no operator made, such as NumPy's,
    and only after that write has been seen to spoil a gradient, or to place an error that the compiler
    raised. Other exceptions pass through. A finding's `.patch` is an edit that cures it, where one is sure.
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
        raised, by_the_compiler = _watch(watcher, call.run, notes)
    changed = tuple(overwritten(arguments))
    findings = watcher.patched_findings()
    unplaced = [finding for finding in findings if finding.write is None]
    if unplaced:
        findings = _place(findings, call, sites, [*(held for _, held in arguments), *watcher.unplaced], notes)
    if by_the_compiler:
        notes.append("The step ran a second time, uncompiled, to find the lines behind the compiler's error.")
        raised = _run_again(UncompiledRun(sites, call.job, raised[0]), call, notes) or raised
    findings = sorted([*findings, *raised], key=lambda finding: finding.kind == "silent")
    return Blame(
        name=call.name,
        findings=tuple(findings),
        overwritten=changed,
        notes=(*notes, *sites.limits),
        backward_passes=watcher.backward_passes,
        operators=watcher.position,
        runs=1 + bool(unplaced) + by_the_compiler,
    )


def _watch(watcher: Watcher, call: Callable[[], Any], notes: list[str]) -> tuple[list[Finding], bool]:
    """Run the step once. Returns the findings that PyTorch raised, and whether it was compiling then."""
    try:
        watcher.run(call)
    except RuntimeError as error:
        if finding := finding_of_error(error, watcher):
            notes.append("The step stopped at this error, so what follows it was not checked.")
            return [finding], finding.kind == "version" and compile_failure(error) is not None
        counted = any(finding.kind == "version" for finding in watcher.findings.values())
        if not (counted and error is watcher.failed_backward):
            raise
        # Unwatched, the version error would have come first, and this one may well follow from it.
        notes.append(f"Past the first finding, backward failed: {first_line(error)}")
    finally:
        watcher.failed_backward = None
    return [
        finding for error in watcher.thread_errors if (finding := finding_of_error(error, watcher))
    ], False


def _run_again(again: SecondRun, call: Call, notes: list[str]) -> list[Finding]:
    try:
        with preserved_state(), restoring({"": call.job}) as snapshot:
            notes += snapshot.notes()
            again.run(call.run)
    except Exception as error:  # the first run's findings stand, whatever a second run makes of the step
        notes.append(f"The second run stopped early with {type(error).__name__}: {first_line(error)}")
    return again.patched_findings()


def _place(
    findings: list[Finding], call: Call, sites: Sites, changed: list[Held], notes: list[str]
) -> list[Finding]:
    again = SecondRun(sites, call.job, [finding for finding in findings if finding.write is None], changed)
    notes.append("The step ran a second time, line by line, to place a write that no operator made.")
    known = {(finding.write, finding.saved) for finding in findings}
    new = [f for f in _run_again(again, call, notes) if f.write and (f.write, f.saved) not in known]
    placed: list[Finding] = []
    for finding in findings:
        matches = [f for f in new if not finding.write and (f.kind, f.saved) == (finding.kind, finding.saved)]
        placed += matches or [finding]
    if any(finding.write is None for finding in placed):
        notes.append("A write could not be placed: it was made outside the step, or did not happen again.")
    return placed
