"""A witness that also finds what the program is made of, and asks each remedy on the menu for its edits."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.utils.data import DataLoader

from labkit.core.imports import after_importing
from labkit.core.installed import is_installed
from labkit.core.trees import tensors_in
from labkit.core.values import identical
from labkit.diagnosis.result import DiagnosedRun
from labkit.edits.documents import Document
from labkit.edits.patches import FileEdit
from labkit.edits.statements import CannotEdit
from labkit.internals import dynamo
from labkit.internals.base import replaced
from labkit.recording.data import Marker
from labkit.recording.frames import Ownership, Role
from labkit.tuning.checking import STEPS
from labkit.tuning.programs.evidence import Evidence
from labkit.tuning.programs.source import ModelCalls, Source, Spot
from labkit.tuning.programs.stopwatch import Window
from labkit.tuning.programs.witness import Witness
from labkit.tuning.remedies import MENU, Remedy
from labkit.tuning.remedies.base import Traits
from labkit.tuning.survey import Survey, outermost, random_state

# The classes that hold a framework's settings, by module, and the field of `Source` that each goes into.
_FRAMEWORKS = {
    "transformers.training_args": ("TrainingArguments", "__post_init__", "trainers_arguments"),
    "lightning.pytorch.trainer.trainer": ("Trainer", "__init__", "lightning"),
    "pytorch_lightning.trainer.trainer": ("Trainer", "__init__", "lightning"),
}


class Candidate(NamedTuple):
    name: str
    edits: tuple[FileEdit, ...] = ()
    obstacle: str = ""  # why it has none
    traits: Traits = Traits()
    applies: bool = True  # False if the program has nothing that the remedy is for


class Surveyed(NamedTuple):
    evidence: Evidence
    candidates: list[Candidate]
    device: str
    draws: bool  # a model takes random numbers, as dropout does


def _state_of(dataset: Any) -> dict[str, Any]:
    """Enough to see a counter move or a cache fill."""
    attributes = getattr(dataset, "__dict__", {})
    state = {name: value for name, value in attributes.items() if isinstance(value, int | float)}
    state |= {name: len(value) for name, value in attributes.items() if isinstance(value, list | dict | set)}
    return state | (_state_of(attributes["dataset"]) if "dataset" in attributes else {})


class Surveyor(Witness):
    def __init__(
        self, window: Window, diagnosis: DiagnosedRun, files: Collection[str], without: Collection[str]
    ) -> None:
        super().__init__(window, {})
        self._diagnosis, self._files, self._without = diagnosis, files, without

    def start(self, outside: FrameType, ownership: Ownership, end: Callable[[], NoReturn]) -> None:
        super().start(outside, ownership, end)
        self._survey, self._candidates = Survey(trains=self.window.marker > Marker.MODEL), list[Candidate]()
        self._model_calls: dict[Any, ModelCalls] = {}
        self._made: list[tuple[Any, Spot]] = []  # the object is held, so that its id is not used again
        self._frameworks: dict[str, Any] = {}
        self._loaders: dict[DataLoader[Any], dict[str, Any]] = {}
        self._loader_starts = 0
        self._listen(torch.optim.Optimizer, "__init__", self._note_making)
        self._listen(DataLoader, "__init__", self._note_making)
        self._listen(DataLoader, "__iter__", self._note_reading)
        self.hooks.enter_context(after_importing(_FRAMEWORKS, self._listen_to_framework))

    def _listen(self, kind: type, method: str, hear: Callable[[Any], object]) -> None:
        def wrap(real: Any) -> Any:
            @functools.wraps(real)
            def heard(obj: Any, /, *args: Any, **kwargs: Any) -> Any:
                self.look(hear, obj)
                return real(obj, *args, **kwargs)

            return heard

        self.hooks.enter_context(replaced(kind, method, wrap))

    def _listen_to_framework(self, module: str) -> None:
        kind, method, role = _FRAMEWORKS[module]

        def hear(obj: Any) -> None:
            self._frameworks[role] = obj
            self._note_making(obj)

        self._listen(getattr(sys.modules[module], kind), method, hear)

    def _note_making(self, obj: Any) -> None:
        """Only if the user's line is nearer than a framework's job, such as `Trainer.train`."""
        nearest = self.stacks.frames(sys._getframe(), Role.USERS, Role.TASK)
        outside = [
            frame
            for frame in nearest
            if frame.f_code.co_name != "__init__" or frame.f_locals.get("self") is not obj
        ]
        if outside and self.stacks.about(outside[0]).role is Role.USERS:
            self._made.append((obj, Spot.of(outside[0])))

    def _note_reading(self, loader: DataLoader[Any]) -> None:
        self._loaders.setdefault(loader, _state_of(loader.dataset))
        self._loader_starts += 1

    def before_call(self, model: nn.Module, caller: FrameType, arguments: dict[Any, Any]) -> None:
        super().before_call(model, caller, arguments)
        step, kind = self._survey, self.device.type
        step.in_inference_mode |= torch.is_inference_mode_enabled()
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            step.autocast_to = torch.get_autocast_dtype(kind)
        self._random_state = random_state()[2:] if self.step <= STEPS else None  # torch's own generators

    def after_call(self, model: nn.Module, caller: FrameType, output: Any) -> None:
        super().after_call(model, caller, output)
        self._survey.draws |= bool(self._random_state) and not identical(
            self._random_state, random_state()[2:]
        )
        spots = tuple(map(Spot.of, self.stacks.frames(caller, Role.USERS)))
        calls = self._model_calls.setdefault((id(model), spots), ModelCalls(dynamo.uncompiled(model), spots))
        calls.was_in_training_mode |= model.training
        for t in () if calls.was_differentiated else tensors_in(output):
            if t.grad_fn is not None:
                calls.builds_a_graph = True
                t.register_hook(lambda _: setattr(calls, "was_differentiated", True))

    def _source(self, frame: FrameType) -> Source:
        frames = self.stacks.frames(frame, Role.USERS, Role.TASK)[::-1]
        roles = [self.stacks.about(each).role for each in frames]
        spots = [
            *(spot for calls in self._model_calls.values() for spot in calls.spots),
            *(s for _, s in self._made),
        ]
        ran = {spot.code.co_filename for spot in [*spots, *map(Spot.of, frames)]}
        # A file has one document, under the name that its running code has.
        named = {os.path.realpath(name): name for name in ran}
        loaded = (Document.load(named.get(name, name)) for name in self._files if not is_installed(name))
        return Source(
            self._diagnosis,
            {document.filename: document for document in loaded if document},
            frames[: roles.index(Role.TASK)] if Role.TASK in roles else frames,
            list(self._model_calls.values()),
            {id(obj): spot for obj, spot in self._made},
            {own: _state_of(own.dataset) != before for own, before in self._loaders.items()},
            self._loader_starts,
            **self._frameworks,
        )

    def _candidates_of(self, remedies: list[Remedy]) -> Iterator[Candidate]:
        for remedy in remedies:
            if obstacle := remedy.obstacle():
                yield Candidate(remedy.name, obstacle=obstacle, applies=False)
                continue
            try:
                yield Candidate(remedy.name, tuple(map(FileEdit.of, remedy.edits())), "", remedy.traits())
            except CannotEdit as error:
                yield Candidate(remedy.name, (), str(error), remedy.traits())

    def at_the_end(self, frame: FrameType) -> None:
        step = self._survey
        step.models, step.device = outermost(list(self.models)), self.device
        step.optimizers, step.is_compiled = list(self.updates), self.graphs_compiled > 0
        step.program = self._source(frame)
        kinds = [kind for kind in MENU if kind.name not in self._without and not kind.only_for_a_step]
        self._candidates = list(
            self._candidates_of([remedy for kind in kinds for remedy in kind.offers(step)])
        )

    def finish(self) -> Surveyed:
        return Surveyed(super().finish(), self._candidates, str(self.device), self._survey.draws)
