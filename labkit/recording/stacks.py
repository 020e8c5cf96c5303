"""Turns the copy of a running stack into plain data. Every frame is kept, a library's too."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from labkit.core.frames import Line, is_labkit, is_users_code
from labkit.core.installed import is_installed
from labkit.internals.autograd import module_call_code
from labkit.internals.dynamo import hide_from_dynamo, starts_compiling
from labkit.recording.frames import NOWHERE, Frame, Function, Home, Ownership, Role, Stack, role_of
from labkit.recording.names import ModuleNames
from labkit.recording.snapshots import Snapshot, stack_from

F = TypeVar("F", bound=Callable[..., Any])

INNERMOST_FRAMES, OUTERMOST_FRAMES = 110, 50  # of a deeper stack, the middle is left out
_MOST_CODES, _MOST_STACKS = 50_000, 3_000
# Their code is never the user's, even if it lies in a folder on PYTHONPATH.
_FRAMEWORKS = ("lightning", "pytorch_lightning", "lightning_fabric", "transformers", "accelerate")
# A forked process has its parent's stack above this function.
_STARTS_A_PROCESS = "multiprocessing.process.BaseProcess._bootstrap"

_OWN_WORK: set[CodeType] = set()


def own_work(fn: F) -> F:
    """Marks a function that runs in the middle of the program. Neither samples nor Dynamo take it in."""
    _OWN_WORK.add(fn.__code__)
    hide_from_dynamo(fn.__code__)
    return fn


def _home_of(code: CodeType, namespace: dict[str, Any]) -> Home:
    if is_labkit(code.co_filename):
        return "labkit's own work" if code in _OWN_WORK else "labkit"
    if not is_users_code(code, namespace):
        return "built in"
    package = str(namespace.get("__name__")).partition(".")[0]
    # A dataclass's methods have no file.
    is_foreign = is_installed(code.co_filename) or code.co_filename == "<string>" or package in _FRAMEWORKS
    return "package" if is_foreign else "local"


def _span_at(code: CodeType, offset: int) -> tuple[int, int, int, int] | None:
    match next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None), None):
        case (int(line), int(last_line), int(column), int(last_column)):
            return line, column, last_line, last_column
    return None


class Known(NamedTuple):
    code: CodeType  # held, so that its id is not used again
    role: Role
    function: Function


class Stacks:
    """`outside` is the frame around the watched code, on the thread that runs it."""

    def __init__(self, outside: FrameType | None, ownership: Ownership) -> None:
        self.outside, self.ownership = outside, ownership
        self.names = ModuleNames()
        self.frames_outside = len(stack_from(outside)[0])
        self._known: dict[int, Known] = {}
        self._stacks: dict[object, Stack | None] = {}
        self._frames: dict[Frame, Frame] = {}

    def about(self, frame: FrameType) -> Known:
        return self._known.get(id(frame.f_code)) or self._learn(frame.f_code, frame.f_globals)

    def _learn(self, code: CodeType, namespace: dict[str, Any]) -> Known:
        if len(self._known) > _MOST_CODES:
            self._known, self._stacks, self._frames = {}, {}, {}
        function = Function(
            code.co_filename,
            f"{namespace.get('__name__')}.{code.co_qualname}",
            _home_of(code, namespace),
            bool(code.co_flags & inspect.CO_GENERATOR),
            starts_compiling(code),
        )
        known = self._known[id(code)] = Known(code, role_of(function, self.ownership), function)
        return known

    def frames(self, frame: FrameType | None, *roles: Role) -> list[FrameType]:
        """The frames that have one of these roles, innermost first."""
        found = []
        while frame is not None and frame is not self.outside:
            if self.about(frame).role in roles:
                found.append(frame)
            frame = frame.f_back
        return found

    def users_line(self, frame: FrameType | None) -> Line:
        while frame is not None and frame is not self.outside:
            if self.about(frame).role is Role.USERS:
                return Line(frame.f_code.co_filename, frame.f_lineno or 0)
            frame = frame.f_back
        return NOWHERE

    def here(self, frame: FrameType | None) -> Stack | None:
        """The stack of the calling thread, from this frame outwards."""
        return self.read(stack_from(frame), self.frames_outside)

    def read(self, snapshot: Snapshot, frames_outside: int = 0) -> Stack | None:
        """Returns the stack as plain data, or None if it is in labkit's own work."""
        entries, modules = snapshot
        if not (entries := entries[: len(entries) - frames_outside]):
            return Stack()
        codes, _, offsets, _ = zip(*entries, strict=True)
        paths = tuple(map(self.names.of, modules))
        key, known = (tuple(map(id, codes)), offsets, paths), self._stacks
        if key not in known:
            if len(known) > _MOST_STACKS:
                known = self._stacks = {}
            known[key] = self._new_stack((entries, list(paths)))
        return known[key]

    def shared(self, frame: Frame) -> Frame:
        return self._frames.setdefault(frame, frame)

    def _new_stack(self, snapshot: Snapshot) -> Stack | None:
        frames: list[Frame] = []
        paths, calls_a_module = iter(snapshot[1]), module_call_code()
        known = [self._known.get(id(code)) or self._learn(code, space) for code, _, _, space in snapshot[0]]
        for (code, lineno, offset, _), (_, role, function) in zip(snapshot[0], known, strict=True):
            if role is Role.WATCHING:
                return None
            span = None if frames or role is not Role.USERS else _span_at(code, offset)
            module = next(paths) if code is calls_a_module else ""
            frames.append(self.shared(Frame(function, lineno or code.co_firstlineno, module, span)))
            if function.name == _STARTS_A_PROCESS:
                break
        del frames[INNERMOST_FRAMES : len(frames) - OUTERMOST_FRAMES]
        return Stack(tuple(frames))
