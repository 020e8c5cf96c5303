"""Whether a value may reach a backward pass, going by the source.

A trial sees only a program's first steps. A later step may train on a value that the first ones only logged.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from labkit.edits.arguments import last_name
from labkit.edits.documents import Document

_CUT_THE_GRAPH = {"item", "detach", "data", "tolist", "numpy", "argmax", "len", "int", "print"}
_DIFFERENTIATE = {"backward", "manual_backward", "grad"}
_COLLECT = {"append", "extend", "add", "update", "insert"}


def _read_in(node: ast.AST) -> Iterator[str]:
    """The variables and attributes whose graphs go into this expression."""
    if last_name(node) not in _CUT_THE_GRAPH or isinstance(node, ast.Name):
        if isinstance(node, ast.Name | ast.Attribute):
            yield last_name(node)
        for child in ast.iter_child_nodes(node):
            yield from _read_in(child)


def _holder(target: ast.AST) -> Iterator[str]:
    """`totals["loss"] = x` puts x into `totals`."""
    match target:
        case ast.Name(name) | ast.Attribute(_, name):
            yield name
        case ast.Subscript(inner) | ast.Starred(inner):
            yield from _holder(inner)
        case ast.Tuple(parts) | ast.List(parts):
            yield from (name for part in parts for name in _holder(part))


def _moves(document: Document, node: ast.AST) -> tuple[list[str], list[ast.expr]]:
    """The names that this node gives a value to, and the expressions that the value comes from."""
    targets: list[ast.AST]
    match node:
        case ast.Assign(assigned, value):
            targets, values = list(assigned), [value]
        case ast.AugAssign(target, _, value) | ast.NamedExpr(target, value) | ast.For(target, value):
            targets, values = [target], [value]
        case ast.AnnAssign(target, _, ast.expr() as value) | ast.comprehension(target, value):
            targets, values = [target], [value]
        case ast.Call(ast.Attribute(owner, method), arguments) if method in _COLLECT:
            targets, values = [owner], arguments
        case ast.Return(ast.expr() as value) | ast.Yield(ast.expr() as value):
            functions = (each for each in document.ancestors(node) if isinstance(each, ast.FunctionDef))
            return [function.name for function in functions][:1], [value]
        case _:
            return [], []
    return [name for target in targets for name in _holder(target)], values


def may_reach_backward(document: Document, statement: ast.stmt, documents: list[Document]) -> bool:
    """For what this statement assigns, collects or returns. A name stands for all that are spelt like it."""
    reached = {name for node in ast.walk(statement) for name in _moves(document, node)[0]}
    nodes = [(each, node) for each in documents for node in each.parents]
    moves = [
        (set(names), {name for value in values for name in _read_in(value)})
        for names, values in (_moves(*pair) for pair in nodes)
        if names
    ]
    functions = {node.name: node for _, node in nodes if isinstance(node, ast.FunctionDef)}
    for _, node in nodes:
        if isinstance(node, ast.Call) and (function := functions.get(last_name(node))):
            given = {name for argument in (*node.args, *node.keywords) for name in _read_in(argument)}
            moves.append(({parameter.arg for parameter in function.args.args} - {"self"}, given))
    while more := {name for names, sources in moves if sources & reached for name in names} - reached:
        reached |= more
    passes = (node for _, node in nodes if isinstance(node, ast.Call) and last_name(node) in _DIFFERENTIATE)
    # A framework runs the backward pass on what these return.
    return bool(reached & {"training_step", "compute_loss"}) or any(
        reached & set(_read_in(p)) for p in passes
    )
