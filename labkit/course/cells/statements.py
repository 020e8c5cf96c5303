"""What each top-level statement of a cell assigns, overwrites and reads. Nothing here runs the cell."""

from __future__ import annotations

import ast
import copy
import re
import symtable
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

from IPython.core.inputtransformer2 import TransformerManager

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# Arguments that say how long to measure, or what to call the result. They do not change the experiment.
SETTINGS = {"budget_s", "precision", "progress", "title"}
SHOWING = {"display", "plot", "print"}
# Methods that change their object. So do PyTorch's in-place methods, whose names end in an underscore.
CHANGING_METHOD = re.compile(
    r"[^_]\w*_|append|clear|extend|insert|pop|remove|update|eval|train|load_state_dict"
)
_CPP = re.compile(r"\s*%%cpp\b(.*)")


@dataclass(frozen=True)
class Statement:
    key: str  # the same for statements that differ only in layout, comments and SETTINGS
    text: str = field(compare=False)
    lines: range
    node: ast.stmt = field(compare=False)
    assigns: frozenset[str]
    overwrites: frozenset[str]  # as in `x += 1`, `x.mul_(2)` and `sums["new"] = f`
    reads: frozenset[str]
    reads_later: frozenset[str]  # by the functions that it defines, when they are called

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, DEFINITIONS)

    @property
    def writes(self) -> frozenset[str]:
        return self.assigns | self.overwrites

    @property
    def only_assigns(self) -> bool:
        """Whether the names that it writes are all that it changes, as far as reading it can tell."""
        return self.is_definition or isinstance(self.node, ast.Assign | ast.AnnAssign) and not self.overwrites

    @property
    def shows(self) -> set[str]:
        """The variables that it shows whole, as `race` and `display(plot(race))` do."""
        calls = [node for node in _runs_now(self.node) if isinstance(node, ast.Call)]
        values = [arg for call in calls if getattr(call.func, "id", None) in SHOWING for arg in call.args]
        values += [self.node.value] if isinstance(self.node, ast.Expr) else []
        return {value.id for value in values if isinstance(value, ast.Name)}

    @property
    def is_idle(self) -> bool:
        """Whether it only imports or shows something, which leaves an experiment as it was."""
        return not self.overwrites and _is_idle(self.node)


def _is_idle(node: ast.stmt) -> bool:
    if isinstance(node, ast.For | ast.If):
        return all(map(_is_idle, node.body + node.orelse))
    if isinstance(node, ast.Expr):
        return not isinstance(node.value, ast.Call) or getattr(node.value.func, "id", None) in SHOWING
    return isinstance(node, ast.Import | ast.ImportFrom | ast.Pass)


class _AsGenerators(ast.NodeTransformer):
    """From Python 3.12 on, `symtable` takes the `w` of `[w for w in ws]` for a variable of the cell."""

    def visit(self, node: ast.AST) -> ast.AST:
        node = self.generic_visit(node)
        if isinstance(node, ast.DictComp):
            return ast.GeneratorExp(ast.Tuple([node.key, node.value], ast.Load()), node.generators)
        if isinstance(node, ast.ListComp | ast.SetComp):
            return ast.GeneratorExp(node.elt, node.generators)
        return node


def variables_of(source: str) -> tuple[set[str], set[str]]:
    """The global names that some code assigns, and those that it reads."""
    tree = _AsGenerators().visit(ast.parse(source))
    scope = symtable.symtable(ast.unparse(tree), "cell", "exec")
    assigned = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_assigned()} - {"_"}
    scopes, global_names = [scope], set()
    for inner in scopes:
        scopes += inner.get_children()
        global_names |= {s.get_name() for s in inner.get_symbols() if inner is scope or s.is_global()}
    loaded = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
    return assigned, loaded & global_names


