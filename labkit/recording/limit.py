"""Decides where `--steps` ends the program: after that many steps of its real work, at the end of a step."""

from __future__ import annotations

import gc
from collections.abc import Callable
from types import CodeType, FrameType

import torch

from labkit.core import clock
from labkit.core.frames import Line
from labkit.recording.data import Marker
from labkit.recording.following import Follower
from labkit.recording.frames import Role
from labkit.recording.sources import Sources
from labkit.recording.stacks import Stacks
from labkit.recording.steps import Steps

# How long to let a program go on that has made enough model calls, and looks as if it is yet to train.
PATIENCE_S = 60.0
# And how many backward passes, for an optimizer that has not stepped: it may accumulate gradients.
PATIENCE_PASSES = 1024


class StepsDone(SystemExit):
    """Ends the program after `--steps` steps, through its `finally` and `with` blocks, with status 0."""


class Limit:
    """`reached` is called just before `StepsDone` is raised. Quick steps go on for `least_seconds`."""

    def __init__(self, steps: int, reached: Callable[[], None], least_seconds: float = 0) -> None:
        self.steps, self._reached, self._least_seconds = steps, reached, least_seconds
        self.was_reached = False
        self.waiting_since: float | None = None
        # Once the limit is reached, where each running frame stood. A jump back from there ends the step.
        self._ending_in: dict[tuple[int, CodeType], int] | None = None
        self._awaited: Marker | None = None

    @property
    def is_ending(self) -> bool:
        return self._ending_in is not None

    def on_turn(self, frame: FrameType) -> None:
        if self._ending_in and frame.f_lasti <= self._ending_in.get((id(frame), frame.f_code), -1):
            self._end_program()

    def on_beat(self, frame: FrameType, steps: Steps, follower: Follower, sources: Sources) -> None:
        """The last step runs to the end of its loop's body, so that its logging is not lost."""
        stacks = follower.stacks
        if self.is_ending:
            self._end_program()
        if self.was_reached or steps.count < self.steps:
            return
        if steps.series[steps.leading].steady_seconds < self._least_seconds:
            return
        if steps.leading is Marker.LOOP:
            if _is_the_only_work(frame, stacks, sources):
                self._end_program()
        elif not self._waits_for_training(frame, steps, stacks, sources):
            roles = (Role.USERS, Role.LIBRARY, Role.TASK)
            running = [f for f in stacks.frames(frame, *roles) if not _is_torchs(f)]
            self._ending_in = {(id(f), f.f_code): f.f_lasti for f in running}
            follower.attach(frame, roles)

    def _waits_for_training(self, frame: FrameType, steps: Steps, stacks: Stacks, sources: Sources) -> bool:
        if steps.leading is Marker.OPTIMIZER:
            return False
        if self._awaited is None or steps.count.bit_count() == 1:  # looking is slow, so ever more rarely
            self._awaited = _marker_to_come(frame, stacks, sources)
        if self._awaited <= steps.leading:
            return False
        if steps.leading is Marker.BACKWARD:
            return steps.count < self.steps + PATIENCE_PASSES
        self.waiting_since = self.waiting_since or clock.now()
        return clock.now() < self.waiting_since + PATIENCE_S

    def _end_program(self) -> None:
        self.was_reached, self._ending_in = True, None
        self._reached()
        raise StepsDone


def _marker_to_come(frame: FrameType, stacks: Stacks, sources: Sources) -> Marker:
    if any(issubclass(kind, torch.optim.Optimizer) for kind in set(map(type, gc.get_objects()))):
        return Marker.OPTIMIZER
    files = {running.f_code.co_filename for running in stacks.frames(frame, Role.USERS)}
    return Marker.BACKWARD if any(sources.mentions(file, "backward") for file in files) else Marker.MODEL


def _is_the_only_work(frame: FrameType, stacks: Stacks, sources: Sources) -> bool:
    """A loop that builds a data set must not count. So a plain loop does only where no model is in sight."""
    files = {running.f_code.co_filename for running in stacks.frames(frame, Role.USERS)}
    line = Line(frame.f_code.co_filename, frame.f_lineno)
    return all(map(sources.has_no_model, files)) and sources.is_in_the_last_loop(line)


def _is_torchs(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("torch.", "contextlib"))
