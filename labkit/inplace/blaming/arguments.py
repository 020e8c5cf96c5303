"""Which of its arguments a call overwrote."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from labkit.core.call import Call
from labkit.core.trees import children, step_into
from labkit.inplace.blaming.result import Overwritten
from labkit.inplace.blaming.sites import Site
from labkit.inplace.blaming.write_log import Held
from labkit.internals.tensors import has_plain_memory


def _named_tensors(call: Call) -> Iterator[tuple[str, Tensor]]:
    pending, seen = list(call.named_arguments().items())[::-1], set()
    while pending:
        name, value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            yield name, value
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            with suppress(TypeError, ValueError):  # a dtype or strides that no tensor can share
                yield name, torch.from_numpy(value)
        held = reversed((children(value) or {}).items())
        pending += [(name[:200] + step_into(value, key), child) for key, child in held]


def hold_arguments(call: Call) -> list[tuple[str, Held]]:
    arguments = []
    for name, t in _named_tensors(call):
        held = Held(t, Site(None), -1)
        held.alias, held.original = t.detach(), t if has_plain_memory(t) else None
        arguments.append((name, held))
    return arguments


def overwritten(arguments: list[tuple[str, Held]]) -> Iterator[Overwritten]:
    for name, held in arguments:
        later = held.log.writes[held.since :]
        # A write counts even if it left these values as they were: it would not leave all values so.
        inside = (w for w in later if not (w.window and held.window) or w.window.overlaps(held.window))
        write = held.changed_by() or next(inside, None)
        if write or held.changed() or held.rebound() or (held.counter_moved() and not later):
            yield Overwritten(name, held.shape or (), write.site.location if write else None)
