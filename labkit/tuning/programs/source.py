"""A running program's files, and the places in them where a remedy can make an edit."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import DataLoader

from labkit.core.frames import Location
from labkit.core.installed import is_installed
from labkit.diagnosis.result import DiagnosedRun
from labkit.edits import statements
from labkit.edits.arguments import last_name, with_keyword
from labkit.edits.documents import Document
from labkit.edits.settings import Setting
from labkit.edits.splicing import Edit
from labkit.edits.statements import CannotEdit, place_of
from labkit.tuning.naming import Names

_Anchor = tuple[FrameType, Document, ast.stmt]

_LOOPS = (ast.For, ast.While)
_COPY_A_MODEL = {"deepcopy", "save", "dump", "AveragedModel", "script", "trace", "export"}


class Spot(NamedTuple):
    """Where a frame stood."""

    code: CodeType
    offset: int

    @classmethod
    def of(cls, frame: FrameType) -> Spot:
        return cls(frame.f_code, frame.f_lasti)


@dataclass
class ModelCalls:
    """The calls of a model that came through the same lines of the user's."""

    model: nn.Module
    spots: tuple[Spot, ...]  # innermost first
    builds_a_graph: bool = False
    was_differentiated: bool = False
    was_in_training_mode: bool = False


@dataclass
class Source:
    diagnosis: DiagnosedRun
    documents: dict[str, Document]
    frames: list[FrameType]  # the user's that are around a step and outside any framework, outermost first
    calls: list[ModelCalls]
    made_at: dict[int, Spot]  # by the id of an optimizer, a loader or a framework's settings
    loaders: dict[DataLoader[Any], bool]  # those that were read, and whether that changed their data set
    loader_starts: int  # how often one of them was begun
    trainers_arguments: Any = None  # transformers' TrainingArguments
    lightning: Any = None  # its Trainer
    _names: dict[ast.stmt, Names] = field(default_factory=dict)

    @property
    def texts(self) -> list[Document]:
        return list(self.documents.values())

    def nodes(self, kind: Any) -> Iterator[tuple[Document, Any]]:
        return ((each, node) for each in self.texts for node in each.parents if isinstance(node, kind))

    def mentions(self, pattern: str) -> bool:
        return any(
            re.fullmatch(pattern, last_name(node) or getattr(node, "arg", None) or "")
            for _, node in self.nodes(ast.Name | ast.Attribute | ast.keyword)
        )

    def found(self, *kinds: str) -> list[Location]:
        """The lines of the findings of these kinds."""
        return [finding.location for finding in self.diagnosis.findings if finding.kind in kinds]

    def seconds_in(self, phase: Any) -> float:
        return self.diagnosis.shares[phase] * (self.diagnosis.step_seconds or 0)

    def document_at(self, spot: Spot) -> Document:
        filename = spot.code.co_filename
        if filename not in self.documents:
            whose = "is installed" if is_installed(filename) else "cannot be read"
            raise CannotEdit(f"{Location(filename, 0, '').place.removesuffix(':0')} {whose}")
        return self.documents[filename]

    def statement_at(self, spot: Spot) -> tuple[Document, ast.stmt]:
        document = self.document_at(spot)
        if (statement := document.statement_at(*spot)) is None:
            raise CannotEdit(f"the statement in {spot.code.co_name} was not found")
        return document, statement

    def with_argument(self, obj: Any, keyword: str, text: str, position: int | None = None) -> Edit:
        """An edit to the call that made `obj`. `position` is the argument's, if it needs no name."""
        kind = type(obj).__name__
        document = self.document_at(spot) if (spot := self.made_at.get(id(obj))) else None
        call = document.node_at(*spot) if document and spot else None
        names = {base.__name__ for base in type(obj).__mro__}
        if not (document and isinstance(call, ast.Call) and last_name(call) in names):
            raise CannotEdit(f"no line of yours calls `{kind}` by name")
        if position is not None and (
            len(call.args) > position or any(isinstance(a, ast.Starred) for a in call.args)
        ):
            raise CannotEdit(f"the call at {place_of(document, call)} passes `{keyword}` by its position")
        return with_keyword(document, call, keyword, text, self.texts)

    def with_setting(self, obj: Any, setting: Setting, value: object = True) -> Edit:
        """Under a Trainer, it is the Trainer's argument that changes."""
        if self.trainers_arguments is not None and id(obj) not in self.made_at:
            return self.with_argument(self.trainers_arguments, *setting.spelt(value, is_in_a_trainer=True))
        return self.with_argument(obj, *setting.spelt(value), position=setting.position)

    def _anchors(self) -> Iterator[_Anchor]:
        """The statements that all steps are inside, the best one to put code in front of first."""
        loops, calls = list[_Anchor](), list[_Anchor]()
        for frame in (frame for frame in self.frames if frame.f_code.co_filename in self.documents):
            document, statement = self.statement_at(Spot.of(frame))
            around: list[ast.stmt] = [statement] * isinstance(statement, _LOOPS)
            for node in document.ancestors(statement):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                    break
                around += [node] if isinstance(node, _LOOPS) else []
            if not (around or loops or frame.f_code.co_name.startswith("<l")):
                calls.append((frame, document, statement))
            loops += [(frame, document, loop) for loop in reversed(around)]
        yield from [*loops, *reversed(calls)]

    def before_the_steps(self, code: Callable[[Names], Sequence[str]]) -> list[Edit]:
        """Insert lines in front of the training loop, where all that they need has a name."""
        for frame, document, statement in self._anchors():
            if statement not in self._names:
                stored = (
                    n for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
                )
                self._names[statement] = Names(frame, unset={node.id for node in stored})
            names = self._names[statement]
            names.made_up.clear()
            lines = list(code(names))
            if not names.made_up:
                imports = [line for line in lines if line.startswith(("import ", "from "))]
                body = statements.inserted_before(document, statement, [x for x in lines if x not in imports])
                return [*self.importing(document, statement, body.text, imports), body]
        raise CannotEdit("no variable holds the model in front of the loop")

    def importing(
        self, document: Document, statement: ast.stmt, text: str, more: Sequence[str] = ()
    ) -> list[Edit]:
        """The imports that `text` needs at this statement."""
        has_torch = any(
            (alias.asname or alias.name.partition(".")[0]) == "torch"
            for each, node in self.nodes(ast.Import)
            if each is document
            and (node in each.tree.body or each.parents[node] in each.ancestors(statement))
            for alias in node.names
        )
        return statements.imported(
            document, statement, ["import torch"] * ("torch." in text and not has_torch) + [*more]
        )

    def under(self, document: Document, moved: Sequence[ast.stmt], context: str) -> list[Edit]:
        return [*self.importing(document, moved[0], context), statements.put_under(document, moved, context)]

    def require_any_layout_to_do(self) -> None:
        """For an edit that changes the weights' layout."""
        if self.mentions("save_file|save_model") and any("safetensors" in each.text for each in self.texts):
            raise CannotEdit("the program saves with safetensors, which refuses weights in another layout")
        for document, call in self.nodes(ast.Call):
            owner = last_name(getattr(call.func, "value", call))
            is_of_a_weight = last_name(call) == "view" and re.fullmatch(
                r"weight|grad|p|param|parameter", owner
            )
            if is_of_a_weight or last_name(call) == "parameters_to_vector":
                raise CannotEdit(f"{place_of(document, call)} views a weight, which needs its usual layout")

    def require_no_copy_of_a_model(self) -> None:
        """For an edit that sets a model's `forward`: a later copy would still run the original's weights."""

        def is_plain_data(value: ast.AST) -> bool:
            return isinstance(value, ast.Dict) or last_name(value) in ("state_dict", "dict")

        plain = {
            last_name(t)
            for _, node in self.nodes(ast.Assign)
            if is_plain_data(node.value)
            for t in node.targets
        }
        for document, call in self.nodes(ast.Call):
            # NumPy's `save` and JSON's `dump` take no model.
            is_of_data = re.match(r"(np|numpy|json|yaml|plt)\.", ast.unparse(call.func)) or not call.args
            if last_name(call) not in _COPY_A_MODEL or is_of_data:
                continue
            if not (is_plain_data(call.args[0]) or last_name(call.args[0]) in plain):
                raise CannotEdit(
                    f"it would replace the model's `forward`, and {place_of(document, call)} may copy or "
                    "save the whole model"
                )
