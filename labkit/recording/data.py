"""`Recording` and its parts. It holds none of the program's objects, and a diagnosis needs nothing else."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from labkit.core.frames import Line
from labkit.internals.operator_log import TensorSeen
from labkit.memory.result import Block, Kind
from labkit.recording.frames import Ownership, Stack
from labkit.recording.seconds import Seconds
from labkit.recording.trace import Trace

WARM_UP = 2  # steps
EARLIER_NODES = "nodes from earlier steps"


class Sample(NamedTuple):
    time: float
    seconds: float  # since the sample before it
    stack: Stack
    cpu_seconds: float | None = None  # the part in which the thread ran. None where the system does not say
    resident: int = 0  # the process's memory in bytes, in samples of the program's own thread


class Marker(enum.IntEnum):
    """What marks a step. The highest that a program has is used, so accumulated passes are one step."""

    LOOP = 0
    MODEL = 1
    BACKWARD = 2
    OPTIMIZER = 3

    def __str__(self) -> str:
        return ("turn of the loop", "call of the model", "backward pass", "optimizer step")[self]


class Beat(NamedTuple):
    """A marker came for the `step`th time. Of a long run only some beats are kept, always with the last."""

    step: int
    time: float


class Stretch(NamedTuple):
    """Python that ran in an inspected step, or a backward node. For a node, `stack` is where it was made."""

    stack: Stack
    backward_at: Line | None = None  # the line that started the backward pass
    node: str = ""
    inside: Stack | None = None  # for Python that runs in backward, where the running node was made


class Work(NamedTuple):
    """The arithmetic of an operator, and the least that it must read and write."""

    flops: int = 0
    nbytes: int = 0
    dtype: torch.dtype = torch.float32


class Operator(NamedTuple):
    """One call of an outermost operator. Its arguments are not kept in a backward node or an optimizer."""

    stretch: Stretch
    name: str
    seconds: float
    time_ns: int = 0  # on the profiler's clock
    work: Work = Work()
    inputs: tuple[TensorSeen, ...] = ()
    first_argument: int = 0  # how many of the inputs are in it
    options: int = 0  # a digest of the arguments that are no tensors
    outputs: tuple[tuple[int, int], ...] = ()  # the address and bytes of each block that it left allocated


class Released(NamedTuple):
    pointer: int


class Live(NamedTuple):
    block: Block
    kind: Kind
    stack: Stack | None  # where it was allocated. None if it is older than the inspection


class Peak(NamedTuple):
    nbytes: int = 0
    device: str = "cpu"
    live: tuple[Live, ...] = ()


class FirstStep(NamedTuple):
    operators: int
    allocations: int
    allocated_bytes: int


@dataclass(frozen=True)
class Inspected:
    """A stretch of the run, usually one step, that the trace function and the profiler followed."""

    seconds: Seconds[Stretch]
    profiled_seconds: Seconds[Stretch]  # the part that the profiler saw too
    log: tuple[Operator | Released, ...] = ()  # in order of time
    nodes: Counter[Stretch] = field(default_factory=Counter)  # how often each ran
    steps: int = 1
    first_step: FirstStep | None = None  # None unless the profiler saw all of it
    weights: frozenset[int] = frozenset()  # their addresses
    peak: Peak = Peak()
    graph_bytes: Mapping[Line, int] = field(default_factory=dict)  # saved for backward by a model's call
    trace: Trace | None = None  # if a GPU was in use
    marks: tuple[tuple[int, Stretch], ...] = ()  # with a trace: when each stretch ended, on its clock
    clock_offset: float = 0.0  # add it to a time of the profiler's to get one of the samples'


class Hooks(NamedTuple):
    number: int = 0
    lines: frozenset[Line] = frozenset()  # of the newest one's code


class Holdings(NamedTuple):
    """What the variables held after a step, by name, as in "history" or "meter.values"."""

    step: int
    nbytes: Counter[str]  # of tensors, arrays and other objects, and of what graphs have saved
    nodes: Counter[str]  # of those graphs
    hooks: Mapping[str, Hooks]  # of modules and tensors
    unseen: set[str]  # too large to look into


class Padding(NamedTuple):
    argument: str  # as in "attention_mask"
    shape: tuple[int, ...]
    share: float
    in_every_row: float  # the part of `share` that lies past the batch's longest row


class Tokens(NamedTuple):
    """Digests of a sequence of integers, which tell whether it continues an earlier one."""

    length: int
    whole: int
    without_first: int
    without_last: int


class ModelCall(NamedTuple):
    """A call of an outermost module that has weights."""

    line: Line
    number: int  # among that line's calls
    builds_a_graph: bool
    is_training: bool
    is_from_transformers: bool = False
    padding: Padding | None = None
    tokens: Tokens | None = None


class Roofs(NamedTuple):
    flops_per_s: Mapping[torch.dtype, float]  # for float32, and for each dtype of the step's products
    ladder: tuple[tuple[int, float], ...]  # working set in bytes and bytes per second, smallest first

    def least_seconds(self, work: Work) -> float:
        start = max((size for size, _ in self.ladder if size <= work.nbytes), default=0)
        bandwidth = max(rate for size, rate in self.ladder if size >= start)
        peak = self.flops_per_s.get(work.dtype) or self.flops_per_s[torch.float32]
        return max(work.flops / peak, work.nbytes / bandwidth)


class Machine(NamedTuple):
    summary: str = ""
    cores: int = 1
    threads: int = 1  # that the program gave torch
    memory_bytes: int = 0  # of the device
    roofs: Roofs | None = None  # None if no operator was seen
    crowding: float = 1.0  # how many times as long a product takes on `threads` threads as on `cores`


class Ending(NamedTuple):
    error: str = ""  # if the program failed or was interrupted
    limit: int | None = None  # the steps that were asked for
    was_stopped: bool = False
    waited_for_training: bool = False  # the limit was passed by model calls, and no training came


@dataclass(frozen=True)
class Recording:
    ownership: Ownership = Ownership()
    sources: Mapping[str, str] = field(default_factory=dict)  # the text of the user's files that ran
    machine: Machine = Machine()
    ending: Ending = Ending()
    disturbed: str = ""  # why its times are not to be trusted

    started: float = 0.0
    earlier_imports: float = 0.0  # seconds before that, until torch had been imported
    first_work: float | None = None  # the first model call or backward pass
    samples: tuple[Sample, ...] = ()  # of the thread that runs the program
    threads: Mapping[str, tuple[Sample, ...]] = field(default_factory=dict)
    workers: Mapping[str, tuple[Sample, ...]] = field(default_factory=dict)  # processes that it started
    worker_starts: tuple[tuple[float, float], ...] = ()  # when each was asked for, and when it first ran

    beats: Mapping[Marker, tuple[Beat, ...]] = field(default_factory=dict)
    counted_every_turn: bool = True
    calls: tuple[ModelCall, ...] = ()  # the first few from each line

    inspections: tuple[Inspected, ...] = ()
    slowed: tuple[tuple[float, float], ...] = ()  # the periods in which labkit slowed the program down
    met_another_profiler: bool = False
    profiled_everything: bool = True
    holdings: tuple[Holdings, ...] = ()
    module_classes: Mapping[str, str] = field(default_factory=dict)
    unused_gradients: Mapping[str, int] = field(default_factory=dict)  # bytes, by module
    dense_tables: Mapping[str, tuple[int, float]] = field(default_factory=dict)  # rows, share of weights
    anomaly_mode: bool = False
    recompile_reasons: tuple[str, ...] = ()
