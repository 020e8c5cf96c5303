"""A run in which chosen operands note their type."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Collection
from types import CodeType
from typing import Any

from labkit.edits.documents import Document

_PLACEHOLDER = "labkit: the census takes this constant's place"


class Census:
    """Notes the type of chosen operands every time they are evaluated.

    A trace sees a line only when it runs on tensors, on this thread, outside backward. The census sees the
    other times too. It also tells `k * x` from `x * k`, which reach torch as the same call.
    """

    def __init__(self) -> None:
        self._nodes: list[ast.AST] = []
        self.types: defaultdict[ast.AST, list[type]] = defaultdict(list)

    def see(self, index: int, value: Any) -> Any:
        self.types[self._nodes[index]].append(type(value))
        return value

    def instrument(self, document: Document, operands: Collection[ast.AST]) -> Document:
        tree = document.parse()
        twins = zip(ast.walk(tree), ast.walk(document.tree), strict=True)
        chosen = {twin: node for twin, node in twins if node in operands}
        nodes = self._nodes

        class Wrap(ast.NodeTransformer):
            def visit(self, node: Any) -> Any:
                self.generic_visit(node)
                if node not in chosen:
                    return node
                nodes.append(chosen[node])
                see = ast.Attribute(ast.Constant(_PLACEHOLDER), "see", ast.Load())
                return ast.copy_location(ast.Call(see, [ast.Constant(len(nodes) - 1), node], []), node)

        return document.with_code(self._bind(document.compile(ast.fix_missing_locations(Wrap().visit(tree)))))

    def _bind(self, constant: Any) -> Any:
        """As a constant, the census needs no name in the user's globals."""
        if isinstance(constant, CodeType):
            return constant.replace(co_consts=tuple(map(self._bind, constant.co_consts)))
        return self if isinstance(constant, str) and constant == _PLACEHOLDER else constant
