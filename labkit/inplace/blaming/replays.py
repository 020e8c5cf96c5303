"""Checkpoints run a piece of the forward pass again, and rely on everything that it read the first time.

A region remembers those reads. In the replay, a result that differs because one of them has changed is
tainted, and so is all that is computed from it. It is a finding once backward uses a tainted tensor.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils import checkpoint

from labkit.core.frames import is_library
from labkit.core.trees import tensors_in
from labkit.core.values import same_values
from labkit.inplace.blaming.evidence import Damage, suspect, tensors_read
from labkit.inplace.blaming.sites import Site, Sites
from labkit.inplace.blaming.write_log import Held, Window, memory_of
from labkit.internals import autograd
from labkit.internals.tensors import has_plain_memory, version


class Region:
    """One non-reentrant checkpoint, or one call of a custom Function, which a reentrant checkpoint is."""

    def __init__(self, site: Site | None = None) -> None:
        self.site = site
        self.reads: dict[tuple[int, Window], Held] = {}
        self.weights: dict[int, Held] = {}  # by identity, since `.data = ` gives them other memory
        self.own: set[int] = set()  # memory that the region itself filled
        self.attributes: list[Held] = []  # tensors kept on `ctx`, which have no version check
        self.saves = 0
        self.recomputed: list[Any] = []
        self.rewritten: set[int] = set()
        self.replayed_in = -1

    def stale(self, t: Tensor) -> Damage | None:
        """The damage, if `t` has changed since the region first read it."""
        memory = memory_of(t)
        if memory is t or id(memory) in self.rewritten:
            return None
        held = self.reads.get((id(memory), Window.of(t)))
        if held is None or held.log.memory() is not memory or not held.changed():
            return None
        return Damage("replay", held, held.changed_by())


class _Thread(threading.local):
    def __init__(self) -> None:
        self.checkpoints: list[Region] = []
        self.functions: list[Any] = []
        self.replaying: Region | None = None


class Replays:
    def __init__(self, sites: Sites, hold: Callable[[Tensor, Site | None], Held]) -> None:
        self._sites = sites
        self.here = _Thread()
        self.functions: weakref.WeakKeyDictionary[Any, Region] = weakref.WeakKeyDictionary()
        self._hold = hold
        self._taints: weakref.WeakKeyDictionary[Any, Damage] = weakref.WeakKeyDictionary()

    def clear(self) -> None:
        self.here = _Thread()
        self.functions.clear()
        self._taints.clear()

    def recording(self) -> list[Region]:
        """The regions whose forward pass this thread is in."""
        here = self.here
        if not here.functions and not autograd.may_be_in_function_forward():
            return here.checkpoints
        running = {
            ctx: frame
            for frame, ctx in autograd.function_forwards(sys._getframe())
            if _can_replay(frame.f_code.co_filename)
        }
        for ctx in here.functions:
            if ctx not in running:
                region = self.functions[ctx]
                region.attributes = [self._hold(t, region.site) for t in tensors_in(vars(ctx))]
        for ctx, frame in running.items():
            if ctx not in self.functions:
                self.functions[ctx] = Region(self._sites.at(frame.f_back))
        here.functions = list(running)
        return [*here.checkpoints, *(self.functions[ctx] for ctx in running)]

    def of_running_node(self) -> Region | None:
        node = autograd.current_node() if self.functions else None
        return self.functions.get(node) if autograd.is_python_node(node) else None

    def replaying(self, building_graph: bool) -> Region | None:
        """The region that this thread is running again. A Function's backward does so with gradients on."""
        region = self.here.replaying or (self.of_running_node() if building_graph else None)
        if region is not None and region.replayed_in != autograd.backward_id():
            region.replayed_in, region.rewritten = autograd.backward_id(), set()
            for held in region.weights.values():
                assert held.original is not None and held.alias is not None
                if held.rebound() and not same_values(held.original.detach(), held.alias):
                    self._taints[held.original.untyped_storage()] = Damage("replay", held, held.traced)
        return region

    def note_weights(self, regions: list[Region], args: Sequence[Any]) -> None:
        for t in args:
            if isinstance(t, nn.Parameter) and has_plain_memory(t):
                for region in regions:
                    if id(t) not in region.weights:
                        held = region.weights[id(t)] = self._hold(t, None)
                        held.original, held.alias = t, t.detach()
                        held.version = version(held.alias)

    def note_reads(self, regions: list[Region], tensors: list[Tensor]) -> None:
        for t in filter(has_plain_memory, tensors):
            key = id(t.untyped_storage()), Window.of(t)
            new = [r for r in regions if key[0] not in r.own and key not in r.reads]
            held = self._hold(t, None) if new else None
            for region in new:
                assert held is not None
                region.reads[key] = held

    def taint_of(self, t: Tensor) -> Damage | None:
        return self._taints.get(t.untyped_storage()) if self._taints and has_plain_memory(t) else None

    def inherited(
        self, region: Region, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], ignore: list[Tensor]
    ) -> Damage | None:
        """Why this replayed operator will not give what it gave in the forward pass, if it will not."""
        for t in tensors_read(op, args, kwargs):
            if any(t is other for other in ignore):
                continue
            if tainted := self.taint_of(t):
                return tainted
            if (damage := region.stale(t)) and suspect(damage).affects(op, args, kwargs):
                return damage
        return None

    def note_results(
        self, regions: list[Region], replayed: Region | None, taint: Damage | None, results: list[Tensor]
    ) -> None:
        for t in filter(has_plain_memory, results):
            memory = t.untyped_storage()
            for region in regions:
                region.own.add(id(memory))
            if replayed is not None:
                replayed.rewritten.add(id(memory))
            if taint is not None:
                self._taints[memory] = taint


def _can_replay(filename: str) -> bool:
    # Compiled graphs are custom Functions too, but they read only what they saved.
    return not is_library(filename) or filename == checkpoint.__file__
