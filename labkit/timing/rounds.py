"""One race: a first call of each variant, the warm-up, and then samples in shuffled rounds."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from labkit.core import clock
from labkit.core.agreement import Tolerance
from labkit.core.call import Call, require_work_done
from labkit.core.devices import AllocationWatch, accelerators_of
from labkit.core.reach import Found, instances, is_weight, names_of_tensors, reach
from labkit.core.repeats import discovering
from labkit.core.settings import preserved_rng
from labkit.core.snapshot import Snapshot, restoring
from labkit.core.trees import tensors_in
from labkit.core.values import fingerprint
from labkit.internals import profiler
from labkit.timing.buffers import Array, Buffers, fill_with_other_values
from labkit.timing.checking import Check, Outcome
from labkit.timing.inputs import Arguments, Inputs
from labkit.timing.results import Timing
from labkit.timing.stopping import UntilBudget

Variants = Mapping[str, Callable[..., Any]]

# A sample is long against the clock and a synchronisation, and short against a scheduler's time slice, so
# that an interruption spoils few rounds and the median ignores them.
CPU_SAMPLE_S = 3e-4
DEVICE_SAMPLE_S = 2e-3
WARM_CALLS = range(2, 12)  # after the first. TorchScript optimizes on its second call, its backward later

_PROFILED = (
    "This process has profiled the GPU, and the profiler stays attached, which slows every launch a little. "
    "To race tiny kernels, start a new process and race before any xray."
)


class VariantFailed(RuntimeError):
    """A variant raised. The original error, with its traceback, is the `__cause__`."""


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failure = VariantFailed(f"Variant {name!r} raised {type(error).__name__}: {error}")
        if short_form := getattr(error, "_render_traceback_", None):  # which IPython shows in place of frames
            vars(failure)["_render_traceback_"] = short_form
        raise failure from error


class Race:
    """Leaving its `with` block puts back the objects among the arguments, and with `restore` everything."""

    def __init__(self, variants: Variants, inputs: Callable[[], Arguments], restore: bool) -> None:
        self.variants, self.restoring = variants, restore
        self.snapshot: Snapshot | None = None
        self._make_inputs = inputs
        self.first_call: dict[str, float] = {}
        self.mutates: dict[str, bool] = {}
        self.calls: dict[str, int] = {}
        self.samples: dict[str, list[float]] = {name: [] for name in variants}
        self.rounds = 0  # those that are complete: an interrupt can leave a sample more
        self.devices: list[torch.device] = []
        self._shared: Call | None = None  # the arguments of every call, if no variant changes them
        self._reached: dict[str, list[Found]] = {}
        self._weights: dict[str, dict[int, tuple[str, Tensor]]] = {}

    def __enter__(self) -> Race:
        with ExitStack() as undo:
            if self.restoring:
                self.snapshot = undo.enter_context(restoring((self._make_inputs, *self.variants.values())))
            self._prepare(undo)
            self._undo = undo.pop_all()
        return self

    def _prepare(self, undo: ExitStack) -> None:
        self.inputs = Inputs(self._make_inputs, next(iter(self.variants.values())))
        shared = self.inputs.template.shared()
        if self.snapshot:
            self.snapshot.add(shared)
        elif objects := [obj for obj in self.inputs.objects if not isinstance(obj, Tensor | Iterator)]:
            self.snapshot = Snapshot({"the arguments": objects})
            undo.callback(self.snapshot.restore)
        for name, fn in self.variants.items():
            found = self._reached[name] = reach(fn, shared)
            self._use(accelerators_of(instances(Tensor, found)))
            paths = names_of_tensors(found) if self.restoring else {}
            weights = filter(is_weight, instances(Tensor, found))
            self._weights[name] = {id(t): (paths.get(id(t), ""), t) for t in weights}
        self._fingerprints = self._fingerprint_weights()

    def __exit__(self, *error: object) -> None:
        self._shared = None
        self._undo.close()

    def _fingerprint_weights(self) -> dict[int, object]:
        everyones = {key: t for weights in self._weights.values() for key, (_, t) in weights.items()}
        return {key: fingerprint(t) for key, t in everyones.items()}

    def _use(self, devices: list[torch.device]) -> None:
        self.devices = list(dict.fromkeys(self.devices + devices))

    def _from_the_start(self, name: str) -> Call:
        if self.snapshot:
            self.snapshot.restore()
        return self.inputs.fresh(self.variants[name])

    def start(
        self, checked: list[str], allowed: Tolerance, lossy: Collection[str]
    ) -> tuple[dict[str, tuple[str, ...]], dict[str, float]]:
        """Call each variant once, the `checked` ones first. Returns `compared` and `errors`."""
        check = self._checker(allowed, lossy) if len(checked) > 1 else None
        buffers, self._reached = Buffers(self._reached), {}
        for name in dict.fromkeys([*checked, *self.variants]):
            self._call_first(name, check if name in checked else None, buffers)
        return (check.compared, check.errors) if check else ({}, {})

    def _checker(self, allowed: Tolerance, lossy: Collection[str]) -> Check:
        def operators_of(name: str) -> list[str]:
            with _naming(name):
                return profiler.operators_run_by(self._from_the_start(name).run)

        template = None if self.inputs.objects else self.inputs.template
        return Check(allowed, lossy, template, self._weights if self.restoring else {}, operators_of)

    def _call_first(self, name: str, check: Check | None, buffers: Buffers) -> None:
        with preserved_rng():  # every variant draws the same dropout mask
            call = self._from_the_start(name)
            changed, job = self.inputs.watch(call), call.job
            if self.restoring and self.snapshot:
                job = functools.partial(discovering, self.snapshot, job)
            if check:
                buffers.before(name, call)
            allocations = AllocationWatch()
            with _naming(name):
                self.first_call[name], result = clock.time_one(job)
            require_work_done(result, f"Variant {name!r}")
            self.mutates[name] = changed()
            self._use(allocations.used() + accelerators_of(tensors_in((call.arguments, result))))
            if not check:
                return
            shared = buffers.after(name, call, result, check.template)
            check.add(name, check.outcome_of(call, result), tensors_in((call.arguments, result)))
        if check.reference not in (None, name) and (shared or buffers.arguments):
            expected, outcome = (
                self._call_on_other_contents(each, check, shared, buffers.arguments)
                for each in (check.reference, name)
            )
            check.add_from_other_contents(name, outcome, expected)

    def _call_on_other_contents(
        self, name: str, check: Check, shared: list[Array], arguments: set[int]
    ) -> Outcome:
        """This call is labkit's own, so it is taken back."""
        with preserved_rng():
            call = self._from_the_start(name)
            with restoring((call.job, shared)) as snapshot, _naming(name):
                shared = [array for array in shared if not snapshot.is_another_threads(array)]
                given = tensors_in(call.arguments)
                fill_with_other_values([*shared, *(given[position] for position in arguments)])
                return check.outcome_of(call, call.run())

    def _sample(self, name: str, calls: int) -> float:
        fn = self.variants[name]
        if self.snapshot:
            self.snapshot.rewind()
        if self._shared:
            jobs = [replace(self._shared, fn=fn).job] * calls
        else:
            jobs = [self.inputs.fresh(fn).job for _ in range(calls)]
        with _naming(name):
            return clock.time_calls(jobs, self.devices)

    def _most_calls(self) -> int:
        """In one sample. State can be put back between samples, and not between the calls of one."""
        if self.snapshot and self.snapshot.changed:
            return 1
        return 100_000 if self._shared else self.inputs.batch_limit

    def warm_up(self, report: Callable[[], None]) -> None:
        # If one variant needs fresh inputs, all get them: otherwise they would find different caches.
        if not any(self.mutates.values()):
            self._shared = self.inputs.template.copy()
        shared_changed = self.inputs.watch(self._shared) if self._shared else bool
        for name in self.variants:
            report()
            self._warm_up(name)
            if self._shared and shared_changed():  # it wrote only from its second call on
                self._shared, self.mutates[name] = None, True
        self.calls = {name: min(calls, self._most_calls()) for name, calls in self.calls.items()}

    def _warm_up(self, name: str) -> None:
        """Call until the time stops falling, then choose how many calls make a sample."""
        best = math.inf
        for count in range(1, WARM_CALLS.stop):
            if self.snapshot and count <= 2:
                self.snapshot.restore()  # which learns what `rewind` has to put back
            seconds = self._sample(name, 1)
            settled, best = 0.5 * best < seconds < 2 * best, min(best, seconds)
            if settled and count >= WARM_CALLS.start + 2 * (best < 0.02):
                break
        target, limit, calls = DEVICE_SAMPLE_S if self.devices else CPU_SAMPLE_S, self._most_calls(), 1
        while calls < limit and calls * best < target:
            calls = min(limit, 2 * calls)
            best = min(best, self._sample(name, calls))
        self.calls[name] = calls

    def run(self, budget_s: float, rule: UntilBudget, report: Callable[[float], None]) -> None:
        order, shuffler = list(self.variants), random.Random()
        for done in clock.rounds(budget_s, rule.fewest_rounds):
            report(done)
            shuffler.shuffle(order)
            for name in order:
                self.samples[name].append(self._sample(name, self.calls[name]))
            self.rounds += 1
            if not (order := rule.still_needed(self.samples, order)):
                break

    def timing(self, name: str) -> Timing:
        samples = tuple(self.samples[name][: self.rounds])
        return Timing(samples, self.calls[name], self.first_call[name], self.mutates[name])

    def changed_weights(self) -> int:
        return sum(now != self._fingerprints[key] for key, now in self._fingerprint_weights().items())

    def notes(self) -> tuple[str, ...]:
        profiled = any(device.type in profiler.attached_to for device in self.devices)
        return (*(self.snapshot.notes() if self.snapshot and self.restoring else ()), *[_PROFILED] * profiled)
