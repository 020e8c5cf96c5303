"""The hooks around each cell of a lesson, and what they tell the learner.

After an edit, the cells that use the edited code say so. A folded cell that cannot cope with it shows a note
in place of a traceback. With the code as shipped, every error and every false claim fails its cell.

A race answers Stop by returning the rounds that it has, so its cell would succeed and Run All would go on.
Here the cell is reported as failed instead, which ends Run All. The variables of a cell that was stopped or
failed count as unfinished until it runs again, and a later cell that needs one says so.
"""

from __future__ import annotations

import ast
import sys
import traceback
from collections.abc import Iterable
from contextlib import ExitStack
from types import FrameType, TracebackType
from typing import Any

from labkit.core.interrupts import stop_requested
from labkit.core.results import Result
from labkit.course.cells import quotes
from labkit.course.cells.claims import MarkClaims
from labkit.course.cells.origins import Origins, Run
from labkit.course.cells.shipped import Change, Shipped, changed_in_words
from labkit.course.cells.statements import Statement, statements_of
from labkit.course.output import error_html, load_warning, note, show
from labkit.course.stopping import noticing_stop
from labkit.machine.load import hearing_of_load, watching_load
from labkit.units import listed

STOPPED, FAILED, SKIPPED = "was stopped", "failed", "was skipped"
HAVE_OWN_CARDS = {"predict", "reveal"}


def _uninvited(changes: Iterable[Change]) -> list[Change]:
    return [change for change in changes if not change.invited]


def _needs(lacking: dict[str, str]) -> str:
    names = listed([f"`{name}`" for name in sorted(lacking)])
    return f"This cell needs {names}, from an earlier cell that {next(iter(lacking.values()))}."


