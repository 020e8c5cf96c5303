"""The findings of `diagnose` whose cure is to change one word or to drop one line."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Self

from labkit.edits import statements
from labkit.edits.arguments import last_name, replaced_value
from labkit.edits.documents import Document
from labkit.edits.splicing import Edit
from labkit.edits.statements import CannotEdit, place_of
from labkit.tuning.remedies.base import ProgramRemedy
from labkit.tuning.survey import Survey


class _Cure(ProgramRemedy):
    """It is offered only where `diagnose` has one of its findings."""

    @classmethod
    def offers(cls, step: Survey) -> list[Self]:
        return [cls(step)] if step.program and step.program.found(*cls.cures) else []

    def obstacle(self) -> str:
        return ""

    def changes(self) -> Iterator[Edit]:
        raise NotImplementedError

    def edits(self) -> list[Edit]:
        if not (edits := list(self.changes())):
            raise CannotEdit("no line of yours asks for this in so many words")
        return edits

    def switched(self, name: str, old: object, new: str) -> Iterator[Edit]:
        """Wherever a keyword or an attribute of this name is set to `old`."""
        for document, node in self.program.nodes(ast.keyword | ast.Assign):
            targets = [node.arg] if isinstance(node, ast.keyword) else map(last_name, node.targets)
            if name in targets and isinstance(node.value, ast.Constant) and node.value.value == old:
                yield replaced_value(document, node.value, new, ())

    def calls_of(self, *names: str) -> Iterator[tuple[Document, ast.Call]]:
        return (
            (document, call) for document, call in self.program.nodes(ast.Call) if last_name(call) in names
        )

    def dropped(self, document: Document, call: ast.Call) -> Iterator[Edit]:
        """The call, if it is a statement of its own."""
        if isinstance(statement := document.parents[call], ast.Expr):
            yield statements.removed(document, statement)


class NoAnomalyDetection(_Cure):
    name = "no anomaly detection"
    cures = ("debugging switch",)

    def changes(self) -> Iterator[Edit]:
        yield from self.switched("detect_anomaly", True, "False")  # Lightning's
        for document, call in self.calls_of("set_detect_anomaly", "detect_anomaly"):
            given = [*call.args, *(keyword.value for keyword in call.keywords)]
            if (
                last_name(call) == "set_detect_anomaly"
                and given
                and getattr(given[0], "value", None) is not True
            ):
                if not isinstance(given[0], ast.Constant):
                    raise CannotEdit(
                        f"`{ast.unparse(given[0])}` at {place_of(document, call)} switches it on"
                    )
            elif isinstance(document.parents[call], ast.withitem):
                statement, off = (
                    statements.statement_around(document, call),
                    "torch.autograd.set_detect_anomaly(False)",
                )
                yield from self.program.importing(document, statement, off)
                yield Edit(document, *document.span(call), off)
            else:
                yield from self.dropped(document, call)


class NoForcedCleanUp(_Cure):
    name = "no forced clean-up"
    cures = ("forced clean-up",)

    def changes(self) -> Iterator[Edit]:
        lines = {(location.filename, location.lineno) for location in self.program.found(*self.cures)}
        for document, call in self.calls_of("collect", "empty_cache"):
            if (document.filename, call.lineno) in lines:
                yield from self.dropped(document, call)


class NoRecomputation(_Cure):
    name = "no checkpointing"
    cures = ("needless recomputation",)

    def changes(self) -> Iterator[Edit]:
        yield from self.switched("gradient_checkpointing", True, "False")
        for pair in self.calls_of("gradient_checkpointing_enable"):
            yield from self.dropped(*pair)


class KeyValueCache(_Cure):
    name = "key-value cache"
    cures = ("prefix computed again",)

    def changes(self) -> Iterator[Edit]:
        return self.switched("use_cache", False, "True")


class FusedAttention(_Cure):
    name = "fused attention"
    cures = ("attention by hand",)

    def obstacle(self) -> str:
        reads_scores = self.program.mentions("output_attentions|attentions")
        return "the program reads the attention scores, which the fused form does not give" * reads_scores

    def changes(self) -> Iterator[Edit]:
        return self.switched("attn_implementation", "eager", '"sdpa"')
