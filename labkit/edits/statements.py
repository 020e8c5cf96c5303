"""Edits to whole statements, which keep the comments, the indentation and the line ends around them."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Sequence

from labkit.edits.documents import Document
from labkit.edits.splicing import Edit

SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)


class CannotEdit(Exception):
    """Its message says why, in words that can follow "Skipped: "."""


def place_of(document: Document, node: ast.stmt | ast.expr) -> str:
    return f"{os.path.basename(document.filename)}:{node.lineno}"


def statement_around(document: Document, node: ast.AST) -> ast.stmt:
    return next(each for each in (node, *document.ancestors(node)) if isinstance(each, ast.stmt))


def block_of(document: Document, statement: ast.stmt) -> list[ast.stmt]:
    fields = (value for _, value in ast.iter_fields(document.parents[statement]))
    return next(value for value in fields if isinstance(value, list) and statement in value)


def _first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))


def _end(document: Document, statement: ast.stmt) -> int:
    """Where the line after it starts."""
    return document.start_of_line((statement.end_lineno or statement.lineno) + 1)


def indent_of(document: Document, statement: ast.stmt) -> str:
    """For a statement that has its lines to itself."""
    start, end = document.span(statement)
    before = document.between(document.start_of_line(statement.lineno), start)
    after = document.between(end, _end(document, statement)).strip("; \t\r\n")
    if before.strip() or after and not after.startswith("#"):
        raise CannotEdit(f"{place_of(document, statement)} holds several statements. Give each its own line")
    return before


def _one_level(document: Document) -> str:
    """The file's own way to indent."""
    first = re.search(r":[ \t]*\r?\n([ \t]+)\S", document.text)
    return "\t" if first and "\t" in first[1] else "  " if first and len(first[1]) == 2 else "    "


def _as_lines(document: Document, indent: str, lines: Sequence[str]) -> str:
    """`lines` are indented by four spaces a level."""

    def in_style(line: str) -> str:
        return re.sub(r"^( {4})+", lambda spaces: _one_level(document) * (len(spaces[0]) // 4), line)

    return "".join(f"{indent}{in_style(line)}{document.newline}" for line in lines)


def inserted_before(document: Document, statement: ast.stmt, lines: Sequence[str]) -> Edit:
    """Above any comment that introduces the statement."""
    indent, lineno = indent_of(document, statement), _first_line(statement)
    block = block_of(document, statement)
    earlier = [each.end_lineno or 0 for each in block[: block.index(statement)]]
    while earlier and lineno - 1 > earlier[-1] and document.line(lineno - 1).lstrip().startswith("#"):
        lineno -= 1
    start = document.start_of_line(lineno)
    return Edit(document, start, start, _as_lines(document, indent, lines))


def imported(document: Document, statement: ast.stmt, lines: Sequence[str]) -> list[Edit]:
    """Import lines, after the last import that has run when `statement` does."""
    body = document.tree.body
    outermost = next(each for each in (statement, *document.ancestors(statement)) if each in body)
    imports = [
        each for each in body[: body.index(outermost)] if isinstance(each, ast.Import | ast.ImportFrom)
    ]
    if not imports:
        return [inserted_before(document, outermost, [line]) for line in lines]
    start = _end(document, imports[-1])
    return [Edit(document, start, start, _as_lines(document, "", [line])) for line in lines]


def _require_no_long_string(document: Document, statements: Sequence[ast.stmt]) -> None:
    for node in (node for statement in statements for node in ast.walk(statement)):
        if not isinstance(node, ast.Constant | ast.JoinedStr) or node.end_lineno == node.lineno:
            continue
        if re.search(r"'''|\"\"\"|\\\r?\n", document.between(*document.span(node))):
            raise CannotEdit(f"indenting {place_of(document, node)} would change a string")


def put_under(document: Document, statements: Sequence[ast.stmt], context: str) -> Edit:
    """Neighbouring statements, moved into a new `with` block."""
    indent, _ = indent_of(document, statements[0]), indent_of(document, statements[-1])
    _require_no_long_string(document, statements)
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Yield | ast.YieldFrom | ast.Await):
            raise CannotEdit(f"{place_of(document, node)} yields, so a `with` block would reach its caller")
    start, end = document.start_of_line(_first_line(statements[0])), _end(document, statements[-1])
    body = re.sub(rf"(?m)^{indent}(?=[ \t]*\S)", indent + _one_level(document), document.between(start, end))
    return Edit(document, start, end, f"{indent}with {context}:{document.newline}{body}")


def removed(document: Document, statement: ast.stmt) -> Edit:
    """A comment on its line stays. A statement that is all of its block leaves a `pass`."""
    indent, (start, end) = indent_of(document, statement), document.span(statement)
    if len(block_of(document, statement)) == 1:
        return Edit(document, start, end, "pass")
    _, mark, comment = document.between(end, _end(document, statement)).partition("#")
    kept = f"{indent}{mark}{comment}" if mark else ""
    return Edit(document, document.start_of_line(statement.lineno), _end(document, statement), kept)
