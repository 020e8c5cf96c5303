"""Questions to the user's source code. It is read as a syntax tree, so comments never count."""

from __future__ import annotations

import ast
import functools
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator

from labkit.core.frames import Line, Location

_STATEMENT_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_LOOPS = (*_STATEMENT_LOOPS, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)
_ADDING = ("append", "appendleft", "extend", "add", "update", "insert", "put")
# The running program asks some of these questions at every turn of a loop.
_REMEMBERED: tuple[str, ...] = (
    "_tree",
    "_lines",
    "_around",
    "loop_around",
    "heads_an_outer_loop",
    "mentions",
)
_REMEMBERED += ("has_no_model", "is_in_the_last_loop")


class Sources:
    """`read(filename)` gives the text of a file or a cell, or None if there is none."""

    def __init__(self, read: Callable[[str], str | None]) -> None:
        self._read = read
        vars(self).update({name: functools.cache(getattr(self, name)) for name in _REMEMBERED})

    def _tree(self, filename: str) -> ast.Module:
        # A cell's source can hold magics, which are no Python.
        text = re.sub(r"(?m)^(\s*)[%!].*", r"\1pass", original := self._read(filename) or "")
        for candidate in (original, text):
            try:
                with warnings.catch_warnings(action="ignore"):  # Python has given them once already
                    return ast.parse(candidate)
            except (SyntaxError, ValueError):
                continue
        return ast.Module([], [])

    def _around(self, line: Line) -> list[ast.AST]:
        """The innermost function or module around the line, and then all in it that spans the line."""
        found: list[ast.AST] = []
        pending: list[ast.AST] = [self._tree(line.filename)]
        while pending:
            node = pending.pop()
            if (
                getattr(node, "lineno", 0)
                <= line.lineno
                <= (getattr(node, "end_lineno", None) or sys.maxsize)
            ):
                found = [node] if isinstance(node, _SCOPES) else [*found, node]
                pending += ast.iter_child_nodes(node)
        return found

    def _loops(self, line: Line) -> list[ast.AST]:
        return [node for node in self._around(line) if isinstance(node, _LOOPS)]

    def loop_around(self, line: Line) -> ast.AST | None:
        """The innermost loop or comprehension of its own function that the line is in."""
        return next(reversed(self._loops(line)), None)

    def heads_an_outer_loop(self, line: Line) -> bool:
        """`while True:` jumps straight to its first statement, so that line counts too."""
        outer = next(iter(self._loops(line)), None)
        if not isinstance(outer, _STATEMENT_LOOPS):
            return False
        first = outer.body[0]
        jumps_to_body = isinstance(outer, ast.While) and not isinstance(first, _STATEMENT_LOOPS)
        return line.lineno == outer.lineno or (jumps_to_body and line.lineno == first.lineno)

    def in_training_loop(self, lines: list[Line]) -> bool:
        """Whether one of these nested calls, innermost first, is in a loop with a backward pass."""

        def has_backward(node: ast.AST) -> bool:
            return any(getattr(inner, "attr", "") == "backward" for inner in ast.walk(node))

        called_has_one = False
        for line in lines:
            if any(called_has_one or has_backward(loop) for loop in self._loops(line)):
                return True
            called_has_one |= any(map(has_backward, self._around(line)[:1]))
        return False

    def names_on(self, line: Line) -> set[str]:
        """The functions, attributes and variables that the line mentions, and "@" for a matrix product."""
        nodes = [node for node in self._around(line) if getattr(node, "lineno", 0) == line.lineno]
        names = {getattr(node, "id", "") or getattr(node, "attr", "") for node in nodes}
        return names | {"@" for node in nodes if isinstance(getattr(node, "op", None), ast.MatMult)}

    def _nodes(self, files: Iterable[str]) -> Iterator[tuple[Line, ast.AST]]:
        for filename in files:
            placed = [node for node in ast.walk(self._tree(filename)) if hasattr(node, "lineno")]
            placed.sort(key=lambda node: vars(node)["lineno"])
            yield from ((Line(filename, vars(node)["lineno"]), node) for node in placed)

    def lines_matching(self, files: Iterable[str], pattern: str) -> list[Line]:
        """The lines with a call, an attribute or a keyword argument whose whole code matches."""
        kinds = (ast.Call, ast.Attribute, ast.keyword)
        found = [
            line
            for line, n in self._nodes(files)
            if isinstance(n, kinds) and re.fullmatch(pattern, ast.unparse(n))
        ]
        return list(dict.fromkeys(found))

    def lines_adding_to(self, files: Iterable[str], variable: str) -> list[Line]:
        """The lines that append to the variable, assign an item of it, or assign it from itself."""

        def names(node: ast.AST) -> bool:
            while isinstance(node, ast.Subscript | ast.Call):
                node = (
                    node.value if isinstance(node, ast.Subscript) else getattr(node.func, "value", ast.Pass())
                )
            return variable == (getattr(node, "id", None) or getattr(node, "attr", None))

        def adds(node: ast.AST) -> bool:
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
                return node.func.attr in _ADDING and names(node.func.value)
            if isinstance(node, ast.Assign):
                targets = [part for target in node.targets for part in _parts(target) if names(part)]
                return any(
                    isinstance(t, ast.Subscript) or any(map(names, ast.walk(node.value))) for t in targets
                )
            return isinstance(node, ast.AugAssign) and names(node.target)

        def starts_afresh(line: Line) -> bool:
            """As `loss = f(x)` does before `loss = loss + penalty`, in the same loop or function."""
            scope = self.loop_around(line) or self._around(line)[0]
            assignments = [
                node for node in ast.walk(scope) if isinstance(node, ast.Assign) and not adds(node)
            ]
            return any(
                names(part) for node in assignments for target in node.targets for part in _parts(target)
            )

        return [line for line, node in self._nodes(files) if adds(node) and not starts_afresh(line)]

    def mentions(self, filename: str, word: str) -> bool:
        """Whether the file has a name, an attribute or an import with this word in it."""
        fields = ("id", "attr", "module")
        return any(
            word in (getattr(n, f, None) or "") for n in ast.walk(self._tree(filename)) for f in fields
        )

    def locate(self, line: Line) -> Location:
        lines = self._lines(line.filename)
        return Location(*line, lines[line.lineno - 1].strip() if 0 < line.lineno <= len(lines) else "")

    def _lines(self, filename: str) -> list[str]:
        return (self._read(filename) or "").split("\n")

    def called_at(self, filename: str, span: tuple[int, int, int, int]) -> str:
        """The function that the call at this span names, as in "np.random.choice". "" if it is no call."""
        for node in reversed(self._around(Line(filename, span[2]))):
            # Python gives a method call that is spread over several lines the start of its last part.
            if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == span[2:]:
                name = ast.unparse(node.func)
                return name if re.fullmatch(r"[\w.]+", name) else getattr(node.func, "attr", "")
        return ""

    def has_no_model(self, filename: str) -> bool:
        """Whether the file has no sign of one, and imports nothing that could hold one."""
        nodes = list(ast.walk(self._tree(filename)))
        imported = {alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names}
        imported |= {n.module or "" for n in nodes if isinstance(n, ast.ImportFrom)}
        foreign = {name.partition(".")[0] for name in imported} - {"torch", "numpy", *sys.stdlib_module_names}
        words = {getattr(n, "id", None) or getattr(n, "attr", None) for n in nodes}
        return not (foreign or words & {"nn", "optim", "backward", "grad"})

    def is_in_the_last_loop(self, line: Line) -> bool:
        end = getattr(self._loops(line)[0], "end_lineno", 0)
        nodes = ast.walk(self._tree(line.filename))
        return not any(isinstance(node, _STATEMENT_LOOPS) and node.lineno > end for node in nodes)


def is_recurrence(loop: ast.AST) -> bool:
    """Whether each turn computes with the result of the turn before, as `h = cell(x, h)` does.

    A running sum, as in `total = total + f(x)`, is none: its turns could be done at once.
    """
    if not isinstance(loop, _STATEMENT_LOOPS):
        return False
    statements = [n for part in loop.body for n in ast.walk(part) if isinstance(n, ast.Assign)]
    assigned = {ast.unparse(name) for s in statements for t in s.targets for name in _parts(t)}
    fresh = {ast.unparse(name) for name in _parts(getattr(loop, "target", ast.Tuple([])))}
    for statement in sorted(statements, key=lambda s: s.lineno):
        for node in ast.walk(statement.value):
            is_product = isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult)
            if is_product or isinstance(node, ast.Call):
                read = {ast.unparse(n) for n in ast.walk(node) if isinstance(n, ast.Name | ast.Attribute)}
                if read & (assigned - fresh):
                    return True
        fresh |= {ast.unparse(name) for target in statement.targets for name in _parts(target)}
    return False


def _parts(target: ast.AST) -> list[ast.AST]:
    return [p for item in target.elts for p in _parts(item)] if isinstance(target, ast.Tuple) else [target]
