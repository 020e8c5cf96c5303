"""What the inspected steps say: the operators of each place, and the memory at the peak."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from labkit.core.frames import Line
from labkit.diagnosis.dataflow import Dataflow, Remark, Run
from labkit.diagnosis.gpu_times import Timed, with_gpu_times
from labkit.diagnosis.operators import family_of
from labkit.diagnosis.places import Place, Places, recomputes
from labkit.internals.operator_log import TensorSeen
from labkit.recording.data import Inspected, Peak, Released, Stretch
from labkit.recording.seconds import Seconds


class Spot(NamedTuple):
    """A place in the forward direction, or one of the backward nodes that it made."""

    place: Place
    backward_at: Line | None = None  # the line that started the backward pass
    node: str = ""
    is_recomputed: bool = False  # by a checkpoint


@dataclass
class Use:
    """All calls of one operator at one spot."""

    calls: int = 0
    seconds: float = 0.0
    device_seconds: float = 0.0
    waited_seconds: float = 0.0
    allocated: int = 0
    inputs: tuple[TensorSeen, ...] = ()  # of its first call. Not read in backward or in an optimizer
    in_counted_step: bool = False

    @property
    def dtype(self) -> torch.dtype | None:
        """Of its widest floating-point input. A Python number counts for nothing."""
        floats = [tensor.dtype for tensor in self.inputs if tensor.shape and tensor.dtype.is_floating_point]
        return max(floats, key=lambda dtype: dtype.itemsize, default=None)


class Evidence:
    def __init__(self, inspections: Sequence[Inspected], places: Places) -> None:
        self._places, self._spots = places, dict[Stretch, Spot]()
        self.seconds: Seconds[Spot] = Seconds()
        self.profiled_seconds: Seconds[Spot] = Seconds()
        self.nodes: Counter[Spot] = Counter()
        self.steps: Counter[Spot] = Counter()  # in how many steps' worth of inspections it was seen
        self.uses: dict[Spot, dict[str, Use]] = defaultdict(lambda: defaultdict(Use))
        self.remarks: dict[tuple[Place, str], Remark] = {}
        self.peak = max((done.peak for done in inspections), key=lambda peak: peak.nbytes, default=Peak())
        self.whole = all(done.first_step for done in inspections)
        # The step whose operators are counted: the first that the profiler saw whole.
        counted = next((done for done in inspections if done.first_step), None)
        self.first_step = counted.first_step if counted else None
        self.counted_operators: list[Timed] = []
        for done in inspections:
            self._add(done, done.first_step.operators if done is counted and done.first_step else 0)

    def spot_of(self, stretch: Stretch) -> Spot:
        if stretch not in self._spots:
            place, is_recomputed = self._places(stretch.stack).place, False
            if stretch.inside is not None:
                # A library's code that runs in backward belongs to the line that made the running node.
                is_outside = place.line == stretch.backward_at
                maker = self._places(stretch.inside).place
                place = place._replace(lines=maker.lines if is_outside else place.lines, phase="forward")
                is_recomputed = recomputes(stretch.stack)
            self._spots[stretch] = Spot(place, stretch.backward_at, stretch.node, is_recomputed)
        return self._spots[stretch]

    def _add(self, done: Inspected, counted: int) -> None:
        for stretch, seconds in done.seconds.items():
            self.seconds[spot := self.spot_of(stretch)] += seconds
            self.profiled_seconds[spot] += done.profiled_seconds.get(stretch, 0)
        for stretch, count in done.nodes.items():
            self.nodes[self.spot_of(stretch)] += count
        self.steps.update(dict.fromkeys(map(self.spot_of, done.seconds), done.steps))
        dataflow = Dataflow(done.weights)
        for timed in with_gpu_times(done):
            if isinstance(timed, Released):
                dataflow.freed(timed.pointer)
                continue
            event = timed.operator
            spot = self.spot_of(event.stretch)
            use = self._count(spot, timed)
            if len(self.counted_operators) < counted:
                self.counted_operators.append(timed)
                use.in_counted_step = True
            if spot.backward_at is None and spot.place.phase != "optimizer":
                use.inputs = use.inputs or event.inputs[:4]
                writes = event.name.endswith("_") and family_of(event.name) != "view"
                written = event.inputs[: event.first_argument] if writes else ()
                run = Run(spot.place, event.name, event.inputs, on_gpu=timed.device_seconds > 0)
                dataflow.ran(run, written, event.options, dict(event.outputs))
        self.remarks |= dataflow.finish()

    def _count(self, spot: Spot, timed: Timed) -> Use:
        operator = timed.operator
        use = self.uses[spot][operator.name]
        use.calls += 1
        use.seconds += operator.seconds
        use.device_seconds += timed.device_seconds
        use.waited_seconds += timed.waited_seconds
        use.allocated += sum(nbytes for _, nbytes in operator.outputs)
        return use
