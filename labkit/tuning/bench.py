"""Runs the step under a choice, always from the same state: to see what it does, and to measure it."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from labkit.core import clock
from labkit.core.call import Call
from labkit.core.devices import about, accelerators_of
from labkit.core.interrupts import interruptible
from labkit.core.reach import instances, is_weight, names_of_tensors, reach
from labkit.core.repeats import Repeats, repeating
from labkit.core.results import TooLarge
from labkit.core.trees import tensors_in
from labkit.core.values import grad_of
from labkit.edits.proof import Values, values_of
from labkit.internals import dynamo
from labkit.internals.base import replaced
from labkit.internals.profiler import profiler_is_running
from labkit.machine.load import threads_to_feed, watching_load
from labkit.memory import NoMemory, footprint
from labkit.timing import Comparison
from labkit.timing.results import Timing
from labkit.timing.rounds import DEVICE_SAMPLE_S
from labkit.timing.statistics import FEWEST_ROUNDS
from labkit.tuning import checking
from labkit.tuning.checking import BUFFERS, GRADIENTS, OUTPUTS, STEPS, WEIGHTS, Observation
from labkit.tuning.choices import Choice, Code
from labkit.tuning.naming import Names
from labkit.tuning.remedies import Remedy
from labkit.tuning.survey import survey
from labkit.tuning.updates import SameGradients, gradient_of

R = TypeVar("R")

QUICK_S = 0.05  # a quicker step gets an untimed call before each sample, which warms the caches
MOST_CALLS = 64  # in one sample
MOST_SKIPPED = 32  # steps of a GradScaler, which halves its scale in each


class Observed(NamedTuple):
    values: Observation
    seconds: list[float]  # of each step. The first includes applying the remedies
    compiles_again: bool  # even the last step made the compiler run
    graphs_compiled: int
    graphs_replayed: int


def _elements_reached(call: Call) -> int:
    tensors = instances(Tensor, reach(call.job))
    return sum(t.numel() for t in tensors if not nn.parameter.is_lazy(t))


def _settle_the_scale(call: Call, scalers: list[torch.amp.GradScaler], scales: list[float]) -> bool:
    """A new GradScaler skips the optimizer until its scale fits. Step until then, and say if it had to."""
    for taken in range(MOST_SKIPPED):
        before, scales = scales, [scaler.get_scale() for scaler in scalers]
        if all(now >= then for now, then in zip(scales, before, strict=True)):
            return taken > 0
        call.copy().run()
    return True


@contextmanager
def bench_for(call: Call) -> Iterator[Bench]:
    """A first step may create the optimizer's state or fill a cache. Then every run starts after it."""
    with ExitStack() as stack:
        repeats, before = stack.enter_context(repeating(call)), _elements_reached(call)
        scalers = instances(torch.amp.GradScaler, repeats.snapshot.found)
        scales = [scaler.get_scale() for scaler in scalers]
        repeats.learn()
        if _settle_the_scale(call, scalers, scales) or _elements_reached(call) > before:
            modules = repeats.modules  # with those that were found only as they ran
            repeats = stack.enter_context(repeating(call))
            repeats.snapshot.add({"the models": modules})
        bench = Bench(repeats)
        stack.enter_context(dynamo.on_warning(lambda _: None))
        yield bench


@interruptible
def _call_beside(job: Callable[[], Any], models: list[nn.Module]) -> Any:
    """As an argument, a model counts in `footprint` even if no walk from the step would find it."""
    return job()


