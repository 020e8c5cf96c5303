"""The asserts of a folded cell are claims about the shipped code. After an edit, one may well be false."""

from __future__ import annotations

import ast

# Spelt out, since a notebook's variables are the learner's and hold no name of ours.
_CLAIM = "__import__('importlib').import_module('labkit.course.cells.current').claim()"


class MarkClaims(ast.NodeTransformer):
    """Puts each `assert` and each call of `assert_close` inside `with claim():`."""

    def visit_Assert(self, node: ast.stmt) -> ast.stmt:
        context = ast.parse(_CLAIM, mode="eval").body
        for part in ast.walk(context):
            ast.copy_location(part, node)
        return ast.copy_location(ast.With([ast.withitem(context)], [node]), node)

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        match node.value:
            case ast.Call(ast.Attribute(attr="assert_close")):
                return self.visit_Assert(node)
        return node
