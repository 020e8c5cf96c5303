"""What the rest of the kit may ask of the running cell. Outside a lesson, that cell rests on nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from labkit.core.interrupts import stop_requested
from labkit.course.cells import quotes
from labkit.course.cells.origins import CLOCKS, Origin, Origins, Run
from labkit.course.cells.shipped import Change, Shipped
from labkit.course.cells.watcher import Watcher
from labkit.course.output import load_warning, note, show

DIFFERS = "With your change, the result is not the one that the lesson's text describes."

_watcher: Watcher | None = None


def watch(shell: Any, shipped: Shipped) -> None:
    global _watcher
    if _watcher is None or _watcher.shell is not shell:
        _watcher = Watcher(shell, shipped)
    elif _watcher.shipped.path != shipped.path:
        _watcher.shipped, _watcher.origins, _watcher.run = shipped, Origins(shell.user_ns), Run()


def running() -> Run:
    return _watcher.run if _watcher else Run()


def cell_is_unfinished() -> bool:
    """Whether the running cell was stopped, or needs a variable from a cell that did not finish."""
    return stop_requested.is_set() or bool(running().lacking)


def changes_behind_this_statement() -> tuple[Change, ...]:
    statement = _watcher and _watcher.running_statement()
    return _watcher.origins.changes_behind(statement, _watcher.run) if _watcher and statement else ()


def distrust_this_statement(cause: str, what: str) -> None:
    """Show the warning about load, here and under each cell that shows what this statement assigns."""
    show(*load_warning(cause, what))
    running().has_warned = True
    if _watcher:
        _watcher.note_disturbed(cause)


def this_cell_reads_a_clock() -> bool:
    return bool(_watcher and CLOCKS & {*_watcher.origins.reached(running().reads)})


def rest_on(changes: Sequence[Change]) -> None:
    """The running cell reads a measurement that these edits went into."""
    running().taken |= Origin(tuple(changes))


def wording() -> Callable[[str], str]:
    """`as_it_ran` for the running cell, to keep for later: an explorer speaks after its cell has ended."""
    labels = _watcher.new_labels() if _watcher else {}
    return partial(quotes.as_it_ran, labels=labels, changes=running().changes)


def as_it_ran(sentence: str) -> str:
    """The sentence, with any code that it quotes brought up to date with the learner's edits."""
    return wording()(sentence)


@contextmanager
def claim() -> Iterator[None]:
    """Inside is a check of the shipped code. If it fails after an edit, say so and go on."""
    run = running()
    try:
        yield
    except Exception:
        if not run.changes:
            raise
        if not run.has_failed_claim:
            note(DIFFERS, "warn")
        run.has_failed_claim = True
