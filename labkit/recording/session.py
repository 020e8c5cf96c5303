"""One watched run: starts and ends the watching, and turns what it hears into steps."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn

from labkit.core import clock
from labkit.core.frames import Line, read_source
from labkit.core.interrupts import guarded
from labkit.internals import autograd, dynamo, profiler, training
from labkit.machine.load import threads_to_feed, watching_load
from labkit.recording.calls import Calls
from labkit.recording.data import WARM_UP, Ending, Marker, Operator, Peak, Recording
from labkit.recording.following import Follower
from labkit.recording.frames import Ownership, Role
from labkit.recording.inspector import Inspector
from labkit.recording.limit import Limit
from labkit.recording.roofs import measure_machine
from labkit.recording.sampling import Sampler
from labkit.recording.sources import Sources
from labkit.recording.stacks import Stacks, own_work
from labkit.recording.steps import Steps
from labkit.recording.workers import Workers

# A program with no model is followed line by line until one loop has run for SETTLED_S, or for LOOP_SEARCH_S
# in all. Following it for longer would count every step, and would also make its Python look slower.
SETTLED_S, LOOP_SEARCH_S = 0.1, 2.0
LARGE_FLOPS = 100_000  # only the dtype of a larger operator needs a roof of its own
_MOST_CALL_SITES = 100_000
_MOST_SEARCHES = 3  # for the variable that holds a model

_active: Session | None = None


class Session:
    """`roots` are objects that the program uses and no variable of it may hold."""

    def __init__(
        self, outside: FrameType | None, ownership: Ownership, roots: dict[str, Any], limit: Limit | None
    ) -> None:
        self.stacks, self._sources = Stacks(outside, ownership), Sources(read_source)
        self.steps, self._calls, self._workers = Steps(), Calls(), Workers(self.stacks)
        self._follower = Follower(self.stacks, self._turned)
        self.inspector = Inspector(self._sources, self._follower, roots, self._release_tracing)
        self._sampler, self._limit = Sampler(self.stacks, self._sampled), limit
        self.started = clock.now()
        self.first_work: float | None = None
        self.counted_every_turn = True
        self.threads, self.anomaly_mode = torch.get_num_threads(), False
        self.recompiles_before = 0
        self._thread: int | None = threading.get_ident()
        self._nested: dict[tuple[int, int], bool] = {}
        self._searches = self._backward_depth = 0
        self._hooks, self._listening = ExitStack(), ExitStack()
        self._is_waiting = self._has_tensors = False  # see `_wait_for_work`

    @guarded
    @own_work
    def start(self, frame: FrameType, is_importing: bool) -> None:
        """`is_importing` says that the program has only just imported torch."""
        global _active
        if _active is not None:
            raise RuntimeError("diagnose is already watching this program. Remove the inner diagnose.")
        profiler.require_no_profiler("diagnose")
        with ExitStack() as hooks:
            _active = self
            self.load = hooks.enter_context(watching_load(self.threads))
            hooks.callback(self._count_threads)
            hooks.enter_context(self._workers.watching())
            hooks.callback(self._release)
            hooks.enter_context(training.before_module_calls(self._module_called))
            hooks.enter_context(autograd.around_backward(self._backward))
            hooks.enter_context(training.after_optimizer_steps(self._optimizer_stepped))
            hooks.enter_context(training.before_new_profilers(self._profiler_created))
            hooks.enter_context(training.untraced_imports())
            self.recompiles_before = len(dynamo.recompile_reasons())
            self._sampler.start()
            if is_importing:
                hooks.enter_context(self._listening)
                self._wait_for_work(frame)
            else:
                self.inspector.begin(frame)
            self._hooks = hooks.pop_all()
        self.started = clock.now()

    @guarded
    @own_work
    def stop(self) -> None:
        self.counted_every_turn = self._follower.attached
        self._hooks.close()

    def recording(self, error: str = "", earlier_imports: float = 0) -> Recording:
        """Once the session has stopped. This measures the machine's roofs, which takes a moment."""
        inspector, sampler, limit = self.inspector, self._sampler, self._limit
        operators = [one for done in inspector.inspections for one in done.log if isinstance(one, Operator)]
        dtypes = {one.work.dtype for one in operators if one.work.flops > LARGE_FLOPS} if operators else None
        others = {name: tuple(samples.kept) for name, samples in sampler.threads.items()}
        workers = {name: tuple(samples.kept) for name, samples in sorted(self._workers.samples.items())}
        stacks = {
            sample.stack
            for lane in (sampler.samples.kept, *others.values(), *workers.values())
            for sample in lane
        }
        stacks |= {stretch.stack for done in inspector.inspections for stretch in done.seconds}
        functions = {frame.function for stack in stacks for frame in stack.frames}
        files = sorted({function.filename for function in functions if self.stacks.ownership.owns(function)})
        waited = bool(limit and limit.waiting_since) and self.steps.leading is Marker.MODEL
        return Recording(
            ownership=self.stacks.ownership,
            sources={filename: read_source(filename) or "" for filename in files},
            machine=measure_machine(self.device, self.threads, dtypes),
            ending=Ending(error, limit.steps, limit.was_reached, waited) if limit else Ending(error),
            disturbed=self.load.cause,
            started=self.started,
            earlier_imports=earlier_imports,
            first_work=self.first_work,
            samples=tuple(sampler.samples.kept),
            threads=others,
            workers=workers,
            worker_starts=tuple(self._workers.starts),
            beats={marker: tuple(series.beats) for marker, series in self.steps.series.items()},
            counted_every_turn=self.counted_every_turn,
            calls=tuple(self._calls.kept),
            inspections=tuple(inspector.inspections),
            slowed=tuple(sorted(inspector.periods)),
            met_another_profiler=inspector.met_another_profiler,
            profiled_everything=inspector.saw_everything,
            holdings=tuple(inspector.holdings),
            module_classes=dict(self.stacks.names.classes),
            unused_gradients=inspector.unused_gradients,
            dense_tables=inspector.dense_tables,
            anomaly_mode=self.anomaly_mode,
            recompile_reasons=tuple(dynamo.recompile_reasons()[self.recompiles_before :]),
        )

    @property
    def device(self) -> str:
        """The first of those that the inspected steps used."""
        peaks = (inspected.peak for inspected in self.inspector.inspections)
        return max(peaks, key=lambda peak: peak.nbytes, default=Peak()).device.partition(",")[0]

    def _count_threads(self) -> None:
        self.load.threads = threads_to_feed(self.device) or self.threads

    def _release(self) -> None:
        global _active
        _active, self._thread = None, None
        try:
            self.inspector.finish()
        finally:
            self._follower.detach()
            self._sampler.stop()

    def _wait_for_work(self, frame: FrameType) -> None:
        """The program may still set CUDA_VISIBLE_DEVICES, which has no effect once the profiler has run."""
        self._is_waiting = True
        self._listening.enter_context(training.before_operators(self._operator_called))
        self._follower.attach(frame)

    @own_work
    def _operator_called(self, frame: FrameType) -> None:
        self._has_tensors = True
        if profiler.would_start_the_driver():
            self.inspector.saw_everything = False
        else:
            self._stop_waiting(frame)

    def _stop_waiting(self, frame: FrameType) -> None:
        self._is_waiting = False
        self._listening.close()
        self.inspector.begin(frame)

    def _sampled(self) -> bool:
        self._workers.collect()
        return True

    def _is_watched(self) -> bool:
        return threading.get_ident() == self._thread and not dynamo.is_being_traced()

    @own_work
    def _module_called(self, module: nn.Module, caller: FrameType) -> None:
        key = id(module), id(caller.f_code)
        if (nested := self._nested.get(key)) or self._backward_depth or not self._is_watched():
            return
        if nested is None:
            if len(self._nested) > _MOST_CALL_SITES:
                self._nested.clear()
            around = self.stacks.frames(caller, Role.MODULE)
            has_weights = next(nn.Module.parameters(module), None) is not None
            self._nested[key] = nested = (
                bool(around) or not has_weights or isinstance(module, torch.fx.GraphModule)
            )
            self._name(module, caller, around, search=not nested)
        if not nested:
            line = self.stacks.users_line(caller)
            self._hear(Marker.MODEL, (line, id(module)), caller, line)
            may_look = not (self.inspector.is_inspecting or profiler.is_capturing_a_graph())
            self._calls.hear(module, line, training.arguments_of_the_call, may_look)
            if torch.is_grad_enabled() and not (module.training and Marker.BACKWARD in self.steps.series):
                self.inspector.await_the_result(line)

    def _name(self, module: nn.Module, caller: FrameType, around: list[FrameType], search: bool) -> None:
        names = self.stacks.names
        if search and module not in names and self._searches < _MOST_SEARCHES:
            self._searches += 1
            self.inspector.look_around(caller)
        if module not in names:
            outer = [names.of(around[0].f_locals.get("self"))] if around else []
            names.add(module, ".".join([*outer, type(module).__name__]))

    @contextmanager
    @own_work
    def _backward(self, outputs: Any) -> Iterator[None]:
        if not self._is_watched():
            yield
            return
        line = self.stacks.users_line(sys._getframe())  # in a variable, this frame would keep itself alive
        self.anomaly_mode |= torch.is_anomaly_enabled()
        self.first_work = self.first_work or clock.now()
        with ExitStack() as leaving:
            self.inspector.follow_backward(outputs, line, leaving)
            self._backward_depth += 1
            try:
                yield
            finally:
                self._backward_depth -= 1
        if not self._backward_depth:
            self._hear(Marker.BACKWARD, line, sys._getframe(), line)

    @own_work
    def _optimizer_stepped(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        if self._is_watched() and not self._backward_depth:
            weights = (id(weight) for group in optimizer.param_groups for weight in group["params"])
            line = self.stacks.users_line(frame)
            self._hear(Marker.OPTIMIZER, (line, next(weights, 0)), frame, line)

    def _turned(self, frame: FrameType) -> None:
        """A loop has jumped back to its head."""
        if self._limit and self._limit.is_ending:
            self._limit.on_turn(frame)
        elif self.steps.leading is Marker.LOOP:
            line = Line(frame.f_code.co_filename, frame.f_lineno)
            if self._sources.heads_an_outer_loop(line) and self._is_outermost(frame):
                self._hear(Marker.LOOP, line, frame, line)
        self.inspector.stop_paused()
        self._release_tracing()

    def _lines(self, frame: FrameType | None) -> list[Line]:
        return [Line(f.f_code.co_filename, f.f_lineno) for f in self.stacks.frames(frame, Role.USERS)]

    def _is_outermost(self, frame: FrameType) -> bool:
        return not any(map(self._sources.loop_around, self._lines(frame.f_back)))

    def _hear(self, marker: Marker, origin: Hashable, frame: FrameType, line: Line) -> None:
        if profiler.is_capturing_a_graph():  # which records a step, and does not run it
            return
        if self._is_waiting and (marker is not Marker.LOOP or self._has_tensors):
            self._stop_waiting(frame)
        now, led = clock.now(), self.steps.leading
        is_beat = self.steps.hear(marker, origin, now)
        if marker is not Marker.LOOP and self.first_work is None:
            self.first_work = now
            if (
                not (self._limit and self._limit.steps <= WARM_UP)
                and torch.is_grad_enabled()
                and self._sources.in_training_loop(self._lines(frame))
            ):
                self.inspector.skip_the_first_step()
        if marker > led:
            self._sampler.look_closely()
        if is_beat and self._limit:
            self._limit.on_beat(frame, self.steps, self._follower, self._sources)
        if is_beat and not self._is_waiting:
            self.threads = torch.get_num_threads()
            self.inspector.on_beat(frame, marker, self.steps.count, is_new=marker > led)
        elif marker is Marker.MODEL:
            self.inspector.on_model_call(frame, line)

    def _release_tracing(self) -> None:
        """Take the trace function off, unless an inspection, the limit or a search for a loop needs it."""
        if (
            self._follower.journal is not None
            or self.inspector.is_paused
            or self._limit
            and self._limit.is_ending
        ):
            return
        if self.steps.leading is Marker.LOOP:
            turns = self.steps.series.get(Marker.LOOP)
            settled = turns is not None and turns.count > 2 * WARM_UP and turns.seconds > SETTLED_S
            if self._limit or not (settled or clock.now() > self.started + LOOP_SEARCH_S):
                return
        self._follower.detach()

    @own_work
    def _profiler_created(self) -> None:
        if threading.get_ident() == self._thread:
            self.inspector.make_way()

    @own_work
    def before_fork(self) -> None:
        if threading.get_ident() == self._thread:
            self.inspector.interrupt()  # the child would inherit a profiler that nobody stops

    def in_child(self) -> None:
        global _active
        _active, self._thread = None, None
        self._follower.detach()
        self._listening.close()
        self._sampler.restore_switch_interval()
        self._workers.after_fork()


def _before_fork() -> None:
    if _active:
        _active.before_fork()


def _in_child() -> None:
    if _active:
        _active.in_child()


if hasattr(os, "register_at_fork"):  # these cannot be taken back, so they serve every session
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