class Watcher(ast.NodeTransformer):
    """It is also one of the shell's transformers, which get each cell just before it runs."""

    def __init__(self, shell: Any, shipped: Shipped) -> None:
        self.shell, self.shipped = shell, shipped
        self.origins, self.run = Origins(shell.user_ns), Run()
        self._cell, self._excused = ExitStack(), False
        shell.events.register("pre_run_cell", self._before)
        shell.events.register("post_run_cell", self._after)
        shell.ast_transformers.append(self)

    def _statement_among(self, frames: Iterable[tuple[FrameType, int]]) -> Statement | None:
        """The statement of the running cell that these frames, outermost first, are in."""
        for frame, line in frames:
            if frame.f_globals is self.shell.user_ns:
                return self.run.statement_at(line)
        return None

    def running_statement(self) -> Statement | None:
        return self._statement_among(reversed(list(traceback.walk_stack(sys._getframe()))))

    def new_labels(self) -> dict[str, str]:
        return quotes.new_labels(self.shipped.statements, self.run.changes)

    def _before(self, info: Any) -> None:
        statements = statements_of(info.raw_cell)
        original = self.shipped.original_of(info.raw_cell, statements, getattr(info, "cell_id", None))
        changes = self.shipped.changes_in(statements, original)
        self.run, self._excused = self.origins.begin(statements, original, changes), False
        self._cell.enter_context(noticing_stop())
        for name in ("custom_exceptions", "CustomTB"):
            self._cell.callback(setattr, self.shell, name, getattr(self.shell, name))
        may_excuse = self.run.is_folded or self.origins.has_unfinished
        caught = (KeyboardInterrupt, Exception) if may_excuse else (KeyboardInterrupt,)
        self.shell.set_custom_exc(caught, lambda _, *raised, **options: self._on_error(*raised))
        self._cell.enter_context(hearing_of_load(self.note_disturbed))
        if any(map(self.origins.reads_a_clock, statements)) and not all(s.is_definition for s in statements):
            self.run.load = self._cell.enter_context(watching_load())
        if statements and not (self._would_show_old_values() or self.run.reads & HAVE_OWN_CARDS):
            self._tell_of_changes()
            self._tell_of_load(self.run.taken.disturbed if original and original.shows_something else "")

    def note_disturbed(self, cause: str) -> None:
        if statement := self.running_statement():
            self.run.disturbed[statement] = cause

    def _tell_of_load(self, cause: str, result: Any = None) -> None:
        """An instrument's result carries its own warning, but a figure that is taken from it does not."""
        shown = [result, *(self.shell.user_ns.get(name) for one in self.run.statements for name in one.shows)]
        has_own = any(isinstance(value, Result) and getattr(value, "disturbed", "") for value in shown)
        if cause and not (has_own or self.run.has_warned):
            show(*load_warning(cause, "these times"))
            self.run.has_warned = True

    def _would_show_old_values(self) -> bool:
        """A cell that failed leaves its variables as they were, which a folded cell would take for new."""
        return self.run.is_folded and bool({FAILED, SKIPPED} & {*self.run.lacking.values()})

    def _tell_of_changes(self) -> None:
        run = self.run
        is_lesson_output = run.original and not run.original.invites_edits and run.original.shows_something
        if changes := _uninvited(run.changes if is_lesson_output else run.own_changes):
            labels = self.new_labels() if is_lesson_output else {}
            meanings = "".join(f" The label “{old}” now stands for {new}." for old, new in labels.items())
            note(f"{changed_in_words(changes)} The lesson's text is about the original code.{meanings}")

    def visit(self, node: ast.AST) -> ast.AST:
        if self._would_show_old_values():
            self._excused = True
            note(f"{_needs(self.run.lacking)} Mend that cell or run it again, and then run this one.", "warn")
            return ast.Module([], [])
        return MarkClaims().visit(node) if self.run.is_folded else node

    def _excuse(self) -> str:
        if self.run.lacking:
            return f"{_needs(self.run.lacking)} Run that cell again, and then this one."
        if self.run.is_folded and self.run.changes:
            return (
                f"{changed_in_words(_uninvited(self.run.changes) or self.run.changes)} This cell was written "
                "for the lesson's own code, and cannot show your version. You can go on."
            )
        return ""

    def _on_error(self, kind: type[BaseException], error: BaseException, trace: TracebackType) -> None:
        if isinstance(error, KeyboardInterrupt):
            stop_requested.set()
            return
        if isinstance(error, NameError) and (fate := self.origins.of([error.name or ""]).unfinished):
            self.run.lacking[error.name or ""] = fate  # it was read inside a function
        if excuse := self._excuse():
            self._excused = True
            show(error_html(error, "Skipped", excuse), excuse)
        else:
            self.shell.showtraceback((kind, error, trace), running_compiled_code=True)
            if isinstance(error, NameError) and self.run.is_folded:
                note(
                    f"`{error.name}` comes from a cell above. Run the cells above, and then this one.", "warn"
                )

    def _count_finished(self, result: Any) -> int:
        """How many of the cell's statements ran to their end."""
        if result.success:
            return 0 if self._excused else len(self.run.statements)
        trace = result.error_in_exec and result.error_in_exec.__traceback__
        failed = self._statement_among(traceback.walk_tb(trace))
        return self.run.statements.index(failed) if failed else 0

    def _after(self, result: Any) -> None:
        run, stopped = self.run, stop_requested.is_set()
        self._cell.close()
        stop_requested.clear()
        finished = len(run.statements) if stopped else self._count_finished(result)
        self.origins.end(run, run.statements[:finished])
        if result.success and not stopped:
            self.origins.mark_left_over(run)
            self._tell_of_load(next(iter(run.disturbed.values()), ""), result.result)
        if stopped:
            self.origins.mark_unfinished(run.statements, STOPPED)
            result.error_in_exec = KeyboardInterrupt()
            note("Stopped. Whatever this cell shows is incomplete. Run it again when you are ready.", "warn")
        elif self._excused:
            self.origins.mark_unfinished(run.statements[finished:], SKIPPED)
            result.error_in_exec = None
        elif not result.success and run.original:
            self.origins.mark_unfinished(run.statements[finished:] or run.original.statements, FAILED)
        elif run.lacking:
            note(f"{_needs(run.lacking)} So what it shows may be incomplete.", "warn")
        self.run, self._excused = Run(), False