def _runs_now(node: ast.AST) -> Iterator[ast.AST]:
    """The node and its parts, less the functions that it defines."""
    if not isinstance(node, (*DEFINITIONS, ast.Lambda)):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _runs_now(child)


def _owner(node: ast.AST) -> str | None:
    """The `model` of `model.layers[0].weight`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _overwritten(statement: ast.stmt) -> Iterator[str | None]:
    for node in _runs_now(statement):
        if isinstance(node, ast.AugAssign):
            yield _owner(node.target)
        elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            yield _owner(node)
        elif isinstance(node, ast.Call) and CHANGING_METHOD.fullmatch(getattr(node.func, "attr", "")):
            yield _owner(node.func)


def _key(statement: ast.stmt) -> str:
    plain = copy.deepcopy(statement)
    for node in ast.walk(plain):
        if isinstance(node, ast.Call):
            node.keywords = [keyword for keyword in node.keywords if keyword.arg not in SETTINGS]
        elif isinstance(node, DEFINITIONS) and ast.get_docstring(node) is not None:
            del node.body[0]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and _CPP.match(node.value):
            node.value = " ".join(re.findall(r"\w+|\S", re.sub("//.*", "", node.value)))
    return ast.dump(plain)


def _one_name_each(statement: ast.stmt) -> list[ast.stmt]:
    """`STEPS, TARGET = 200, 0.2` as two statements, so that an edit of one leaves the other as shipped."""
    match statement:
        case ast.Assign([ast.Tuple(names)], ast.Tuple(values)) if len(names) == len(values):
            if all(isinstance(value, ast.Constant) for value in values):
                parts = (ast.Assign([name], value) for name, value in zip(names, values, strict=True))
                return [ast.copy_location(part, statement) for part in parts]
    return [statement]


def _statement(node: ast.stmt, source: list[str]) -> Statement:
    first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
    lines = range(first, (node.end_lineno or first) + 1)
    assigns, reads = variables_of(ast.unparse(node))
    overwrites = {name for name in _overwritten(node) if name in assigns | reads}
    if isinstance(node, ast.AugAssign):
        assigns -= overwrites
    elif not isinstance(node, ast.Assign):  # a block usually reads what it has just assigned
        reads -= assigns
    if "run_line_magic('time" in ast.unparse(node):  # %time and %timeit
        reads.add("time")
    functions = [part for part in ast.walk(node) if isinstance(part, (*DEFINITIONS, ast.Lambda))]
    named_inside = {n.id for part in functions for n in ast.walk(part) if isinstance(n, ast.Name)}
    return Statement(
        _key(node),
        "\n".join(source[lines.start - 1 : lines.stop - 1]),
        lines,
        node,
        frozenset(assigns),
        frozenset(overwrites - assigns),
        frozenset(reads),
        frozenset(reads & named_inside),
    )


def _as_python(cell: str) -> str:
    """A cell magic reads as a block: `%%blame report` runs the lines under it, and assigns `report`.

    `%%cpp scale` reads as the assignment of the cell's text to `scale`.
    """
    if magic := _CPP.match(cell):
        names = "".join(f"{word} = " for word in magic[1].split() if word.isidentifier())
        return f"{names}r'''{cell}\n'''"
    if magic := re.match(r"\s*%%(blame|diagnose|time|timeit)\b *(\w*).*\n", cell):
        body = textwrap.indent(_as_python(cell[magic.end() :]), "    ")
        return f"with {magic[1]}{f' as {magic[2]}' if magic[2] else ''}:\n{body}"
    return TransformerManager().transform_cell(cell)


def statements_of(cell: str) -> list[Statement]:
    """Empty for a cell that cannot be parsed. The shell reports that, or may well run a very deep one."""
    try:
        source = _as_python(cell)
        nodes = [part for node in ast.parse(source).body for part in _one_name_each(node)]
        return [_statement(node, source.split("\n")) for node in nodes]
    except (SyntaxError, ValueError, RecursionError):
        return []
