"""Edits to the arguments of a call."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from labkit.edits.documents import Document
from labkit.edits.splicing import Edit
from labkit.edits.statements import CannotEdit, place_of


def last_name(node: ast.AST) -> str:
    """ "workers" for `workers`, `args.workers` and `config["workers"]`. For a call, that of its function."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
        case ast.Call(function):
            return last_name(function)
    return ""


def _values_given_to(name: str, document: Document) -> Iterator[ast.AST]:
    """What each assignment, default value, dictionary and command-line option of this name holds."""
    for node in document.parents:
        match node:
            case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                if last_name(node) == name:
                    parent = document.parents[node]
                    is_plain = isinstance(parent, ast.Assign | ast.AnnAssign)
                    yield (is_plain and getattr(parent, "value", None)) or parent
            case ast.arguments(args=names, defaults=defaults):
                pairs = zip(reversed(names), reversed(defaults), strict=False)
                yield from (default for argument, default in pairs if argument.arg == name)
            case ast.Dict(keys, values):
                yield from (v for k, v in zip(keys, values, strict=True) if getattr(k, "value", None) == name)
            case ast.Call(args=flags, keywords=keywords) if last_name(node) == "add_argument":
                if name in (str(getattr(flag, "value", "")).lstrip("-").replace("-", "_") for flag in flags):
                    yield next((keyword.value for keyword in keywords if keyword.arg == "default"), node)


def replaced_value(document: Document, value: ast.expr, text: str, others: Sequence[Document]) -> Edit:
    """A value such as `args.workers` is changed where it is defined, so that the option goes on working."""
    if isinstance(value, ast.Constant):
        return Edit(document, *document.span(value), text)
    name = last_name(value) if not isinstance(value, ast.Call) else ""
    given = [
        (each, node) for each in others for node in _values_given_to(name, each) if last_name(node) != name
    ]
    if name and len(given) == 1 and isinstance(given[0][1], ast.Constant):
        return Edit(given[0][0], *given[0][0].span(given[0][1]), text)
    raise CannotEdit(
        f"`{ast.unparse(value):.60}` at {place_of(document, value)} is not set to a constant in one place"
    )


def _appended(document: Document, call: ast.Call, text: str) -> Edit:
    closing = document.span(call)[1] - 1
    given: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    if not given:
        return Edit(document, closing, closing, text)
    last = max(given, key=document.span)
    start, end = document.span(last)
    tail = re.sub(r"#.*", "", document.between(end, closing))
    before = document.between(document.start_of_line(last.lineno), start)
    if tail.strip() == "," and "\n" in tail and not before.strip():  # one argument on each line
        at = document.start_of_line((last.end_lineno or 0) + 1)
        return Edit(document, at, at, f"{before}{text},{document.newline}")
    if ")" in tail:  # the last argument is in brackets of its own
        return Edit(document, closing, closing, f"{'' if ',' in tail else ','} {text}")
    return Edit(document, end, end, f", {text}")


def with_keyword(
    document: Document, call: ast.Call, name: str, text: str, others: Sequence[Document]
) -> Edit:
    for keyword in call.keywords:
        if keyword.arg == name:
            return replaced_value(document, keyword.value, text, others)
    # A dictionary may hold the same keyword on another machine, and to pass it twice is an error.
    if spread := [keyword.value for keyword in call.keywords if keyword.arg is None]:
        if len(spread) > 1 or not last_name(spread[0]):
            raise CannotEdit(f"the call at {place_of(document, call)} takes its options from `**`")
        end = document.span(spread[0])[1]
        return Edit(document, end, end, f' | {{"{name}": {text}}}')
    return _appended(document, call, f"{name}={text}")
