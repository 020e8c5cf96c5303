"""The passes of `xray`. Watching slows a call down, so each pass watches one thing."""

from __future__ import annotations

import functools
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from labkit.core import clock
from labkit.core.devices import CPU, AllocationWatch, about, synchronize
from labkit.core.interrupts import run_interruptibly
from labkit.core.repeats import Repeats, at_most
from labkit.core.settings import no_collections
from labkit.core.trees import describe, device_of, tensor_bytes, tensors_in
from labkit.graphs.weights import Weights
from labkit.internals.dynamo import hide_from_dynamo
from labkit.internals.kernels import Event, event_tree, outermost_spans, saved_tensor_hooks_allowed
from labkit.internals.profiler import MARK, named_range, profiling
from labkit.internals.tensors import storage_key
from labkit.layers.interpreter import LineMarker, count_bytecodes
from labkit.layers.kernel_stats import KernelStats, is_operator, operator_name, outermost
from labkit.machine.system import page_faults

CALL = MARK + "call"
# Recording shapes costs some twenty times what a tiny operator does, so long loops are sampled.
SAMPLED_ABOVE = 2000
SAMPLED_VISITS = 100
MOST_OPERATORS = 40_000  # the profiler takes up to 20 KB for each
_QUICKEST_OPERATOR_S = 3e-7
_RECORDINGS = 3  # tries at one that holds every kernel


class Subject:
    """The call under study, which has run once by the time this exists."""

    def __init__(self, repeats: Repeats) -> None:
        self.repeats, allocations = repeats, AllocationWatch()
        result = repeats.learn()
        self.device = device_of(repeats.call.arguments, result, repeats.tensors)
        if self.device == CPU:
            self.device = next(iter(allocations.used()), CPU)
        if not about(self.device).has_data:
            raise ValueError("xray times real work, and meta tensors have no data. Move them to a device.")

    def job(self) -> Callable[[], Any]:
        """The next run, from the same state as all the others."""
        job = self.repeats.warm().job
        synchronize(self.device)
        return job


class Sample(NamedTuple):
    seconds: float
    cpu_seconds: float
    page_faults: int | None


def sample_once(subject: Subject) -> Sample:
    job, devices = subject.job(), [subject.device] * about(subject.device).is_accelerator
    faults, cpu = page_faults(), time.process_time()
    seconds, result = clock.time_one(job, devices.copy)
    cpu, after = time.process_time() - cpu, page_faults()
    del result
    return Sample(seconds, cpu, None if faults is None or after is None else after - faults)


def time_calls(subject: Subject, budget_s: float) -> list[Sample]:
    seconds = sample_once(subject).seconds
    if seconds > MOST_OPERATORS * _QUICKEST_OPERATOR_S:
        job = subject.job()
        with at_most(MOST_OPERATORS, "xray"):
            run_interruptibly(job)
        del job
    # TorchScript optimizes on its second or third call, and CUDA graphs are recorded as late.
    if seconds < 0.05:
        sample_once(subject)
    most = 3 if subject.repeats.snapshot.has_streams else 1000  # each run may take a batch for good
    return [sample_once(subject) for _ in clock.rounds(budget_s, fewest=3, most=most)]


def _profile(subject: Subject, run: Callable[..., Any], repeats: int, detailed: bool) -> Any:
    """Short calls are repeated and the fastest is used, since the first pays for the profiler's buffers."""
    region, job = named_range(), subject.job()
    with profiling(about(subject.device).profiler_activity, detailed=detailed) as profile:
        for number in range(repeats):
            job = subject.job() if number else job
            with region(CALL):
                result = run(job)
                synchronize(subject.device)
            del result
    return profile


@dataclass(frozen=True)
class Outline:
    """The call under the lightest profiler, which records only names and times."""

    operators: dict[str, int]
    seconds: float
    inside_seconds: float
    longest_seconds: float


