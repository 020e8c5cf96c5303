"""From findings to one patch that has been shown to cure them all."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from labkit.core.call import Call
from labkit.core.settings import preserved_state
from labkit.core.snapshot import restoring
from labkit.core.threads import SharedWithAThread
from labkit.edits.documents import Document
from labkit.edits.splicing import diff_of, edited
from labkit.inplace.blaming.choosing import Load, cures_for
from labkit.inplace.blaming.clues import Case
from labkit.inplace.blaming.cures import Cure
from labkit.inplace.blaming.explaining import without_a_patch
from labkit.inplace.blaming.proving import Prover, Version
from labkit.inplace.blaming.result import Finding
from labkit.inplace.blaming.watcher import Watcher
from labkit.units import briefly, listed

MOST_ATTEMPTS = 12


class Patched(NamedTuple):
    findings: list[Finding]
    runs: int = 0
    note: str = ""


def _combinations(cases: list[Case], load: Load) -> Iterator[list[Cure]]:
    """A cure for each case that has one: the best of each, then each one's second best, and then mixtures."""
    options = [cures for case in cases if (cures := cures_for(case, load))]
    in_step = (
        [cures[min(n, len(cures) - 1)] for cures in options] for n in range(max(map(len, options), default=0))
    )
    tried = []
    for combination in itertools.chain(in_step, itertools.islice(itertools.product(*options), MOST_ATTEMPTS)):
        kept: list[Cure] = []
        for cure in combination:
            if not any(edit.overlaps(other) for edit in cure.edits for each in kept for other in each.edits):
                kept.append(cure)
        if kept and (edits := [cure.edits for cure in kept]) not in tried:
            tried.append(edits)
            yield kept


def _progress(cases: list[Case], watcher: Watcher) -> tuple[float, int]:
    """Larger if the step got further before an error stopped it, or met fewer spoiled tensors."""
    return watcher.position if watcher.has_stopped else math.inf, -sum(case.finding.count for case in cases)


class _Search:
    """One edit can uncover the next fault, so each version that is better is searched further."""

    def __init__(self, prover: Prover, load: Load, earlier_passes: int) -> None:
        self._prover, self._load, self._earlier_passes = prover, load, earlier_passes
        self._attempts, self.objection = 0, ""

    def _with(self, version: Version, cures: list[Cure]) -> Version:
        originals = {new: old for old, new in version.documents.items()}
        newer = edited(edit for cure in cures for edit in cure.edits)
        documents = {**version.documents, **{originals.get(old, old): new for old, new in newer.items()}}
        return Version(documents, [*version.rebuilds, *(cure.rebuild for cure in cures if cure.rebuild)])

    def from_(
        self, version: Version, cases: list[Case], progress: tuple[float, int]
    ) -> tuple[Version, list[Cure]] | None:
        current = {new.filename: new for new in version.documents.values()}
        for cures in _combinations(cases, lambda name: current.get(name) or self._load(name)):
            if (attempts := self._attempts + 1) > MOST_ATTEMPTS:
                break
            self._attempts, newer, left = attempts, self._with(version, cures), list[Case]()
            try:
                with self._prover.running(newer):
                    if not (objection := self._prover.forward_objection()):
                        left, watcher = self._prover.cases()
                        objection = "" if left else self._prover.gradient_objection(self._earlier_passes)
            except Exception as error:  # the original ran, so the edit is to blame
                objection = f"the step raised {briefly(error)}"
            if not (objection or left):
                return newer, cures
            if (
                left
                and _progress(left, watcher) > progress
                and (found := self.from_(newer, left, _progress(left, watcher)))
            ):
                return found[0], cures + found[1]
            self.objection = self.objection or objection or f"a finding remains ({left[0].finding.headline})"
        return None


def _search(call: Call, cases: list[Case], load: Load) -> Patched:
    findings, stays_compiled = (
        [case.finding for case in cases],
        any(c.clues and c.clues.route == "compiled" for c in cases),
    )
    with preserved_state(), restoring(call.fn, **call.named_arguments()) as snapshot:
        if used_up := next((item.path for item in snapshot.found if item.nature == "an iterator"), None):
            why = f"checking one would take more items from `{used_up}`. Pass the batch as an argument"
            return Patched(findings, note=f"No patch is offered, because {why}.")
        prover = Prover(call, snapshot, stays_compiled)
        try:
            if not (why := prover.learn_the_original()):
                again, watcher = prover.cases()
                why = "" if again else "the fault did not happen again when the step was repeated"
        except Exception as error:  # the first run's findings stand, whatever later ones make of the step
            why = f"a repeat of the step raised {briefly(error)}"
        if why:
            return Patched(
                findings, prover.runs, f"No patch is offered, because none could be checked: {why}."
            )
        search = _Search(prover, load, min(case.earlier_passes for case in cases))
        found = search.from_(Version(), cases, _progress(again, watcher))
    if found is None:
        return Patched(
            findings, prover.runs, f"An edit was tried and is not offered. With it, {search.objection}."
        )
    documents = found[0].documents
    patch = {new.filename: new.text for new in documents.values()}
    diff = "".join(diff_of(old.filename, old.text, new.text) for old, new in documents.items())
    edit = listed(list(dict.fromkeys(cure.what for cure in found[1])))
    return Patched([replace(finding, patch=patch, edit=edit, diff=diff) for finding in findings], prover.runs)


def patched(call: Call, cases: list[Case]) -> Patched:
    """The findings with their patch or, without one, with advice that is safe to follow."""
    load, result = functools.cache(Document.load), Patched([case.finding for case in cases])
    # Where one cure depends on what the author meant, no patch could leave a step that runs.
    if all(case.clues for case in cases) and any(cures_for(case, load) for case in cases):
        try:
            result = _search(call, cases, load)
        except (MemoryError, SharedWithAThread) as refusal:
            result = result._replace(note=f"No patch is offered, because none could be checked. {refusal}")
    return result._replace(findings=[f if f.patch else without_a_patch(f) for f in result.findings])
