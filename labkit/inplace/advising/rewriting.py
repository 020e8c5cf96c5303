"""Turns chosen expressions into their in-place form, and leaves every other byte of the source alone."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from labkit.edits.documents import Document
from labkit.edits.splicing import Edit, spliced

_PRIMARY = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)


@dataclass(frozen=True)
class Rewrite:
    """How to write one expression in place.

    call:   `target.method(*rest)`, as for `a + b` and `torch.add(a, b)`
    suffix: an underscore after the method's name
    flag:   `inplace=True`
    """

    style: Literal["call", "suffix", "flag"]
    target: ast.expr
    method: str = ""
    rest: tuple[ast.expr | ast.keyword, ...] = ()


class _Writer:
    def __init__(self, document: Document, rewrites: Mapping[ast.AST, Rewrite]) -> None:
        self.document, self.rewrites = document, rewrites
        self.edits: list[Edit] = []
        self._new: dict[ast.AST, str] = {}
        for node in sorted(rewrites, key=lambda node: document.span(node)[1] - document.span(node)[0]):
            self.edits.append(self.edit(node))  # its text holds those of the shorter ones inside it

    def edit(self, node: Any) -> Edit:
        (first, last), new = self.document.span(node), self._new.setdefault(node, self.rewritten(node))
        if self.has_spare_parentheses(node, new):
            first, last = first - 1, last + 1
        follows_a_word = re.match(rb"\w", self.document.data[first - 1 : first])  # as in `return-x`
        return Edit(self.document, first, last, " " * bool(follows_a_word) + new)

    def text(self, start: int, end: int) -> str:
        """The source from `start` to `end`, with the rewrites that lie inside it."""
        return spliced(self.document, self.edits, (start, end))

    def expression(self, node: ast.AST) -> str:
        return self._new[node] if node in self._new else self.text(*self.document.span(node))

    def has_spare_parentheses(self, node: ast.AST, new: str) -> bool:
        first, last = self.document.span(node)
        wrapped = self.document.data[first - 1 : first] + self.document.data[last : last + 1] == b"()"
        grouping = isinstance(self.document.parents[node], ast.BinOp | ast.UnaryOp | ast.Attribute)
        return wrapped and grouping and not re.search("[\r\n]", new)

    def part(self, node: ast.AST) -> str:
        text = self.expression(node)
        return f"({text})" if isinstance(node, ast.Yield | ast.YieldFrom) else text

    def line_break(self, node: Any, kept: Sequence[ast.AST]) -> str:
        """Keeps the comments that stood between the operands, or else a line break if there was one."""
        start, end = self.document.span(node)
        edges = [start, *(edge for span in sorted(map(self.document.span, kept)) for edge in span), end]
        gaps = "".join(self.document.between(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True))
        comments = re.findall(r"#[^\r\n]*", gaps)
        if not comments and ("\n" not in gaps or len(kept) == 1):
            return ""
        line = self.document.between(start - node.col_offset, start)
        indent = line[: len(line) - len(line.lstrip())] + "    "
        return "".join(
            f"{comment and '  '}{comment}{self.document.newline}{indent}" for comment in comments or [""]
        )

    def rewritten(self, node: Any) -> str:
        rewrite, span = self.rewrites[node], self.document.span
        start, end = span(node)
        if rewrite.style == "suffix":
            name_end = span(node.func)[1]
            return f"{self.text(start, name_end)}_{self.text(name_end, end)}"
        if rewrite.style == "flag":
            arguments = [*node.args, *(k for k in node.keywords if k.arg != "inplace")]
            inside = ", ".join([*map(self.part, arguments), "inplace=True"])
            return f"{ast.unparse(node.func)}({self.line_break(node, arguments)}{inside})"
        receiver = self.expression(rewrite.target)
        is_primary = isinstance(rewrite.target, _PRIMARY) or rewrite.target in self.rewrites
        if not is_primary or not _stands_alone(receiver):
            receiver = f"({receiver})"
        inside = ", ".join(map(self.part, rewrite.rest))
        return (
            f"{receiver}.{rewrite.method}({self.line_break(node, [rewrite.target, *rewrite.rest])}{inside})"
        )


def _stands_alone(expression: str) -> bool:
    """False for an expression whose line breaks need parentheses around them."""
    try:
        ast.parse(expression, mode="eval")
    except SyntaxError:
        return False
    return True


def edits_for(document: Document, rewrites: Mapping[ast.AST, Rewrite]) -> list[Edit]:
    return _Writer(document, rewrites).edits


def one_line(document: Document, node: ast.AST, rewrite: Rewrite | None = None) -> str:
    """An expression for display, with `rewrite` applied."""
    text = _Writer(document, {node: rewrite} if rewrite else {}).expression(node)
    return ast.unparse(ast.parse(f"({text})", mode="eval")) if re.search("[\r\n]", text) else text