def outline(subject: Subject, seconds: float) -> Outline:
    profile = _profile(subject, run_interruptibly, 3 if seconds < 0.01 else 1, detailed=False)
    # Reading a hundred thousand events would set off one full collection after another.
    with no_collections():
        spans = outermost_spans(profile, is_operator)
        length, start = min((length, start) for name, start, length in spans if name == CALL)
        inside = [(name, ns) for name, at, ns in spans if start <= at < start + length and is_operator(name)]
        return Outline(
            operators=dict(Counter(operator_name(name) for name, _ in inside).most_common()),
            seconds=max(length, 1) / 1e9,
            inside_seconds=sum(ns for _, ns in inside) / 1e9,
            longest_seconds=max((ns for _, ns in inside), default=0) / 1e9,
        )


def fastest_call(roots: list[Event]) -> Event:
    """The profiler can drop a GPU's kernels at the start of a recording, so a complete call comes first."""
    calls = [root for root in roots if root.name == CALL]
    for call in calls:
        for root in roots:  # a GPU's backward pass runs on another thread
            if root.name != CALL and call.start <= root.start < call.end:
                call.children.append(root)
                call.launches += root.launches
                call.lost_kernels += root.lost_kernels
    return min(calls, key=lambda call: (call.lost_kernels, call.end - call.start))


def _record(subject: Subject, marker: LineMarker, repeats: int) -> Event:
    for _ in range(_RECORDINGS):
        profile = _profile(subject, marker.run, repeats, detailed=True)
        with no_collections():
            call = fastest_call(event_tree(profile, subject.device))
        if not call.lost_kernels:
            break
        repeats += 1  # the earlier calls of a recording take the loss
    return call


def detail(subject: Subject, whole: Outline) -> tuple[KernelStats, float]:
    """The call with shapes, allocations and source lines, and its time while so watched."""
    operators = sum(whole.operators.values())
    repeats = 3 if whole.seconds < 0.02 and operators < 200 else 1
    for most_visits in (SAMPLED_VISITS if operators > SAMPLED_ABOVE else SAMPLED_ABOVE, math.inf):
        marker = LineMarker(most_visits)
        call = _record(subject, marker, repeats)
        recorded = [event.end - event.start for event in outermost(call.children)]
        paused = any(visits > most_visits for visits in marker.visits.values())
        # A line's late visits may be unlike its first. If a large operator was missed, record them all.
        missed = whole.longest_seconds > max(0.2 * whole.seconds, 5 * max(recorded, default=0) / 1e9)
        if not (paused and missed):
            break
        call.children.clear()  # so that two recordings are never in memory together
    held = [*tensors_in(subject.repeats.call.arguments), *subject.repeats.tensors]
    stats = KernelStats(subject.device, input_bytes=sum(map(tensor_bytes, held)))
    stats.add_call(call, marker)
    return stats, (call.end - call.start) / 1e9


def bytecodes(subject: Subject) -> tuple[int, int]:
    return count_bytecodes(subject.job())


class Saved(NamedTuple):
    """Each storage counts once in the totals. `tensors` is None if they could not be seen."""

    tensors: tuple[tuple[str, int], ...] | None = None
    nbytes: int = 0
    weight_bytes: int = 0
    cast_bytes: int = 0


def saved_tensors(subject: Subject) -> Saved:
    """What autograd saves, seen as it is saved, since a training step frees it before it returns."""
    if not saved_tensor_hooks_allowed():
        return Saved()
    found: list[tuple[str, int]] = []
    storages: dict[int, tuple[object, int]] = {}
    weights: set[int] = set()
    casts: set[int] = set()
    alive = functools.cache(Weights)  # looked for only if something is saved

    def pack(t: Tensor) -> Tensor:
        found.append((describe(t), tensor_bytes(t)))
        if t.layout == torch.strided:
            # The weak reference keeps the key from being reused, and lets the memory go.
            storage = t.untyped_storage()
            storages[storage_key(t)] = StorageWeakRef(storage), storage.nbytes()
            if alive().hold(t):
                weights.add(storage_key(t))
            elif alive().were_cast_to(t):
                casts.add(storage_key(t))
        return t.detach()

    hide_from_dynamo(pack.__code__)
    job = subject.job()
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
            run_interruptibly(job)
    except RuntimeError as error:
        if "saved tensor hooks" not in str(error):  # torch.func's transforms refuse to run under hooks
            raise
        return Saved()
    sizes = {key: nbytes for key, (_, nbytes) in storages.items()}
    return Saved(
        tuple(found), *(sum(sizes[key] for key in keys) for keys in (sizes, weights, casts - weights))
    )
