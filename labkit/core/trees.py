"""Tensors inside nested arguments and results. Nothing here recurses, so depth and cycles are no trouble."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn


def children(obj: Any) -> dict[Any, Any] | None:
    """What a container holds, by index, key or field name. None if `obj` is no container.

    These are the containers that can be copied by copying their items. Any other object is a leaf.
    """
    if isinstance(obj, tuple | list):
        return dict(enumerate(obj))
    if isinstance(obj, dict | UserDict):
        return dict(obj.items())
    if dataclasses.is_dataclass(obj) and not isinstance(obj, type | nn.Module):
        return {f.name: getattr(obj, f.name) for f in dataclasses.fields(obj) if hasattr(obj, f.name)}
    return dict(vars(obj)) if isinstance(obj, SimpleNamespace) else None


def step_into(obj: Any, key: Any) -> str:
    """How one writes the child `key` of `obj`: `[0]`, `['mask']` or `.weight`."""
    return f"[{key!r:.40}]" if isinstance(obj, tuple | list | Mapping) else f".{key}"


def nodes_in(obj: Any) -> Iterator[tuple[Any, dict[Any, Any] | None]]:
    """Each container once with its children, and each leaf with None, from left to right."""
    pending, seen = [obj], set()
    while pending:
        item = pending.pop()
        if isinstance(item, Tensor) or (held := children(item)) is None:
            yield item, None
        elif id(item) not in seen:
            seen.add(id(item))
            yield item, held
            pending.extend(reversed(held.values()))


def leaves_in(obj: Any) -> list[Any]:
    return [item for item, held in nodes_in(obj) if held is None]


def tensors_in(obj: Any) -> list[Tensor]:
    return [item for item, _ in nodes_in(obj) if isinstance(item, Tensor)]


def _tuple_like(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """A subclass's constructor may check or reorder its arguments, as PackedSequence's does. Go round it."""
    try:
        twin = tuple.__new__(type(original), items)
    except TypeError:  # written in C, like torch.Size and what torch.max returns
        return type(original)(items)
    getattr(twin, "__dict__", {}).update(getattr(original, "__dict__", {}))
    return twin


def map_leaves(change: Callable[[Any], Any], obj: Any) -> Any:
    """The same nesting in new containers, with `change` applied to each leaf."""
    containers = {id(item): (item, held) for item, held in nodes_in(obj) if held is not None}
    twins = {key: copy.copy(item) for key, (item, _) in containers.items() if not isinstance(item, tuple)}
    mutable = list(twins)

    def twin_of(item: Any) -> Any:
        return twins[id(item)] if id(item) in containers else change(item)

    # A tuple is made from its finished items. A cycle always leads through a container that exists by now.
    pending = [key for key in containers if key not in twins]
    while pending:
        item, held = containers[pending[-1]]
        if unmade := [id(c) for c in held.values() if id(c) in containers and id(c) not in twins]:
            pending += unmade
        elif (key := pending.pop()) not in twins:
            twins[key] = _tuple_like(item, list(map(twin_of, held.values())))
    for key in mutable:
        twin = twins[key]
        for name, child in containers[key][1].items():
            if isinstance(twin, list | dict | UserDict):
                twin[name] = twin_of(child)
            else:
                object.__setattr__(twin, name, twin_of(child))
    return twin_of(obj)


def map_tensors(change: Callable[[Tensor], Any], obj: Any) -> Any:
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, obj)


def device_of(*objs: Any) -> torch.device:
    """The first device other than the CPU that these tensors or modules are on, or else the CPU."""
    for obj in objs:
        for t in [*obj.parameters(), *obj.buffers()] if isinstance(obj, nn.Module) else tensors_in(obj):
            if t.device.type != "cpu":
                return t.device
    return torch.device("cpu")


def tensor_bytes(t: Tensor) -> int:
    return t.numel() * t.element_size()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(t: Tensor) -> str:
    shape = ["nested"] if t.is_nested else map(str, t.shape)
    return f"{dtype_name(t.dtype)}[{', '.join(shape)}]"
