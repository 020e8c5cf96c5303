"""Keeps a sentence from quoting code that did not run.

Lessons label their variants with code, as in `{"x += y": plus_equals}`, and sentences quote those labels.
Once the learner has edited `plus_equals`, the label no longer says what ran.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Sequence

from labkit.course.cells.shipped import Change
from labkit.course.cells.statements import Statement

QUOTE = re.compile(r"`([^`]+)`")


def _labels(statements: Iterable[Statement | None]) -> Iterator[tuple[str, ast.expr]]:
    """The keys of dictionaries that look like code, each with what it stands for."""
    for node in (node for one in statements if one for node in ast.walk(one.node)):
        for key, value in zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ():
            if isinstance(key, ast.Constant) and re.search(r"[-+*/@=(]", label := str(key.value)):
                yield label, value.body if isinstance(value, ast.Lambda) else value


def _sole_expression(statement: Statement | None) -> str | None:
    """What a function returns, if that is all that it does."""
    match statement and statement.node:
        case ast.FunctionDef(body=[ast.Return(ast.expr() as value)]):
            return ast.unparse(value)
    return None


def _names(node: ast.expr) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def new_labels(shipped: Sequence[Statement], changes: Sequence[Change]) -> dict[str, str]:
    """Each label that these edits have made untrue, with the words for what it stands for now."""
    found = {}
    for change in changes:
        if change.after and change.after.is_definition:
            (name,) = change.after.assigns
            old, new = _sole_expression(change.before), _sole_expression(change.after)
            for label, value in _labels(shipped):
                if name in _names(value):
                    found[label] = f"`{new}`" if new and label == old else f"your `{name}`"
        before = {label: ast.dump(value) for label, value in _labels([change.before])}
        for label, value in _labels([change.after]):
            if before.get(label, ast.dump(value)) != ast.dump(value):
                found[label] = f"`{ast.unparse(value)}`"
    return found


def _holds(statement: Statement | None, code: str) -> bool:
    return bool(statement and re.search(rf"(?<![\w'\"]){re.escape(code)}(?![\w'\"])", statement.text))


def as_it_ran(sentence: str, labels: dict[str, str], changes: Sequence[Change]) -> str:
    """The sentence with its labels replaced. One that is about a line which has gone is withheld."""
    for code in QUOTE.findall(sentence):
        was, still_is = (any(_holds(getattr(c, side), code) for c in changes) for side in ("before", "after"))
        if was and not still_is and code not in labels and not code.isidentifier():
            return "The lesson's sentence here is about code that you have changed, so it is left out."
    reworded = QUOTE.sub(lambda quote: labels.get(quote[1], quote[0]), sentence)
    return re.sub(r"(^|[.:] )your `", r"\1Your `", reworded)
