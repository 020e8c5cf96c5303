"""The trace function: says at which place the program is, and when one of its loops turns."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Protocol

from labkit.internals.profiler import range_depth_change
from labkit.recording.frames import Role, Stack
from labkit.recording.stacks import Stacks, own_work

Tracer = Callable[[FrameType, str, Any], Any]
_CHANGES_PLACE = (Role.USERS, Role.MODULE, Role.OPTIMIZER, Role.DATA, Role.TASK)


class Journal(Protocol):
    """Who wants to know the places. Each call of `pause` is followed by one of `resume` or `go_back`."""

    def pause(self) -> Any: ...
    def resume(self, stack: Stack | None) -> None: ...
    def go_back(self, to: Any) -> None: ...
    def note_range(self, record_function: Any, opens: bool) -> None: ...
    def model_returned(self, frame: FrameType, result: Any) -> None: ...
    def abandon(self) -> None: ...


class Follower:
    """Can be attached in the middle of a program. With no `journal` it only reports loops."""

    def __init__(self, stacks: Stacks, turned: Callable[[FrameType], None]) -> None:
        self.journal: Journal | None = None
        self.attached = False
        self.stacks, self.turned = stacks, turned
        self._tracer: Tracer = self._called
        self._before: Any = None  # a debugger's or a coverage tool's
        self._frames_before: dict[int, Any] = {}

    def attach(self, frame: FrameType, roles: tuple[Role, ...] = _CHANGES_PLACE) -> None:
        """Follow the running frames that have these roles, and all calls from now on."""
        if not self.attached:
            self.attached, self._before, self._frames_before = True, sys.gettrace(), {}
        for running in self.stacks.frames(frame, *roles):
            if not isinstance(running.f_trace, _FrameFollower):
                self._frames_before[id(running)] = running.f_trace
                running.f_trace = _FrameFollower(self, running, None)
        sys.settrace(self._tracer)

    def detach(self) -> None:
        if not self.attached:
            return
        self.attached = False
        if sys.gettrace() in (self._tracer, None):
            sys.settrace(self._before)
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if isinstance(frame.f_trace, _FrameFollower):
                frame.f_trace = self._frames_before.get(id(frame))
            frame = frame.f_back
        self._before, self._frames_before = None, {}

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For labkit's own work, which would take several times as long under the trace function."""
        if was_on := sys.gettrace() is self._tracer:
            sys.settrace(None)
        try:
            yield
        finally:
            if was_on and self.attached:
                sys.settrace(self._tracer)

    @own_work
    def _called(self, frame: FrameType, event: str, _: Any) -> Tracer | None:
        code, role, function = self.stacks.about(frame)
        if function.starts_compiling:  # which would take twice as long under a trace function
            if self.journal:
                self.journal.abandon()
            self.detach()
            return None
        if (journal := self.journal) is None:
            return _FrameFollower(self, frame, None) if role is Role.USERS else None
        if role not in _CHANGES_PLACE:
            if change := range_depth_change(code):
                journal.note_range(frame.f_locals["self"], opens=change > 0)
            return None
        if (
            role in (Role.OPTIMIZER, Role.DATA)
            and frame.f_back
            and self.stacks.about(frame.f_back).role is role
        ):
            # The place is the same, but its operators count towards the limit.
            journal.go_back(journal.pause())
            return None
        before = journal.pause()
        frame.f_trace_lines = role is Role.USERS
        tracer = _FrameFollower(self, frame, (journal, before))
        journal.resume(self.stacks.here(frame))
        return tracer


class _FrameFollower:
    """The trace function of one frame. `called_from` is where the journal stood when the call began."""

    def __init__(self, owner: Follower, frame: FrameType, called_from: tuple[Journal, Any] | None) -> None:
        self._owner, self._called_from = owner, called_from
        self._position, self._is_users = frame.f_lasti, owner.stacks.about(frame).role is Role.USERS
        self._stacks: dict[int, Stack | None] = {}

    @own_work
    def __call__(self, frame: FrameType, event: str, result: Any) -> None:
        """Returning None keeps this on the frame, unless `detach` has just taken it off."""
        owner = self._owner
        if not owner.attached:  # a generator that was suspended when the others were let go
            frame.f_trace = None
        elif event == "line":
            self._position, jumped_back = frame.f_lasti, frame.f_lasti <= self._position
            if jumped_back:
                owner.turned(frame)
            if self._is_users and (journal := owner.journal):
                journal.pause()
                if (number := frame.f_lineno) not in self._stacks:
                    self._stacks[number] = owner.stacks.here(frame)
                journal.resume(self._stacks[number])
        elif event == "return" and (journal := owner.journal):
            journal.pause()
            journal.model_returned(frame, result)
            if self._called_from and self._called_from[0] is journal:
                journal.go_back(self._called_from[1])
            else:
                journal.resume(owner.stacks.here(frame.f_back))
