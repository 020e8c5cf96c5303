"""One pointwise expression in the source, all its runs, and the ways it could be written in place."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from labkit.core.frames import Location, locate
from labkit.edits.documents import Document
from labkit.inplace.advising import operators
from labkit.inplace.advising.records import Hazard, Operand, Run
from labkit.inplace.advising.results import Edit, Obstacle, Refusal
from labkit.inplace.advising.rewriting import Rewrite, one_line
from labkit.inplace.advising.rules import hazard

_SYMBOLS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "pow",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
    ast.USub: "neg",
    ast.Invert: "bitwise_not",
}
_UNSEEN = "the line also ran where the trace cannot check it: on plain numbers, in backward or on a thread"


@dataclass
class Option:
    """Overwriting `target`, which is argument number `index` at run time."""

    target: ast.expr
    index: int
    rewrite: Rewrite | Hazard


def _dotted(node: ast.AST) -> list[str] | None:
    """["a", "b"] for `a.b`, and None for anything but a dotted name."""
    if isinstance(node, ast.Attribute) and (head := _dotted(node.value)):
        return [*head, node.attr]
    return [node.id] if isinstance(node, ast.Name) else None


@dataclass(eq=False)
class Expression:
    document: Document
    node: Any
    runs: list[Run] = field(default_factory=list)

    @property
    def location(self) -> Location:
        return locate(self.document.filename, self.node.lineno)

    @property
    def is_method_call(self) -> bool:
        call = isinstance(self.node, ast.Call) and isinstance(self.node.func, ast.Attribute)
        return call and self.runs[0].arity == len(self.node.args) + 1

    @property
    def operands(self) -> list[ast.expr]:
        """The positional operands in source order."""
        node = self.node
        if isinstance(node, ast.BinOp):
            return [node.left, node.right]
        if isinstance(node, ast.Compare):
            return [node.left, *node.comparators]
        if isinstance(node, ast.UnaryOp):
            return [node.operand]
        return [node.func.value, *node.args] if self.is_method_call else list(node.args)

    def objection(self) -> Obstacle | None:
        """What rules out any edit here, whichever operand it would overwrite."""
        node, run = self.node, self.runs[0]
        if len({(r.name, r.arity, r.keywords, r.in_module) for r in self.runs}) > 1:
            return Obstacle("opaque", "the line runs a different operation each time")
        if run.in_module:
            flag = "inplace" in _parameters(run.func)
            ending = "whose inplace flag is set where it is built" if flag else "with no in-place form"
            return Obstacle("form", f"{run.name} runs inside a torch.nn module, {ending}")
        if any(isinstance(a, ast.JoinedStr) for a in self.document.ancestors(node)):
            return Obstacle("form", "it is inside an f-string")
        if isinstance(node, ast.Call):
            if not self._is_spelled_out():
                return Obstacle(
                    "form", f"{run.name} is called indirectly, or its operands are not spelled out"
                )
        elif not isinstance(node, ast.Compare) and _SYMBOLS.get(type(node.op)) != run.name:
            return Obstacle("form", f"the operator runs {run.name}, which is not its usual meaning")
        return None

    def _is_spelled_out(self) -> bool:
        """Whether the call in the source is the one that torch saw, with the same arguments."""
        node, run = self.node, self.runs[0]
        called = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
        if called != run.name or not self.operands or any(isinstance(a, ast.Starred) for a in node.args):
            return False
        if not (self.is_method_call or _dotted(node.func)):
            return False
        keywords, parameters = {k.arg for k in node.keywords}, _parameters(run.func)
        if "inplace" in parameters:  # `F.relu` and its kin pass their options on by keyword
            return keywords <= run.keywords and len(node.args) <= parameters.index("inplace")
        return keywords == run.keywords and len(self.operands) == run.arity

    def _direct(self, target: ast.expr) -> Rewrite | Hazard:
        node, name = self.node, self.runs[0].name
        keywords = getattr(node, "keywords", [])
        if "inplace" in _parameters(self.runs[0].func):
            flags = [k.value for k in keywords if k.arg == "inplace"]
            if all(isinstance(flag, ast.Constant) for flag in flags):
                return Rewrite("flag", target)
            return Hazard("form", "is free, but the inplace flag is a variable")
        if isinstance(node, ast.Compare) or not operators.has_inplace_method(name):
            return Hazard("form", f"is free, but {name} has no in-place form")
        if self.is_method_call:
            return Rewrite("suffix", target)
        return Rewrite("call", target, name + "_", (*self.operands[1:], *keywords))

    def _swapped(self) -> Rewrite | Hazard:
        left, right = self.operands[:2]
        name = self.runs[0].name
        plain = (
            len(self.operands) == 2 and not self.runs[0].keywords and not isinstance(self.node, ast.Compare)
        )
        if not operators.has_inplace_method(name):
            return Hazard("form", f"is free, but {name} has no in-place form")
        if not plain or name not in {*operators.COMMUTATIVE, "sub"}:
            return Hazard("order", f"is free, but {name} can only overwrite its first operand")
        if not (self._is_inert(left) or self._is_inert(right)):
            text = "is free, but would have to be evaluated first; give it a name on a line of its own"
            return Hazard("order", text)
        return Rewrite("call", right, "neg_().add_" if name == "sub" else name + "_", (left,))

    def _is_inert(self, node: ast.expr) -> bool:
        """Whether evaluating `node` before or after the other operand gives the same object."""
        if isinstance(node, ast.UnaryOp):
            return isinstance(node.operand, ast.Constant)
        if (path := _dotted(node)) is None:
            return isinstance(node, ast.Constant)
        for other in self.document.parents:
            if isinstance(other, ast.Global | ast.Nonlocal) and path[0] in other.names:
                return False
            if isinstance(other, ast.NamedExpr) and other.target.id == path[0]:
                return False
            if (
                isinstance(other, ast.Attribute)
                and other.attr in path[1:]
                and type(other.ctx) is not ast.Load
            ):
                scopes = (a for a in self.document.ancestors(other) if isinstance(a, ast.FunctionDef))
                if getattr(next(scopes, None), "name", "__init__") != "__init__":
                    return False
        return True

    def _identity_matters(self, target: ast.expr) -> bool:
        """After an edit `result is operand` holds, and no trace sees `is` or `id`."""
        scopes = (a for a in self.document.ancestors(self.node) if isinstance(a, ast.FunctionDef))
        for node in ast.walk(next(scopes, self.node)):
            compared: list[ast.expr] = []
            if isinstance(node, ast.Compare) and any(isinstance(op, ast.Is | ast.IsNot) for op in node.ops):
                compared = [node.left, *node.comparators]
            elif isinstance(node, ast.Call) and _dotted(node.func) in (["id"], ["hash"]):
                compared = node.args
            constant = any(isinstance(item, ast.Constant) for item in compared)
            if not constant and _dotted(target) and _dotted(target) in map(_dotted, compared):
                return True
        return False

    def options(self, first_types: Sequence[type]) -> list[Option] | Obstacle:
        """`first_types` are the types that the first operand had, each time that the line ran."""
        tensors = {issubclass(kind, Tensor) for kind in first_types}
        if len(first_types) < len(self.runs):
            return Obstacle("opaque", "the line did not run again when the call was repeated")
        if len(first_types) > len(self.runs) or len(tensors) > 1:
            return Obstacle("opaque", _UNSEEN)
        operands = self.operands
        if tensors == {False}:  # `2 * x` reaches torch as `x * 2`, and `torch.add(2, x)` as it is
            index = int(isinstance(self.node, ast.Call))
            return [Option(operands[1], index, self._swapped())] if len(operands) > 1 else []
        options = [Option(operands[0], 0, self._direct(operands[0]))]
        if len(operands) > 1 and any(len(run.operands) > 1 and run.operands[1] for run in self.runs):
            options.append(Option(operands[1], 1, self._swapped()))
        return options

    def seen(self, option: Option) -> list[Operand]:
        return [operand for run in self.runs if (operand := run.operands[option.index])]

    def obstacle(self, option: Option) -> Obstacle | None:
        """A line is safe only if it was safe every time it ran."""
        operands = self.seen(option)
        if len(operands) < len(self.runs):
            hazards = [Hazard("opaque", "is not always a tensor")]
        else:
            hazards = [h for h in map(hazard, self.runs, operands) if h]
        partly = f" (in {len(hazards):,} of {len(self.runs):,} runs)" if len(hazards) < len(self.runs) else ""
        if hazards:
            return self.explain(hazards[0], option.target, partly)
        if isinstance(option.rewrite, Hazard):
            return self.explain(option.rewrite, option.target)
        if self._identity_matters(option.target):
            text = "is compared by identity, and would become the same object as the result"
            return self.explain(Hazard("alias", text), option.target)
        return None

    def explain(self, found: Hazard, target: ast.expr, ending: str = "") -> Obstacle:
        location = found.line.location if found.line else None
        if location is None:
            line = "torch's own code"
        else:
            line = (
                f"line {location.lineno}" if location.filename == self.document.filename else location.place
            )
        text = found.text.replace("{line}", line) + ending
        return Obstacle(found.kind, text, one_line(self.document, target), location)

    def refusal(self, *obstacles: Obstacle) -> Refusal:
        return Refusal(self.location, one_line(self.document, self.node), tuple(dict.fromkeys(obstacles)))

    def edit(self, option: Option, batch_caution: str) -> Edit:
        assert isinstance(option.rewrite, Rewrite)
        operands = self.seen(option)
        return Edit(
            self.location,
            before=one_line(self.document, self.node),
            after=one_line(self.document, self.node, option.rewrite),
            saved_bytes=sum(run.result_bytes for run in self.runs),
            runs=len(self.runs),
            strides=next((operand.strides for operand in operands if operand.strides), None),
            through_view=any(operand.through_view for operand in operands),
            batch_caution=batch_caution,
        )


def _parameters(func: Any) -> Sequence[str]:
    return list(inspect.signature(func, follow_wrapped=False).parameters) if inspect.isfunction(func) else ()
