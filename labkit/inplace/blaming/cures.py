"""The edits that a patch can make. Each gives None if the syntax does not suit it.

Which are worth trying is for `choosing` to decide, and whether one cures for `proving`.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from labkit.core.frames import cell_name
from labkit.edits.documents import Document
from labkit.edits.splicing import Edit, spliced

_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.Mod: "%"}
_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return)
_ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.Constant)
_INNER_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# These take the same arguments without their underscore, and give the same values.
_TWINS = re.compile(
    r"(abs|add|addcdiv|addcmul|clamp(_m..)?|clip|div|exp|index_(add|copy|fill|put)|lerp|log|masked_fill"
    r"|masked_scatter|mul|nan_to_num|neg|pow|relu|scatter(_add)?|sigmoid|sqrt|sub|tanh|tri[lu])_"
)
_WITH_OUT = re.compile(r"abs|add|b?mm|clamp|div|exp|log|matmul|mul|neg|pow|sigmoid|sqrt|sub|tanh")
_NO_TENSORS = ("shape", "size", "dim", "ndim", "dtype", "device", "numel")

#: Does to the layers that exist already what an edit of their constructor's call would have done.
Rebuild = Callable[[list[nn.Module]], None]


class Cure(NamedTuple):
    what: str  # in words
    edits: tuple[Edit, ...]
    rebuild: Rebuild | None = None


def last_name(node: Any) -> str:
    """The `relu` of `F.relu`, or of `relu`."""
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _inside(node: Any) -> Any:
    """One step from `x[0].t()` towards its `x`. None at the end of such a chain."""
    if isinstance(node, ast.Call):
        return node.func
    return node.value if isinstance(node, ast.Subscript | ast.Attribute) else None


class Place(NamedTuple):
    """Where in the source an operator was called."""

    document: Document
    statement: Any
    node: Any  # the call or operation, or None if the statement itself acts, as `x += y` does

    @property
    def call(self) -> Any:
        return self.node if isinstance(self.node, ast.Call) else None

    @property
    def is_alone(self) -> bool:
        """Whether the statement is just this call, so that its result is dropped."""
        return isinstance(self.statement, ast.Expr) and self.statement.value is self.node

    @property
    def target(self) -> Any:
        """The expression that is written to, where the syntax tells."""
        if self.node is None:
            targets = getattr(self.statement, "targets", None) or [getattr(self.statement, "target", None)]
            return targets[0] if len(targets) == 1 else None
        if out := [keyword.value for keyword in getattr(self.call, "keywords", ()) if keyword.arg == "out"]:
            return out[0]
        method = getattr(getattr(self.call, "func", None), "attr", "")
        return self.call.func.value if method.endswith("_") and hasattr(Tensor, method) else None

    @property
    def variable(self) -> str:
        """The `x` of a write to `x[0]`."""
        node = self.target
        while _inside(node):
            node = _inside(node)
        return getattr(node, "id", "")

    def cure(self, what: str, *changes: tuple[int, int, str]) -> Cure:
        return Cure(what, tuple(Edit(self.document, *change) for change in changes))

    def before(self, node: ast.AST, text: str) -> tuple[int, int, str]:
        return self.document.span(node)[0], self.document.span(node)[0], text

    def after(self, node: ast.AST, text: str) -> tuple[int, int, str]:
        return self.document.span(node)[1], self.document.span(node)[1], text

    def line_above(self, what: str, line: str, opens_a_block: bool = False) -> Cure | None:
        """Only above a simple statement that has its lines to itself."""
        start, end = self.document.span(self.statement)
        indentation = self.document.between(start - self.statement.col_offset, start)
        shares_a_line = indentation.strip() or re.match(rb"[ \t]*;", self.document.data[end:])
        nested = any(isinstance(n, _INNER_SCOPES) for n in self.document.ancestors(self.node))
        if shares_a_line or nested or not isinstance(self.statement, _SIMPLE):
            return None
        deeper = ("\t" if "\t" in indentation else "    ") * opens_a_block
        return self.cure(
            what, self.before(self.statement, line + self.document.newline + indentation + deeper)
        )


def plain_assignment(place: Place) -> Cure | None:
    """`x += y` becomes `x = x + y`."""
    statement, document, name = place.statement, place.document, last_name(place.target)
    if (
        place.node
        or not isinstance(place.target, ast.Name)
        or type(getattr(statement, "op", 0)) not in _SIGNS
    ):
        return None
    (start, end), after_name = document.span(statement), document.span(place.target)[1]
    value = document.between(document.data.index(b"=", after_name) + 1, end).strip()
    in_brackets = document.span(statement.value)[1] < end
    value = value if in_brackets or isinstance(statement.value, _ATOMS) else f"({value})"
    return place.cure(
        "go out of place", (start, end, f"{name} = {name} {_SIGNS[type(statement.op)]} {value}")
    )


def without_underscore(place: Place) -> Cure | None:
    """`x.add_(y)` becomes `x.add(y)`, which a statement of its own assigns to `x`."""
    if not (
        place.call
        and place.target is _inside(place.call.func)
        and _TWINS.fullmatch(last_name(place.call.func))
    ):
        return None
    end = place.document.span(place.call.func)[1]
    if not place.is_alone:
        return place.cure("go out of place", (end - 1, end, ""))
    if not isinstance(place.target, ast.Name):
        return None
    return place.cure(
        "go out of place", (end - 1, end, ""), place.before(place.statement, f"{place.variable} = ")
    )


def without_out(place: Place) -> Cure | None:
    """`torch.abs(a, out=x)` becomes `x = torch.abs(a)`."""
    call, span = place.call, place.document.span
    if not (place.is_alone and call and call.args and _WITH_OUT.fullmatch(last_name(call.func))):
        return None
    previous, out = call.args[-1], call.keywords[0] if len(call.keywords) == 1 else None
    if not isinstance(place.target, ast.Name) or getattr(out, "value", None) is not place.target:
        return None
    if not re.fullmatch(r"\s*,\s*", place.document.between(span(previous)[1], span(out)[0])):
        return None
    assigned = place.before(place.statement, f"{place.variable} = ")
    return place.cure("drop `out=`", assigned, (span(previous)[1], span(out)[1], ""))


def clone_before(place: Place) -> Cure | None:
    return place.line_above("clone before the write", f"{place.variable} = {place.variable}.clone()")


def under_no_grad(place: Place) -> Cure | None:
    imports = [a for node in place.document.parents if isinstance(node, ast.Import) for a in node.names]
    if not cell_name(place.document.filename) and not any(
        a.name == "torch" and not a.asname for a in imports
    ):
        return None
    return place.line_above("update under `no_grad`", "with torch.no_grad():", opens_a_block=True)


def _flag_off(place: Place, flags: list[ast.expr]) -> Cure | None:
    flag = next((flag for flag in flags if isinstance(flag, ast.Constant) and flag.value is True), None)
    return place.cure("switch off `inplace=True`", (*place.document.span(flag), "False")) if flag else None


def _inplace_keywords(call: ast.Call) -> list[ast.expr]:
    return [keyword.value for keyword in call.keywords if keyword.arg == "inplace"]


def function_switched_off(place: Place) -> Cure | None:
    """`F.relu(x, inplace=True)`."""
    return _flag_off(place, _inplace_keywords(place.call))


def _scopes_around(document: Document, node: ast.AST, kind: Any) -> list[ast.AST]:
    return [outer for outer in document.ancestors(node) if isinstance(outer, kind)]


def _may_have_made(place: Place, call: ast.Call, layers: Sequence[nn.Module]) -> bool:
    """Whether `call` stands where the innermost of the running `layers` does: in a Sequential, or by name."""
    document, outer = place.document, place.document.parents[call]
    if isinstance(outer, ast.Call) and len(layers) > 1 and isinstance(layers[1], nn.Sequential):
        written = [(last_name(_inside(arg)), arg is call) for arg in outer.args]
        return written == [(type(child).__name__, child is layers[0]) for child in layers[1]]
    here, there = (_scopes_around(document, node, ast.ClassDef) for node in (place.call, call))
    named = isinstance(outer, ast.Assign) and ast.unparse(outer.targets[0]) == ast.unparse(place.call.func)
    return named and here == there


def layer_switched_off(place: Place, layers: Sequence[nn.Module]) -> Cure | None:
    """`nn.ReLU(inplace=True)`, where the layer is made."""
    document, name = place.document, type(layers[0]).__name__ if layers else ""
    if not layers or getattr(nn, name, None) is not type(layers[0]) or not vars(layers[0]).get("inplace"):
        return None
    calls = [n for n in document.parents if isinstance(n, ast.Call) and last_name(n.func) == name]
    calls = [call for call in calls if _may_have_made(place, call, layers)]
    here = _scopes_around(document, place.call, ast.FunctionDef)
    calls = [call for call in calls if _scopes_around(document, call, ast.FunctionDef) == here] or calls
    cure = _flag_off(place, _inplace_keywords(calls[0]) + calls[0].args[-1:]) if len(calls) == 1 else None
    if cure is None or not all(
        isinstance(a, ast.Constant) for a in (*calls[0].args, *(k.value for k in calls[0].keywords))
    ):
        return None
    text = spliced(document, cure.edits, document.span(calls[0]))
    arguments = text[len(document.between(*document.span(calls[0].func))) :]
    return cure._replace(rebuild=functools.partial(_build_again, arguments, layers))


def _build_again(arguments: str, running: Sequence[nn.Module], modules: list[nn.Module]) -> None:
    """The edited call makes the layer anew for every parent like its own, since one line made them all."""
    if len(running) < 2:
        return
    layer, parent = running[:2]
    places = [name for name, child in parent.named_children() if child is layer]
    kinds = list(map(type, parent.children()))
    for other in modules:
        if type(other) is type(parent) and list(map(type, other.children())) == kinds:
            for old in (child for name, child in other.named_children() if name in places):
                new = eval(f"kind{arguments}", {"kind": type(layer)})
                vars(old).update({name: vars(new)[name] for name in type(layer).__constants__})  # type: ignore[attr-defined]


def no_grad_for_inference_mode(place: Place) -> Cure | None:
    around = [place.statement, *place.document.ancestors(place.statement)]
    calls = [item.context_expr for node in around if isinstance(node, ast.With) for item in node.items]
    calls = [c for c in calls if isinstance(c, ast.Call) and ast.unparse(c) == "torch.inference_mode()"]
    what = "use `no_grad` in place of `inference_mode`"
    return place.cure(what, (*place.document.span(calls[0]), "torch.no_grad()")) if calls else None


def clone_of_the_argument(place: Place, names: frozenset[str]) -> Cure | None:
    """For a callee that writes to its argument, and whose source cannot be edited."""
    given = [arg for arg in place.call.args if isinstance(arg, ast.Name) and arg.id in names]
    what = "pass a clone to the call that writes"
    return place.cure(what, place.after(given[0], ".clone()")) if len(given) == 1 else None


def _operands(place: Place) -> list[Any]:
    if call := place.call:
        receiver = [call.func.value] if isinstance(call.func, ast.Attribute) else []
        return [*receiver, *call.args, *(keyword.value for keyword in call.keywords)]
    if isinstance(place.node, ast.BinOp):
        return [place.node.left, place.node.right]
    return [place.statement.value] if not place.node and isinstance(place.statement, ast.AugAssign) else []


def clone_of_the_operand(place: Place, names: frozenset[str], slices_only: bool = False) -> Cure | None:
    """`x[t] * w` becomes `x[t].clone() * w`, if `x` is among the `names`."""
    found: list[ast.AST] = []
    for operand in _operands(place):
        part = None if operand is place.target else operand
        while part and ast.unparse(part) not in names:
            part = None if last_name(part) in _NO_TENSORS or last_name(part).endswith("_") else _inside(part)
        while part and part is not operand and isinstance(place.document.parents[part], ast.Subscript):
            part = place.document.parents[part]
        found += filter(None, [part])
    are_slices = all(isinstance(part, ast.Subscript) for part in found)
    if not found or (slices_only and not are_slices):
        return None
    what = "clone the slice that is read" if are_slices else "clone the tensor where it is saved"
    return place.cure(what, *(place.after(part, ".clone()") for part in found))


def clone_of_the_result(place: Place, names: frozenset[str], until: int) -> Cure | None:
    """`y = x.sigmoid()` gets a `.clone()`, if `y` is among the `names` and keeps its value `until` a line."""
    statement = place.statement
    if not (place.call and isinstance(statement, ast.Assign) and statement.value is place.call):
        return None
    name, lines = ast.unparse(statement.targets[0]), range(statement.lineno, until)
    stores = [n for n in place.document.parents if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    if name not in names or sum(n.id == name and n.lineno in lines for n in stores) != 1:
        return None
    return place.cure("clone the result that is saved", place.after(place.call, ".clone()"))
