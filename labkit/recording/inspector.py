"""Decides which steps to inspect, and keeps what the inspections found.

The first inspection begins with the program, in case there is only one step. It is dropped when the model
turns out to run in a training loop. The second takes the second step, and replaces the first. Later ones must
fit into `BUDGET`, and come ever more rarely.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch

from labkit.core import clock
from labkit.core.frames import Line
from labkit.core.interrupts import guarded
from labkit.core.reach import Found
from labkit.core.settings import no_collections
from labkit.internals import nodes, profiler
from labkit.memory.inventory import inventory_of
from labkit.memory.recording import Are
from labkit.recording import holdings
from labkit.recording.data import Holdings, Inspected, Marker
from labkit.recording.following import Follower
from labkit.recording.frames import Role, Stack
from labkit.recording.inspection import EVENT_S, Inspection
from labkit.recording.reading import read_inspection
from labkit.recording.sources import Sources
from labkit.recording.stacks import Stacks, own_work

BUDGET = 0.03  # of the time so far, for all but the first two inspections
SECOND_STEP_S = 0.04  # an inspection takes in a second step if that costs less, to see what is repeated
PENDING_EVENTS = 15_000  # how long to wait for the backward pass of a model that runs with gradients
MOST_RETRIES = 6
MOST_LOGGED = (
    25_000  # operators and releases, where a GPU's trace counts too. Past this no further step is inspected
)
FEWEST_LOOKS = 3  # at the variables, after steps 2, 4 and 8. Later ones must be quick, or fit into the budget
QUICK_LOOK_S = 0.2
_FIRST_STEP_HOLDS = {Marker.MODEL: 64, Marker.BACKWARD: 1}  # beats, before an optimizer's is given up on


class Inspector:
    def __init__(
        self, sources: Sources, follower: Follower, roots: dict[str, Any], ended: Callable[[], None]
    ) -> None:
        self.inspections: list[Inspected] = []
        self.holdings: list[Holdings] = []
        self.unused_gradients: dict[str, int] = {}
        self.dense_tables: dict[str, tuple[int, float]] = {}
        self.periods: list[tuple[float, float]] = []  # in which the program was slowed down
        self.met_another_profiler = False
        self.saw_everything = True  # whether the profiler ran from the start to the end
        self._stacks, self._follower, self._roots, self._ended = follower.stacks, follower, roots, ended
        self._sources = sources
        self._open: Inspection | None = None
        self._paused: Inspection | None = None  # ended where its profiler could not be stopped
        self._first: Inspection | None = None  # read only if no later one replaces it
        self._on_beat = self._starting = False
        self._wanted, self._retries = True, 0
        self._born = self._opened = clock.now()
        self._spent = self._last_cost = self._look_s = 0.0
        self._step = self._next_step = 0
        self._awaits_a_step = False  # the first inspection was dropped, and the first step is not over
        self._next_look = 2
        self._nodes_at_beats = (0, 0)  # the position of the next node, at the last two beats
        self._call_sites: set[Line] = set()

    @contextmanager
    def _at_work(self) -> Iterator[None]:
        start = clock.now()
        try:
            with no_collections():  # a full collection takes longer than all of this work
                yield
        finally:
            self._spent += clock.now() - start

    def _can_afford(self, seconds: float) -> bool:
        has_room = sum(len(done.log) + 5 * len(done.marks) for done in self.inspections) < MOST_LOGGED
        return has_room and self._spent + seconds < BUDGET * (clock.now() - self._born)

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        """For labkit's own work, whose time no place is charged for."""
        journal, self._follower.journal = self._follower.journal, None
        stood = journal and journal.pause()
        try:
            with self._follower.suspended():
                yield
        finally:
            self._follower.journal = journal
            if journal:
                journal.go_back(stood)

    def look_around(self, frame: FrameType) -> list[Found]:
        with self._unwatched():
            found = holdings.look_around(self._stacks.frames(frame, Role.USERS), self._roots)
            self._stacks.names.add_variables(found)
            return found

    @guarded
    def begin(self, frame: FrameType, on_beat: bool = False, found: list[Found] | None = None) -> None:
        if self.met_another_profiler or not self.stop_paused() or profiler.profiler_is_running():
            return
        if profiler.is_capturing_a_graph():
            return
        self._opened, spent = clock.now(), self._spent
        with self._at_work():
            before = inventory_of(self.look_around(frame) if found is None else found)
            seen = self._stacks.here(_outside_labkit(frame, self._stacks))
            self._open = Inspection(
                before, self._stacks, seen or Stack(), self._nodes_at_beats[0], self.interrupt
            )
            self._on_beat = on_beat
            self._starting = True
            try:
                self._open.start()
            finally:
                self._starting = False
        self._last_cost = self._spent - spent
        self._follower.journal = self._open
        self._follower.attach(frame)

    @guarded
    def skip_the_first_step(self) -> None:
        if self._open is not None and self._open.stop_profiler():
            self._open = self._follower.journal = None
            self._awaits_a_step, self.saw_everything = True, False
            self._ended()

    def follow_backward(self, outputs: Any, line: Line, leaving: ExitStack) -> None:
        if self._open is not None:
            with self._follower.suspended():
                self._open.follow_backward(outputs, line, leaving)

    def on_model_call(self, frame: FrameType, line: Line) -> None:
        """A line that is new, such as the first validation, has not been in any inspected step."""
        is_new = line not in self._call_sites and self._open is None
        if (
            is_new
            and not self._awaits_a_step
            and self._retries < MOST_RETRIES
            and (self._wanted or self._can_afford(0))
        ):
            self.begin(frame)
        if self._open is not None:
            self._call_sites.add(line)

    def on_beat(self, frame: FrameType, marker: Marker, step: int, is_new: bool) -> None:
        if is_new or step < self._step:  # what was inspected so far was only a part of a step, or no step
            self._wanted, self._retries, self._next_look, self.holdings = True, 0, 2, []
            self._on_beat, self._nodes_at_beats = False, (0, 0)
        self._step, found = step, None
        self._nodes_at_beats = self._nodes_at_beats[1], nodes.next_position()
        if self._awaits_a_step:
            if step <= _FIRST_STEP_HOLDS.get(marker, 0):
                return
            self._awaits_a_step = False
        if self._open is not None and not self._goes_on(self._open, marker, step, frame):
            found = self._end(frame)
        may_look = len(self.holdings) < FEWEST_LOOKS or self._look_s < BUDGET * (clock.now() - self._born)
        if step >= self._next_look and (may_look or self._look_s < QUICK_LOOK_S):
            found = self._take_stock(frame, found)
        is_due = self._wanted or (step >= self._next_step and self._can_afford(self._last_cost))
        if self._open is None and is_due:
            self.begin(frame, on_beat=True, found=found)
        if self.is_paused:
            self._follower.attach(frame)  # for the next turn of a loop, where the profiler can be stopped

    @property
    def is_inspecting(self) -> bool:
        return self._open is not None or self.is_paused

    def await_the_result(self, line: Line) -> None:
        if self._open is not None:
            self._open.await_the_result(line)

    @property
    def is_paused(self) -> bool:
        return self._paused is not None

    def _goes_on(self, inspection: Inspection, marker: Marker, step: int, frame: FrameType) -> bool:
        if self._on_beat:
            inspection.end_step(step)
            is_cheap = inspection.events * EVENT_S < SECOND_STEP_S
            return inspection.steps == 1 and inspection.whole and (is_cheap or inspection.missed_a_forward)
        if marker is Marker.MODEL and torch.is_grad_enabled():  # a cell may run many times before a backward
            files = {running.f_code.co_filename for running in self._stacks.frames(frame, Role.USERS)}
            if any(self._sources.mentions(filename, "backward") for filename in files):
                return inspection.events < PENDING_EVENTS
        return marker is not Marker.OPTIMIZER and step == 1  # a higher marker may still come

    @guarded
    def _take_stock(self, frame: FrameType, found: list[Found] | None) -> list[Found]:
        start = clock.now()
        with self._at_work(), self._unwatched():
            found = self.look_around(frame) if found is None else found
            self.holdings = [*self.holdings, holdings.holdings_of(found, self._step)]
        self._next_look, self._look_s = 2 * self._step, clock.now() - start
        self.periods.append((start, clock.now()))
        return found

    @guarded
    def _end(self, frame: FrameType | None, anywhere: bool = False) -> list[Found] | None:
        """With a frame, its variables say what the new memory has become, such as optimizer state."""
        inspection, self._open, self._follower.journal = self._open, None, None
        assert inspection is not None
        inspection.pause()
        self.saw_everything &= anywhere and inspection.whole
        found, spent = None, self._spent
        with self._at_work(), self._follower.suspended():
            if frame is not None:
                found = self.look_around(frame)
                for address, known in inventory_of(found).blocks.items():
                    if known.block.kind != "inputs and others":
                        inspection.mark(Are(known.block.kind, [address]))
                names = self._stacks.names
                self.unused_gradients = holdings.unused_gradients(found, names) or self.unused_gradients
                self.dense_tables = holdings.dense_tables(found, names) or self.dense_tables
            self._paused = inspection
            self.stop_paused(anywhere)
        self._last_cost += self._spent - spent
        self.periods.append((self._opened, clock.now()))
        self._ended()
        return found

    def stop_paused(self, anywhere: bool = False) -> bool:
        if (inspection := self._paused) is None:
            return True
        if not inspection.stop_profiler(anywhere):
            return False
        self._paused = None
        # The first step is often the one with an evaluation, so one that was too long gets a second chance.
        was_cut = not (inspection.whole or self._retries)
        is_a_stopgap = self._wanted and (was_cut or not self._on_beat)
        if inspection.compiled or is_a_stopgap:
            self._retries += self._on_beat or inspection.compiled
            self._wanted = self._wanted and self._retries < MOST_RETRIES
            self._first = self._first if inspection.compiled and self._first else inspection
        else:
            if self._wanted:
                self.inspections, self._first = [], None
            self.inspections.append(read_inspection(inspection))
            self._wanted, self._next_step = False, 3 * self._step
        return True

    @own_work
    def interrupt(self) -> None:
        if self._open is not None:
            self._open.whole = False
            self._end(None)

    def make_way(self) -> None:
        """The program is about to start a profiler of its own, and torch can run only one."""
        if not self._starting:
            self.met_another_profiler = True
            self.interrupt()
            self.stop_paused(anywhere=True)

    def finish(self) -> None:
        if self._open is not None:
            is_a_leftover = self._on_beat and not self._open.steps  # what came after the last step
            if is_a_leftover and (self._first or self.inspections):
                self._follower.journal = None
                self._open.stop_profiler(anywhere=True)
                self.periods.append((self._opened, clock.now()))
                self._open = None
            else:
                self._end(None, anywhere=True)
        self.stop_paused(anywhere=True)
        if self._first is not None and not self.inspections:
            self.inspections.append(read_inspection(self._first))
        self._first, self._roots = None, {}


def _outside_labkit(frame: FrameType, stacks: Stacks) -> FrameType | None:
    ours = stacks.frames(frame, Role.WATCHING)
    return ours[-1].f_back if ours else frame
