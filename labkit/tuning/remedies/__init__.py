"""The menu. To add a remedy, subclass `base.Remedy` or `base.ProgramRemedy`, and list it here."""

from labkit.tuning.remedies.base import Remedy
from labkit.tuning.remedies.checkpointing import Checkpointing
from labkit.tuning.remedies.compiling import Compile, CudaGraphs
from labkit.tuning.remedies.cures import (
    FusedAttention,
    KeyValueCache,
    NoAnomalyDetection,
    NoForcedCleanUp,
    NoRecomputation,
)
from labkit.tuning.remedies.graphs import Detach, FreedGraph, NoGradients
from labkit.tuning.remedies.layout import ChannelsLast
from labkit.tuning.remedies.loaders import PersistentWorkers, PinnedMemory, Workers
from labkit.tuning.remedies.optimizers import ForeachOptimizer, FusedOptimizer
from labkit.tuning.remedies.precision import Autocast, Int8, Tf32
from labkit.tuning.remedies.switches import CudnnAutotuner, InferenceMode, Threads
from labkit.tuning.remedies.weights import Bfloat16Weights, TransposedWeights

#: Remedies are applied, and their code is written, in this order.
MENU: list[type[Remedy]] = [
    NoAnomalyDetection,
    NoForcedCleanUp,
    NoRecomputation,
    KeyValueCache,
    FusedAttention,
    NoGradients,
    Detach,
    FreedGraph,
    Workers,
    PersistentWorkers,
    PinnedMemory,
    FusedOptimizer,
    ForeachOptimizer,
    ChannelsLast,
    TransposedWeights,
    InferenceMode,
    Threads,
    CudnnAutotuner,
    Tf32,
    Autocast,
    Bfloat16Weights,
    Int8,
    Checkpointing,
    Compile,
    CudaGraphs,
]

__all__ = ["MENU", "Remedy"]
