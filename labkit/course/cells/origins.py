"""What each variable of a notebook rests on, and so what a cell that reads it may say."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from labkit.course.cells.shipped import Cell, Change
from labkit.course.cells.statements import Statement
from labkit.machine.load import Load

CLOCKS = {"time", "timeit", "perf_counter"}


@dataclass(frozen=True)
class Origin:
    changes: tuple[Change, ...] = ()  # the learner's edits that went into the value
    disturbed: str = ""  # why the times in it are not to be trusted
    unfinished: str = ""  # what became of the cell that should have made it, as in "was stopped"
    reads_later: frozenset[str] = frozenset()  # by the functions that it holds

    def __or__(self, other: Origin) -> Origin:
        return Origin(
            tuple(dict.fromkeys(self.changes + other.changes)),
            self.disturbed or other.disturbed,
            self.unfinished or other.unfinished,
            self.reads_later | other.reads_later,
        )


@dataclass
class Run:
    """A cell that is running."""

    statements: Sequence[Statement] = ()
    original: Cell | None = None  # None for a cell of the learner's own
    own_changes: Sequence[Change] = ()
    taken: Origin = Origin()  # from the variables of earlier cells
    lacking: dict[str, str] = field(default_factory=dict)  # the unfinished variables that it needs
    disturbed: dict[Statement, str] = field(default_factory=dict)  # by what, for those that were
    load: Load | None = None  # over the whole cell, if it times something by hand
    has_warned: bool = False
    has_failed_claim: bool = False

    @property
    def changes(self) -> tuple[Change, ...]:
        return tuple(dict.fromkeys([*self.own_changes, *self.taken.changes]))

    @property
    def is_folded(self) -> bool:
        return bool(self.original and self.original.folded)

    @property
    def is_as_shipped(self) -> bool:
        return bool(self.original and self.original.has_code(self.statements))

    @property
    def writes(self) -> set[str]:
        return {name for statement in self.statements for name in statement.writes}

    @property
    def reads(self) -> set[str]:
        return {name for statement in self.statements for name in statement.reads}

    def statement_at(self, line: int) -> Statement | None:
        return next((statement for statement in self.statements if line in statement.lines), None)


def _holds_code(value: Any) -> bool:
    held = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
    return any(map(callable, held))


class Origins:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespace, self._of = namespace, dict[str, Origin]()

    def reached(self, names: Iterable[str], hidden: Iterable[str] = ()) -> list[str]:
        """These names, and the variables that the functions behind them read in turn."""
        reached = sorted(set(names) - set(hidden))
        for name in reached:
            reached += sorted(self._of.get(name, Origin()).reads_later - {*reached, *hidden})
        return reached

    def of(self, names: Iterable[str], hidden: Iterable[str] = ()) -> Origin:
        found = Origin()
        for name in self.reached(names, hidden):
            found |= self._of.get(name, Origin())
        return found

    def reads_a_clock(self, statement: Statement) -> bool:
        """Whether it times something by hand, and has no `timing` or explorer to watch the load for it."""
        return bool(CLOCKS & {*self.reached(statement.reads)}) and not {"timing", "explore"} & statement.reads

    def begin(self, statements: Sequence[Statement], original: Cell | None, changes: Sequence[Change]) -> Run:
        run, made = Run(statements, original, changes), set[str]()
        for statement in statements:
            run.taken |= self.of(statement.reads | statement.overwrites, hidden=made)
            needed = {name: self._of[name].unfinished for name in statement.reads - made if name in self._of}
            run.lacking |= {name: fate for name, fate in needed.items() if fate}
            made |= statement.assigns
        return run

    def changes_behind(self, statement: Statement, run: Run) -> tuple[Change, ...]:
        """The edits that go into one statement of the running cell."""
        so_far = Origins(self._namespace)
        so_far._of = dict(self._of)
        earlier = run.statements[: run.statements.index(statement) + 1]
        own = [change for change in run.own_changes if change.after is None or change.after in earlier]
        so_far.end(replace(run, own_changes=own), earlier)
        return so_far.of(statement.writes).changes

    def end(self, run: Run, finished: Sequence[Statement]) -> None:
        """Note what these statements of the cell have assigned."""
        for statement in finished:
            self._follow(statement, run)

    def mark_left_over(self, run: Run) -> None:
        """A variable that the edited cell no longer assigns keeps its old value, or has none."""
        for change in run.own_changes:
            self._add(change.names - run.writes, Origin((change,)))

    def mark_unfinished(self, statements: Sequence[Statement], fate: str) -> None:
        for statement in statements:
            if not statement.is_definition:
                self._add(statement.assigns, Origin(unfinished=fate))

    @property
    def has_unfinished(self) -> bool:
        return any(origin.unfinished for origin in self._of.values())

    def _add(self, names: Iterable[str], origin: Origin) -> None:
        for name in names:
            if not inspect.ismodule(self._namespace.get(name)):  # `torch.relu_(x)` leaves `torch` as it was
                self._of[name] = origin | self._of.get(name, Origin())

    def _follow(self, statement: Statement, run: Run) -> None:
        changes = tuple(change for change in run.own_changes if change.names & statement.writes)
        origin = Origin(changes, reads_later=statement.reads_later)
        if not statement.is_definition:  # a function takes its variables when it is called
            if run.load and run.load.cause and self.reads_a_clock(statement):
                run.disturbed[statement] = run.load.cause
            origin |= Origin(disturbed=run.disturbed.get(statement, ""))
            origin |= replace(self.of(statement.reads), unfinished="")
        for name in statement.assigns:
            holds_code = _holds_code(self._namespace.get(name))
            self._of[name] = origin if holds_code else replace(origin, reads_later=frozenset())
        self._add(statement.overwrites, origin)
