"""What each of the program's variables holds at a few moments, from which growth is read."""

from __future__ import annotations

import itertools
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from labkit.core.frames import Line, variables_of
from labkit.core.reach import Found, Walk, instances
from labkit.core.values import grad_of
from labkit.internals import nodes
from labkit.internals.tensors import has_plain_memory, plainly
from labkit.internals.training import hooks_of
from labkit.recording.data import Holdings, Hooks
from labkit.recording.names import ModuleNames

_DATA_OBJECTS, _ITEMS_LOOKED_AT = 10_000, 64
_CONTAINERS = (list, tuple, set, dict, deque, defaultdict, OrderedDict)
_IPYTHONS = re.compile(r"_+\d*$|_i+\d*$|_[iod]h$|In$|Out$|exit$|quit$|get_ipython$|__\w+__$")


def look_around(frames: list[FrameType], extra: dict[str, Any]) -> list[Found]:
    """Everything that these frames' variables lead to, and the globals that their code names."""
    roots = dict(extra)
    for frame in frames:
        used = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
        own = {} if frame.f_code.co_name == "<module>" else variables_of(frame)
        roots = {**used, **own, **roots}
    roots = {name: value for name, value in roots.items() if not _IPYTHONS.match(name)}
    # Data first, so that a tensor is named after its variable and not after a function that uses it.
    ordered = sorted(roots.items(), key=lambda item: type(item[1]) in (FunctionType, ModuleType, type))
    with plainly():
        return Walk(_DATA_OBJECTS).from_roots(dict(ordered))


def _variable(item: Found) -> str:
    """The path without its indices: "history" for `history[3]['loss']`."""
    return re.sub(r"\[[^]]*\]?", "", item.path)


def _plain_bytes(container: Any) -> int:
    """Of a container with its numbers, texts and bytes. The size of a long one is estimated from a few."""
    items = container.values() if type(container) in (dict, defaultdict, OrderedDict) else container
    some = list(itertools.islice(items, _ITEMS_LOOKED_AT))
    own = sum(sys.getsizeof(item) for item in some if type(item) in (str, bytes, bytearray, float, int))
    return sys.getsizeof(container) + own * len(container) // max(len(some), 1)


def _hooks(found: list[Found]) -> dict[str, Hooks]:
    """By the path of each module or tensor that has any."""
    owners = (item for item in found if issubclass(type(item.obj), nn.Module | Tensor))
    return {item.path: Hooks(len(own), _lines_of(own[-1])) for item in owners if (own := hooks_of(item.obj))}


def _lines_of(hook: Any) -> frozenset[Line]:
    code = hook.__code__ if type(hook) in (FunctionType, MethodType) else None
    return frozenset(Line(code.co_filename, n) for *_, n in code.co_lines() if n) if code else frozenset()


def holdings_of(found: list[Found], step: int) -> Holdings:
    """Memory that several variables lead to is charged to the first, and a graph to the newest."""
    held = Holdings(
        step, Counter(), Counter(), _hooks(found), {_variable(i) for i in found if i.nature.startswith("too")}
    )
    counted: set[Any] = set()

    def charge(variable: str, value: Any) -> None:
        if isinstance(value, np.ndarray):
            key, nbytes = value.__array_interface__["data"][0], value.nbytes
        elif has_plain_memory(value) and not nn.parameter.is_lazy(value):
            key, nbytes = value.untyped_storage().data_ptr(), value.untyped_storage().nbytes()
        else:
            return
        held.nbytes[variable] += 0 if key in counted else nbytes
        counted.add(key)

    with plainly():
        values = [(_variable(i), i.obj) for i in found if issubclass(type(i.obj), Tensor | np.ndarray)]
        for variable, value in values:
            charge(variable, value)
        for item in found:
            if type(item.obj) in _CONTAINERS:
                held.nbytes[_variable(item)] += _plain_bytes(item.obj)
        graphs = [
            (variable, root)
            for variable, t in values
            if isinstance(t, Tensor)
            for root in nodes.roots_of([t])
        ]
        # The newest node comes first, since `total += loss` leads to all that `loss` does.
        for variable, root in sorted(graphs, key=lambda graph: -nodes.position_of(graph[1])):
            for node in nodes.nodes_behind([root], counted.__contains__):
                counted.add(node)
                held.nodes[variable] += 1
                for saved in nodes.saved_by(node):
                    charge(variable, saved)
    return held


def unused_gradients(found: list[Found], names: ModuleNames) -> dict[str, int]:
    """By module, the bytes of gradients whose weights no optimizer updates."""
    optimizers = instances(Optimizer, found)
    updated = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    unused: Counter[str] = Counter()
    for module in instances(nn.Module, found) if optimizers else ():
        for weight in nn.Module.parameters(module, recurse=False):
            if id(weight) not in updated and grad_of(weight) is not None:
                unused[names.of(module)] += weight.numel() * weight.element_size()
    return dict(unused)


def dense_tables(found: list[Found], names: ModuleNames) -> dict[str, tuple[int, float]]:
    """For each embedding table with a dense gradient, its rows and its share of all trained weights."""
    trained = sum(
        t.numel() for t in instances(nn.Parameter, found) if t.requires_grad and not nn.parameter.is_lazy(t)
    )
    tables = instances(nn.Embedding | nn.EmbeddingBag, found)
    return {
        names.of(table): (table.num_embeddings, table.weight.numel() / max(trained, 1))
        for table in tables
        if table.weight.requires_grad and not table.sparse
    }
