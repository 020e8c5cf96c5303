"""Counts a program's steps as `diagnose` does, times them, and ends the program after the last."""

from __future__ import annotations

import itertools
import statistics
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from labkit.core import clock
from labkit.core.devices import accelerators_in_use
from labkit.internals import autograd, dynamo, training
from labkit.recording.data import Marker
from labkit.recording.frames import Ownership
from labkit.recording.stacks import Stacks, own_work
from labkit.recording.steps import Series

RARELY = 0.25  # of the steps. If more of them compile, that is part of a step and not of the start


class Window(NamedTuple):
    """The steps after the first `warm_up` are timed, up to step `last`."""

    marker: Marker
    warm_up: int
    last: int


class Tick(NamedTuple):
    step: int
    time: float
    graphs_compiled: int


class Times(NamedTuple):
    steps: int  # that the program took
    step_seconds: float = 0.0  # the average, so that whatever happens every few steps counts too
    other_seconds: float = 0.0  # from importing torch to the end, less that much for each step
    graphs_compiled: int = 0
    threads: int = 1


def times_of(ticks: list[Tick], window: Window, started: float) -> Times:
    """A step in which the compiler ran counts as a usual one, and the rest of its time as start-up."""
    pairs = [(a, b) for a, b in itertools.pairwise(ticks) if a.step >= window.warm_up]
    if not pairs:
        return Times(ticks[-1].step if ticks else 0)
    seconds = [b.time - a.time for a, b in pairs]
    compiled = [b.graphs_compiled > a.graphs_compiled for a, b in pairs]
    if sum(compiled) <= RARELY * len(pairs):
        usual = statistics.median(seconds)
        seconds = [
            usual if was_compiled else own for own, was_compiled in zip(seconds, compiled, strict=True)
        ]
    last = ticks[-1]
    each = sum(seconds) / (last.step - pairs[0][0].step)
    return Times(last.step, each, last.time - started - last.step * each, last.graphs_compiled)


def has_weights(module: nn.Module) -> bool:
    return next(nn.Module.parameters(module), None) is not None


class Stopwatch:
    """It listens only for what marks a step, and so leaves the program's speed alone."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self.own_seconds = 0.0  # which a subclass has spent on looking, and which are not the program's
        self.step = 0  # how many have ended
        self._ticks: list[Tick] = []
        self._series: Series | None = None
        self._backward_depth = 0

    def listens_for(self) -> set[Marker]:
        return {self.window.marker}

    def start(self, outside: FrameType, ownership: Ownership, end: Callable[[], NoReturn]) -> None:
        self.stacks, self._end, self.hooks = Stacks(outside, ownership), end, ExitStack()
        for function in (Stopwatch._call_model, Stopwatch._backward):
            dynamo.hide_from_dynamo(getattr(function, "__wrapped__", function).__code__, with_callees=False)
        listeners = {
            Marker.MODEL: training.around_model_calls(self._call_model),
            Marker.BACKWARD: autograd.around_backward(self._backward),
            Marker.OPTIMIZER: training.after_optimizer_steps(self._stepped),
        }
        for marker in self.listens_for():
            self.hooks.enter_context(listeners[marker])
        self._started, self._graphs_before = clock.now(), dynamo.graphs_compiled()

    @property
    def graphs_compiled(self) -> int:
        return dynamo.graphs_compiled() - self._graphs_before

    def finish(self) -> Any:
        return times_of(self._ticks, self.window, self._started)._replace(threads=torch.get_num_threads())

    def before_call(self, model: nn.Module, caller: FrameType, arguments: dict[Any, Any]) -> None:
        """The first of five moments at which a subclass can look."""

    def after_call(self, model: nn.Module, caller: FrameType, output: Any) -> None: ...

    def before_backward(self, outputs: Any) -> None: ...

    def after_backward(self) -> None: ...

    def after_update(self, optimizer: torch.optim.Optimizer) -> None: ...

    def at_the_end(self, frame: FrameType) -> None:
        """The program's frames are still there."""

    @own_work
    def look(self, at: Callable[..., Any], *args: Any) -> Any:
        began = clock.now()
        try:
            return at(*args)
        finally:
            self.own_seconds += clock.now() - began

    def _call_model(self, module: nn.Module, run: Any, caller: FrameType, args: Any, kwargs: Any) -> Any:
        if self._backward_depth or not self.look(has_weights, module):
            return run(*args, **kwargs)
        self._hear(Marker.MODEL, id(module), caller)
        self.look(self.before_call, module, caller, dict(enumerate(args, 1)) | kwargs)
        output = run(*args, **kwargs)
        self.look(self.after_call, module, caller, output)
        return output

    @contextmanager
    def _backward(self, outputs: Any) -> Iterator[None]:
        is_outermost = not self._backward_depth and not self.look(dynamo.is_being_traced)
        if is_outermost:
            self.look(self.before_backward, outputs)
        self._backward_depth += 1
        try:
            yield
        finally:
            self._backward_depth -= 1
        if is_outermost:
            self.look(self.after_backward)
            self._hear(Marker.BACKWARD, None, sys._getframe())

    def _stepped(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        self.look(self.after_update, optimizer)
        weights = (id(weight) for group in optimizer.param_groups for weight in group["params"])
        self._hear(Marker.OPTIMIZER, next(weights, 0), frame)

    @own_work
    def _hear(self, marker: Marker, source: Hashable, frame: FrameType) -> None:
        if marker is not self.window.marker:
            return
        source = self.stacks.users_line(frame), source
        self._series = self._series or Series(marker, source)
        if not self._series.hear(source, 0.0):
            return
        self.step = self._series.count
        if self.step == self.window.warm_up or self.step >= self.window.last:
            clock.wait(accelerators_in_use())
        self._ticks.append(Tick(self.step, clock.now() - self.own_seconds, self.graphs_compiled))
        if self.step >= self.window.last:
            self.at_the_end(frame)
            self._end()
