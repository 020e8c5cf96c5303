"""A source file or notebook cell, and the way from its running bytecode back to its syntax."""

from __future__ import annotations

import ast
import copy
import dis
import functools
import io
import itertools
import os
import re
import tokenize
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from labkit.core.frames import read_source

_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def fingerprint(code: CodeType) -> tuple[Any, ...]:
    """Equal for two compilations of the same text.

    The bytecode itself is not: IPython compiles a cell one statement at a time, which changes how calls
    such as `torch.relu(x)` are loaded.
    """
    steps = tuple(
        (i.opname, repr(i.argval), i.positions and (i.positions.end_lineno, i.positions.end_col_offset))
        for i in dis.get_instructions(code)
        if i.opname.startswith(("BINARY_", "UNARY_", "COMPARE_", "LOAD_FAST", "STORE_", "LOAD_DEREF"))
    )
    constants = tuple(c.co_name if isinstance(c, CodeType) else _stable(c) for c in code.co_consts)
    return code.co_qualname, code.co_firstlineno, code.co_names, code.co_freevars, constants, steps


def _stable(constant: Any) -> Any:
    return constant if isinstance(constant, frozenset) else repr(constant)


def _exact_text(filename: str) -> str | None:
    """Unlike `read_source`, this keeps a file's line endings, so that only the edits differ."""
    if not os.path.isfile(filename):
        return read_source(filename)
    with open(filename, "rb") as file:
        raw = file.read()
    return raw.decode(tokenize.detect_encoding(io.BytesIO(raw).readline)[0])


class Document:
    def __init__(self, filename: str, text: str) -> None:
        self.filename, self.text = filename, text
        self.data = text.encode()  # Python counts columns in UTF-8 bytes
        self.newline = "\r\n" if "\r\n" in text else "\n"
        self._line_starts = [0, *(m.end() for m in re.finditer(rb"\r\n|\r|\n", self.data))]
        self.tree = self.parse()
        self.codes = list(nested_code(self.compile(self.tree)))
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        self._by_end: dict[tuple[int | None, int | None], list[ast.expr]] = {}
        for node in self.parents:
            if isinstance(node, _OPERATIONS):
                self._by_end.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
        self.index_of = functools.cache(self._index_of)

    @classmethod
    def load(cls, filename: str) -> Document | None:
        try:
            text = _exact_text(filename)
            return cls(filename, text) if text else None
        except (OSError, SyntaxError, ValueError):
            return None

    def _build(self, source: Any, flags: int = 0) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the user saw these when the code was first compiled
            flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            return compile(source, self.filename, "exec", flags, dont_inherit=True)

    def parse(self) -> ast.Module:
        return self._build(self.text, ast.PyCF_ONLY_AST)

    def compile(self, source: str | ast.Module) -> CodeType:
        return self._build(source)

    def with_code(self, code: CodeType) -> Document:
        """The same text, for which `code` runs instead. It must hold the same functions."""
        twin = copy.copy(self)
        twin.codes = list(nested_code(code))
        return twin

    def _index_of(self, code: CodeType) -> int | None:
        """The place of a running function in `codes`. None if the text has changed since it was defined."""
        place, wanted = (code.co_qualname, code.co_firstlineno), fingerprint(code)
        matches = [
            index
            for index, ours in enumerate(self.codes)
            if (ours.co_qualname, ours.co_firstlineno) == place and fingerprint(ours) == wanted
        ]
        return matches[0] if len(matches) == 1 else None

    def node_at(self, code: CodeType, offset: int) -> ast.expr | None:
        """The expression that the instruction at `offset` evaluates."""
        line, end_line, column, end_column = position(code, offset)
        while dis.opname[code.co_code[offset]] == "CACHE":
            offset -= 2
        opname = dis.opname[code.co_code[offset]]
        calling = "CALL" in opname and "INTRINSIC" not in opname
        for node in self._by_end.get((end_line, end_column), ()):
            # A method call in a chain over several lines is reported from the method's name on.
            if calling if isinstance(node, ast.Call) else (node.lineno, node.col_offset) == (line, column):
                return node
        return None

    def statement_at(self, code: CodeType, offset: int) -> ast.stmt | None:
        """The innermost statement that the instruction at `offset` belongs to."""
        _, line, _, column = position(code, offset)
        end = (line or 0, column or 0)
        statements = [node for node in self.parents if isinstance(node, ast.stmt)]  # outer ones come first
        around = [s for s in statements if (s.lineno, s.col_offset) < end <= (s.end_lineno, s.end_col_offset)]
        return around[-1] if around else None

    def span(self, node: Any) -> tuple[int, int]:
        starts = self._line_starts
        return starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset

    def start_of_line(self, lineno: int) -> int:
        return self._line_starts[lineno - 1] if lineno <= len(self._line_starts) else len(self.data)

    def line(self, lineno: int) -> str:
        return self.between(self.start_of_line(lineno), self.start_of_line(lineno + 1))

    def between(self, start: int, end: int) -> str:
        return self.data[start:end].decode()

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node


def position(code: CodeType, offset: int) -> tuple[int | None, ...]:
    return next(itertools.islice(code.co_positions(), offset // 2, None))