class Bench:
    def __init__(self, repeats: Repeats) -> None:
        self.repeats, self.step = repeats, survey(repeats)
        repeats.snapshot.restore()
        paths = names_of_tensors(repeats.snapshot.found)
        self._weights = self._labelled(filter(is_weight, repeats.tensors), paths)
        owners = {
            id(t): (layer, n) for layer in self.step.layers() for n, t in layer.named_buffers(recurse=False)
        }
        buffers = self._labelled((getattr(*owner) for owner in owners.values()), paths)
        self._buffers = {label: owners[id(t)] for label, t in buffers.items()}
        self._devices = accelerators_of([*repeats.tensors, *tensors_in(repeats.call.arguments)])
        self._names, self._codes = Names(), dict[tuple[Choice, bool], Code]()
        self._isolation = dynamo.Isolation(self.step.codes)
        self._same_gradients = SameGradients({id(t): label for label, t in self._weights.items()})
        self.start = {
            GRADIENTS: self._gradients(self._weights),
            BUFFERS: self._buffer_values(),
            WEIGHTS: self._weight_values(),
        }

    @staticmethod
    def _labelled(tensors: Iterable[Tensor], paths: dict[int, str]) -> dict[str, Tensor]:
        labelled: dict[str, Tensor] = {}
        for t in tensors:
            label = f"`{paths.get(id(t)) or 'a tensor'}`"
            labelled[label + f" ({len(labelled)})" * (label in labelled)] = t
        return labelled

    @staticmethod
    def _gradients(tensors: dict[str, Tensor]) -> Values:
        return {k: v for label, t in tensors.items() for k, v in gradient_of(label, grad_of(t)).items()}

    def _buffer_values(self) -> Values:
        """Looked up each time, since a step or a remedy may replace a buffer with a new tensor."""
        found = (
            (f"the buffer {label}", getattr(layer, name)) for label, (layer, name) in self._buffers.items()
        )
        return {k: v for label, t in found for k, v in values_of(label, t).items()}

    def _weight_values(self) -> Values:
        found = ((f"the update of {label}", t) for label, t in self._weights.items())
        return {k: v for label, t in found for k, v in values_of(label, t).items()}

    def code_of(self, choice: Choice, steady: bool = False) -> Code:
        """Written when it is first needed, which is with everything put back."""
        if (choice, steady) not in self._codes:
            self._codes[choice, steady] = Code(choice, self.repeats.call.fn, self._names)
        return self._codes[choice, steady]

    def _under(
        self,
        choice: Choice,
        copies: int,
        work: Callable[[list[Call]], R],
        steady: bool = False,
        hosts: Sequence[Remedy] = (),
    ) -> R:
        """Run the choice's code, do the `work` on copies of the call, and undo the code."""
        call, code = self.repeats.call, self.code_of(choice, steady)
        calls = [call.copy() for _ in range(copies)] if self.repeats.mutates else [call.copy()] * copies
        # Each version is compiled apart, so that together they never reach the recompile limit.
        seen = frozenset(remedy.name for remedy in choice.remedies if remedy.seen_by_the_compiler)

        def run() -> R:
            with self._isolation.entered((seen, steady)), code.applied() as fn:
                return work([replace(each, fn=fn) for each in calls])

        for remedy in dict.fromkeys([*hosts, *choice.remedies]):
            run = functools.partial(remedy.hosting, run, remedy in choice.remedies)
        return run()

    def observe(self, choice: Choice, *, steady: bool = False, nudged: bool = False) -> Observed:
        """Take a few steps. `steady` leaves out the noise that a remedy may make in its own way."""
        self.repeats.snapshot.restore()
        with ExitStack() as stack:
            if steady:
                stack.enter_context(checking.steadied(self.step))
            if steady and any(remedy.slow_to_start for remedy in choice.remedies):
                stack.enter_context(dynamo.with_eager_random_numbers())
            if nudged:
                checking.nudge(list(self._weights.values()), self.step)
            start = self._weight_values() if nudged else self.start[WEIGHTS]
            observed = self._under(choice, STEPS, functools.partial(self._take_steps, clock.now()), steady)
        if nudged:
            observed.values[WEIGHTS] = checking.without_nudge(
                observed.values[WEIGHTS], start, self.start[WEIGHTS]
            )
        return observed

    def _take_steps(self, began: float, calls: list[Call]) -> Observed:
        seconds, graphs, results, replays = [], [], [], list[object]()
        applying, same, values = clock.now() - began, self._same_gradients, Observation()
        arguments = {f"argument {n}": t for n, t in enumerate(tensors_in(calls[0].arguments), 1)}

        def counting(replay: Any) -> Any:
            return lambda graph: replays.append(replay(graph))

        with same.installed(self.step.optimizers), replaced(torch.cuda.CUDAGraph, "replay", counting):
            for call in calls:
                graphs.append(dynamo.graphs_compiled())
                same.seconds = 0.0
                time, result = clock.time_one(call.job)
                seconds.append(max(time - same.seconds, time / 100))
                results.append(result)
                if not values:
                    values[OUTPUTS] = values_of("the result", result, is_whole=True)
                    if result is None and self.repeats.mutates:
                        values[OUTPUTS] |= values_of("the arguments", list(arguments.values()))
                    values[GRADIENTS] = self._gradients(self._weights | arguments) | same.real
                    values[BUFFERS] = self._buffer_values()
        # A loop may keep a result, so no later step may write over it.
        values[OUTPUTS] |= values_of("the result, once later steps have run,", results[0])
        values[OUTPUTS] |= values_of(f"the result of step {STEPS}", results[-1])
        values[WEIGHTS] = self._weight_values()
        seconds[0] += applying
        now = dynamo.graphs_compiled()
        return Observed(values, seconds, now > graphs[-1], now - graphs[0], len(replays))

    def peak_bytes(self, choice: Choice) -> int | None:
        """The high-water mark of one step, as in `footprint`. None where that cannot be counted."""
        if not about(self.step.device).reports_allocations or profiler_is_running():
            return None

        def of_the_second(calls: list[Call]) -> int:
            """The first step cannot free the old gradients, which the snapshot keeps alive."""
            calls[0].run()
            return footprint(_call_beside, calls[1].job, self.step.models).high_water_bytes

        self.repeats.snapshot.restore()
        try:
            return self._under(choice, 2, of_the_second)
        except (TooLarge, NoMemory):
            return None

    def calls_in_a_sample(self, seconds: float) -> tuple[int, int]:
        """Untimed and timed. A step that changes anything takes no more in a row than were checked."""
        if seconds > QUICK_S:
            return 0, 1
        if self.repeats.snapshot.changed or self.repeats.mutates:
            return 1, STEPS - 1
        return 1, min(MOST_CALLS, math.ceil(DEVICE_SAMPLE_S / seconds))

    def race(
        self, choices: Sequence[Choice], step_s: float, seconds: float, report: Callable[[], None]
    ) -> Comparison:
        """As `compare` does, in shuffled rounds. Each choice is applied and undone outside the clock."""
        untimed, timed = self.calls_in_a_sample(step_s)

        def sample(calls: list[Call]) -> float:
            for call in calls[:untimed]:
                call.run()
            return clock.time_calls([call.job for call in calls[untimed:]], self._devices)

        samples: dict[Choice, list[float]] = {choice: [] for choice in choices}
        order, shuffler, hosts = list(samples), random.Random(), choices[-1].remedies
        self.repeats.snapshot.restore()
        with watching_load(threads_to_feed(self.step.device)) as load:
            for _ in clock.rounds(seconds, FEWEST_ROUNDS):
                shuffler.shuffle(order)
                for choice in order:
                    report()
                    self.repeats.snapshot.rewind()
                    samples[choice].append(self._under(choice, untimed + timed, sample, hosts=hosts))
        timing = functools.partial(Timing, calls_per_sample=timed, mutates=False)
        return Comparison(
            timings={c.name: timing(tuple(times), first_call=times[0]) for c, times in samples.items()},
            title="",
            device=str(self.step.device),
            threads=torch.get_num_threads(),
            checked=True,
            interrupted=False,
            restored=True,
            disturbed=load.cause,
        )
