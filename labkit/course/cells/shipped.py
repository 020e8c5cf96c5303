"""The lesson as labkit ships it, and how a cell that runs differs from that."""

from __future__ import annotations

import ast
import difflib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from labkit.course.cells.statements import SHOWING, Statement, statements_of
from labkit.units import listed

OWN_CODE_HEADING = "## Try it on your own"


@dataclass(frozen=True)
class Cell:
    id: str
    source: str
    statements: Sequence[Statement]
    folded: bool
    invites_edits: bool  # an exercise, the cell that chooses the device, or a template for one's own code

    def has_code(self, statements: Sequence[Statement]) -> bool:
        return _keys(self.statements) == _keys(statements)

    @property
    def shows_something(self) -> bool:
        is_shown = isinstance(self.statements[-1].node, ast.Expr)
        return self.folded or is_shown or any(SHOWING & statement.reads for statement in self.statements)


@dataclass(frozen=True)
class Change:
    """One statement that the learner edited, added or removed."""

    names: frozenset[str]  # the variables whose values it can alter
    before: Statement | None
    after: Statement | None
    invited: bool  # the lesson's text and questions do not depend on it

    @property
    def what(self) -> str:
        statement = self.after or self.before
        assert statement is not None
        if statement.only_assigns or statement.overwrites and not statement.assigns:
            return " and ".join(f"`{name}`" for name in sorted(statement.writes))
        made = sorted(statement.writes or self.names)
        return f"the cell that makes `{made[0]}`" if made else "a cell"

    @property
    def diff(self) -> str:
        old, new = (side.text.splitlines() if side else [] for side in (self.before, self.after))
        return "\n".join(line for line in difflib.unified_diff(old, new, n=1, lineterm="") if _is_code(line))


def changed_in_words(changes: Iterable[Change]) -> str:
    return f"You changed {listed(list(dict.fromkeys(change.what for change in changes)))}."


def _is_code(line: str) -> bool:
    return not line.startswith(("--- ", "+++ ", "@@ "))


def _active(statements: Sequence[Statement]) -> list[Statement]:
    return [statement for statement in statements if not statement.is_idle]


def _keys(statements: Sequence[Statement]) -> list[str]:
    return [statement.key for statement in statements]


def _pairs(old: list[Statement], new: list[Statement]) -> Iterator[tuple[Statement | None, Statement | None]]:
    """Each statement that differs, with its counterpart, if it has one."""
    steps = difflib.SequenceMatcher(None, _keys(old), _keys(new), autojunk=False).get_opcodes()
    removed = [one for step, start, end, _, _ in steps if step != "equal" for one in old[start:end]]
    kept = {name for one in new for name in one.writes}
    for added in (one for step, _, _, start, end in steps if step != "equal" for one in new[start:end]):
        same_names = [one for one in removed if one.writes == added.writes]
        renamed = [one for one in removed if type(one.node) is type(added.node) and one.writes - kept]
        twin = next(iter(same_names + renamed), None)
        if twin:
            removed.remove(twin)
        if not (twin and twin.is_definition and twin.key == added.key):  # a function that only moved
            yield twin, added
    yield from ((one, None) for one in removed)


def _read_cells(path: Path) -> Iterator[Cell]:
    own_code = False
    cells = json.loads(path.read_bytes())["cells"]
    for cell, below in zip(cells, cells[1:] + cells[-1:], strict=True):
        source = "".join(cell["source"])
        if cell["cell_type"] != "code":
            own_code = own_code or OWN_CODE_HEADING in source
            continue
        statements = statements_of(source)
        is_checked_below = "".join(below["source"]).startswith("check(")  # as an exercise in C++ is
        invites = (
            own_code
            or is_checked_below
            or any({"check", "begin"} & statement.reads for statement in statements)
        )
        folded = cell["metadata"].get("jupyter", {}).get("source_hidden", False)
        yield Cell(cell["id"], source, statements, folded, invites)


class Shipped:
    def __init__(self, path: Path) -> None:
        self.path, self.cells = path, list(_read_cells(path))
        self.statements = [statement for cell in self.cells for statement in cell.statements]
        self._shared: set[str] = set()  # the variables that one cell takes from another
        for cell in self.cells:
            assigned = {name for statement in cell.statements for name in statement.assigns}
            for statement in () if cell.invites_edits else cell.statements:
                self._shared |= statement.reads - assigned | statement.reads_later
        self._shared &= {name for statement in self.statements for name in statement.assigns}

    def original_of(self, source: str, statements: Sequence[Statement], id: str | None) -> Cell | None:
        """The shipped cell that this one is, or is an edit of. JupyterLab tells a cell's id, Colab none."""
        if same := [cell for cell in self.cells if cell.has_code(statements)]:
            return same[0]
        if id is not None:
            return next((cell for cell in self.cells if cell.id == id), None)
        sources = {cell.source: cell for cell in self.cells}
        if similar := difflib.get_close_matches(source, sources, n=1, cutoff=0.7):
            return sources[similar[0]]
        return None

    def changes_in(self, statements: Sequence[Statement], original: Cell | None) -> list[Change]:
        if original is None:
            return list(self._changes_by_a_new_cell(statements))
        if original.folded:
            return []
        old, new = _active(original.statements), _active(statements)
        variables = frozenset(name for one in [*old, *new] if not one.is_definition for name in one.writes)
        changes = []
        for before, after in _pairs(old, new):
            sides = [side for side in (before, after) if side]
            names = frozenset(name for side in sides for name in side.writes)
            if not all(side.only_assigns for side in sides):  # a call or a block can change any of them
                names |= variables
            # A call that is added as the last line is there to be shown, as in `race.speedup("new")`.
            only_shows = before is None and after is statements[-1] and not after.writes
            changes.append(Change(names, before, after, original.invites_edits or only_shows))
        return changes

    def _changes_by_a_new_cell(self, statements: Sequence[Statement]) -> Iterator[Change]:
        """A cell of the learner's own changes the lesson where it writes to the lesson's variables."""
        shipped = set(_keys(self.statements))
        for statement in _active(statements):
            if statement.writes and statement.key not in shipped:
                replaced = (one for one in self.statements if statement.assigns & one.assigns & self._shared)
                yield Change(
                    statement.writes, next(replaced, None), statement, not statement.writes & self._shared
                )
