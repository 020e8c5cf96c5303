"""Autograd graphs that a program builds or keeps, and that no backward pass uses."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Self

from labkit.edits.arguments import last_name
from labkit.edits.documents import Document
from labkit.edits.flow import may_reach_backward
from labkit.edits.splicing import Edit
from labkit.edits.statements import SIMPLE, CannotEdit, place_of
from labkit.tuning.programs.source import ModelCalls
from labkit.tuning.remedies.base import ProgramRemedy
from labkit.tuning.survey import Survey


class NoGradients(ProgramRemedy):
    name = "no gradients in evaluation"
    cures = ("graph that no backward uses", "graphs kept alive")
    saves_memory = True

    @classmethod
    def offers(cls, step: Survey) -> list[Self]:
        calls = step.program.calls if step.program else []
        return [cls(step)] * any(each.builds_a_graph and not each.was_differentiated for each in calls)

    def obstacle(self) -> str:
        return ""

    def _statement_of(self, calls: ModelCalls) -> tuple[Document, ast.stmt]:
        """The innermost one that training does not run too, as it would a helper that computes a loss."""
        program = self.program
        trained = [each for each in program.calls if each.was_differentiated]
        shared = {program.statement_at(spot)[1] for each in trained for spot in each.spots}
        own = [pair for pair in map(program.statement_at, calls.spots) if pair[1] not in shared]
        if not own or not isinstance(own[0][1], SIMPLE):
            raise CannotEdit("no statement holds the evaluation alone")
        document, statement = own[0]
        # A model that is being trained, and has been put into eval mode, is being evaluated.
        is_evaluated = not calls.was_in_training_mode and any(
            each.model is calls.model and each.was_in_training_mode for each in trained
        )
        if not is_evaluated and may_reach_backward(document, statement, program.texts):
            raise CannotEdit(f"a later step may train on the result of {place_of(document, statement)}")
        return document, statement

    def edits(self) -> list[Edit]:
        found, errors = {}, []
        for calls in (
            each for each in self.program.calls if each.builds_a_graph and not each.was_differentiated
        ):
            try:
                document, statement = self._statement_of(calls)
                found[statement] = self.program.under(document, [statement], "torch.no_grad()")
            except CannotEdit as error:
                errors.append(error)
        if not found:
            raise errors[0]
        return [edit for edits in found.values() for edit in edits]


class Detach(ProgramRemedy):
    """`detach` and not `item`, so that later lines still get a tensor."""

    name = "detach"
    cures = ("graphs kept alive",)
    saves_memory = True

    @classmethod
    def offers(cls, step: Survey) -> list[Self]:
        return [cls(step)] if step.program and step.program.found(*cls.cures) else []

    def obstacle(self) -> str:
        return ""

    def _kept(self) -> Iterator[tuple[Document, ast.stmt, ast.expr]]:
        lines = {(location.filename, location.lineno) for location in self.program.found(*self.cures)}
        for document, statement in self.program.nodes(SIMPLE):
            match statement if (document.filename, statement.lineno) in lines else None:
                case ast.AugAssign(value=value) | ast.Expr(ast.Call(ast.Attribute(attr="append"), [value])):
                    yield document, statement, value
                case ast.Assign([target], ast.BinOp(left, ast.Add(), value)) if last_name(left) == last_name(
                    target
                ):
                    yield document, statement, value

    def edits(self) -> list[Edit]:
        edits = []
        for document, statement, value in self._kept():
            if may_reach_backward(document, statement, self.program.texts):
                raise CannotEdit(f"a later step may train on what {place_of(document, statement)} keeps")
            start, end = document.span(value)
            if isinstance(value, ast.Name | ast.Attribute | ast.Call | ast.Subscript):
                edits.append(Edit(document, end, end, ".detach()"))
            elif isinstance(value, ast.BinOp | ast.UnaryOp):
                edits.append(Edit(document, start, end, f"({document.between(start, end)}).detach()"))
        if not edits:
            raise CannotEdit("the line keeps more than one tensor")
        return edits


class FreedGraph(ProgramRemedy):
    """For the only backward pass in a program. If a later step needed the graph, its trial fails."""

    name = "no retain_graph"
    saves_memory = True

    @classmethod
    def offers(cls, step: Survey) -> list[Self]:
        return [cls(step)] if step.program and step.trains and step.program.mentions("retain_graph") else []

    def _passes(self) -> list[tuple[Document, ast.Call]]:
        return [pair for pair in self.program.nodes(ast.Call) if last_name(pair[1]) in ("backward", "grad")]

    def obstacle(self) -> str:
        return "another backward pass may need the graph" * (len(self._passes()) != 1)

    def edits(self) -> list[Edit]:
        document, call = self._passes()[0]
        for keyword in call.keywords:
            if keyword.arg == "retain_graph" and getattr(keyword.value, "value", None) is True:
                is_alone = len(call.args) + len(call.keywords) == 1 and call.lineno == call.end_lineno
                return [Edit(document, *document.span(keyword), "" if is_alone else "retain_graph=False")]
        raise CannotEdit(f"{place_of(document, call)} does not pass `retain_graph=True`")
