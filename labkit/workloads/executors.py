"""Replays a series of calls on one of TorchScript's two executors, to see which of them make it specialize.

Nothing here is timed: on a stock CPU build the fused code runs in an interpreter, so pass tiny tensors.
"""

import contextlib
import json
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from labkit.core.trees import tensors_in
from labkit.core.values import clone_tree
from labkit.graphs.torchscript import INSPECT_ONLY_ELEMENTS
from labkit.internals import jit
from labkit.internals.base import Unavailable
from labkit.internals.dispatch import DispatchMode
from labkit.machine.processes import run_python

Calls = Mapping[str, tuple[Any, ...]]
Strategy = list[tuple[str, int]]

# A fallback and the differentiable subgraph inside it are each profiled before anything fuses.
_WARM_UP_CALLS = 3

_LEGACY_PROGRAM = """
import json, sys, torch
scripted = torch.jit.load(sys.argv[1] + "/function.pt")
report = []
for args in torch.load(sys.argv[1] + "/calls.pt", weights_only=True):
    scripted(*args)
    graph = str(torch.jit.last_executed_optimized_graph())
    report.append([len(scripted.get_debug_state().execution_plans), graph])
print(json.dumps(report))
"""


@dataclass(frozen=True)
class Outcome:
    """How the executor met one set of arguments, and `last_executed_optimized_graph()` afterwards."""

    verdict: Literal["new graph", "reused", "unfused"]
    graph: str = field(repr=False)


class _PointwiseCount(DispatchMode):
    """A fused kernel does its arithmetic without the dispatcher, so this count drops when one runs."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += torch.Tag.pointwise in op.tags
        return op(*args, **(kwargs or {}))


def _pointwise_ops(fn: Callable[..., Any], args: tuple[Any, ...]) -> int:
    copies = clone_tree(args)
    with _PointwiseCount() as counter:
        fn(*copies)
    return counter.count


def _set_strategy(strategy: Strategy) -> Strategy:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r".*set_fusion_strategy.*deprecated")
        return torch.jit.set_fusion_strategy(strategy)


@contextlib.contextmanager
def _fusion_strategy(strategy: Strategy | None) -> Iterator[None]:
    before = None if strategy is None else _set_strategy(strategy)
    try:
        yield
    finally:
        if before is not None:
            _set_strategy(before)


def _scripted(fn: Callable[..., Any], calls: Calls) -> Any:
    if not jit.enabled():
        raise Unavailable("TorchScript is switched off by PYTORCH_JIT=0. Unset it and restart Python.")
    for label, args in calls.items():
        if not isinstance(args, tuple):
            raise TypeError(f"The call {label!r} must be a tuple of arguments: write (x,) for one.")
        if any(t.numel() > INSPECT_ONLY_ELEMENTS for t in tensors_in(args)):
            raise ValueError(
                f"The call {label!r} has a tensor of over {INSPECT_ONLY_ELEMENTS:,} elements. Fused code may "
                "run in a very slow interpreter here, so pass smaller tensors of the same rank and dtype."
            )
    return jit.script(fn)


def replay(fn: Callable[..., Any], calls: Calls, strategy: Strategy | None = None) -> dict[str, Outcome]:
    """Make `calls` in order on today's profiling executor, starting with no profiles.

    "reused" means that a fused kernel ran at once, "new graph" that one ran after more profiling, and
    "unfused" that none ever did. `strategy` is given to `torch.jit.set_fusion_strategy` meanwhile.
    """
    scripted = _scripted(fn, calls)
    outcomes = {}
    with jit.interpreted_cpu_fusion(), _fusion_strategy(strategy):
        call, reference = (jit.fresh_executable(scripted, ()).call for _ in range(2))
        for label, args in calls.items():
            with torch.jit.optimized_execution(False):
                reference(*clone_tree(args))  # An error that passes through a dispatch mode loses its text.
                unfused = _pointwise_ops(reference, args)
            fused = [_pointwise_ops(call, args) < unfused for _ in range(1 + _WARM_UP_CALLS)]
            graph = str(torch.jit.last_executed_optimized_graph())
            outcomes[label] = Outcome(
                "reused" if fused[0] else "new graph" if fused[-1] else "unfused", graph
            )
    return outcomes


def replay_legacy(fn: Callable[..., Any], calls: Calls, timeout_s: float = 120) -> dict[str, Outcome]:
    """Make `calls` in order on the executor of 2019, which keeps one graph for each kind of arguments.

    The choice of executor is global and sticks to every function that has run, so this takes a new process.
    """
    scripted = _scripted(fn, calls)
    with tempfile.TemporaryDirectory(prefix="labkit-") as folder:
        scripted.save(str(Path(folder, "function.pt")))
        torch.save(list(calls.values()), Path(folder, "calls.pt"))
        env = {"TORCH_JIT_DISABLE_NEW_EXECUTOR": "1"}
        printed = run_python(_LEGACY_PROGRAM, env=env, timeout_s=timeout_s, args=[folder])
    outcomes, known = {}, 0
    for label, (graphs, text) in zip(calls, json.loads(printed.splitlines()[-1]), strict=True):
        outcomes[label] = Outcome("new graph" if graphs > known else "reused", text)
        known = graphs
    return outcomes
