"""`footprint`: from the record of a call to its timeline and its high-water mark."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from labkit.core.call import Call, require_callable
from labkit.core.devices import CPU, AllocationWatch, about, accelerators_in_use
from labkit.core.frames import Line
from labkit.core.interrupts import guarded
from labkit.core.settings import preserved_state
from labkit.internals.base import Unavailable
from labkit.internals.profiler import AllocatorEvent, require_no_profiler
from labkit.memory.inventory import Address, Inventory, take_inventory
from labkit.memory.recording import Are, Fact, Freed, Ran, Recorder
from labkit.memory.result import KINDS, Block, Footprint, Kind, MemoryEvent

LARGEST = 4  # blocks of each kind that a result names


@dataclass(slots=True)
class _Life:
    """A block, and the positions among all allocations and releases at which it came and went."""

    block: Block
    born: int = -1
    died: float = float("inf")
    kind: Kind = "temporaries"
    line: Line | None = None


class _Account:
    def __init__(self, before: Inventory, devices: Collection[torch.device]) -> None:
        self.devices = devices
        self.older = {
            a: _Life(k.block, kind=k.block.kind) for a, k in before.blocks.items() if a[0] in devices
        }
        self.own: dict[Address, _Life] = {}
        self.lives = list(self.older.values())
        self.levels = [sum(life.block.nbytes for life in self.lives)]  # everything that is live, older or not
        self.timeline: list[MemoryEvent] = []
        self._placed = len(self.lives)

    def add(self, event: AllocatorEvent | Fact) -> None:
        if isinstance(event, Ran):
            for life in self.lives[self._placed :]:
                life.line = event.line
            self._placed = len(self.lives)
        elif isinstance(event, Are):
            for life in filter(None, map(self.own.get, event.addresses)):
                life.kind = event.kind
        elif isinstance(event, Freed):
            self._free(self.older.pop(event.address, None))
        elif event.device in self.devices:
            self._add_own(event)

    def _add_own(self, event: AllocatorEvent) -> None:
        address = event.device, event.pointer
        if event.nbytes > 0:
            self.own[address] = _Life(Block("temporaries", event.nbytes, event.operator), len(self.levels))
            self.lives.append(self.own[address])
            self.levels.append(self.levels[-1] + event.nbytes)
        elif address in self.own:
            self._free(self.own.pop(address))
        else:
            return  # releasing older memory does not make the call's own any smaller
        live = self.timeline[-1].live_bytes if self.timeline else 0
        self.timeline.append(MemoryEvent(event.operator, event.nbytes, live + event.nbytes))

    def _free(self, life: _Life | None) -> None:
        if life is not None:
            life.died = len(self.levels)
            self.levels.append(self.levels[-1] - life.block.nbytes)

    def at_the_peak(self) -> list[_Life]:
        moment = self.levels.index(max(self.levels))
        return [life for life in self.lives if life.born <= moment < life.died]


def _require_countable(devices: Collection[torch.device]) -> None:
    if silent := [device for device in devices if not about(device).reports_allocations]:
        raise Unavailable(
            f"footprint cannot count memory on {silent[0].type}, whose allocator does not report to the "
            "profiler. Move the call to the CPU, where its tensors take the same bytes. "
            "In a lesson, unset LABKIT_DEVICE."
        )


def _devices_counted(events: list[AllocatorEvent | Fact], before: Inventory) -> list[torch.device]:
    allocating = {e.device for e in events if isinstance(e, AllocatorEvent) and e.nbytes > 0}
    used = allocating or {device for device, _ in before.blocks}
    return sorted((device for device in used if about(device).is_accelerator), key=str) or [CPU]


@guarded
def footprint(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Footprint:
    """Call `fn(*args, **kwargs)` once, side effects included, and count the tensor memory that it takes.

    A call that allocates on an accelerator is counted there, and any other on the CPU.
    """
    require_callable(fn, "footprint")
    require_no_profiler("footprint")
    call = Call(fn, args, kwargs)
    roots = {**call.named_arguments(), "": fn}
    before = take_inventory(roots)
    _require_countable({device for device, _ in before.blocks})
    with preserved_state():
        for device in accelerators_in_use():
            about(device).set_up_libraries()
        recorder, allocations = Recorder(before), AllocationWatch()
        result, events = recorder.run(call), recorder.record
        _require_countable(allocations.used())
    # New optimizer state and new weights are known for what they are only once the call has stored them.
    after = take_inventory(roots).blocks.items()
    events += [Are(k.block.kind, [a]) for a, k in after if k.block.kind in ("weights", "optimizer state")]
    del result

    devices = _devices_counted(events, before)
    account = _Account(before, devices)
    for event in events:
        account.add(event)
    by_kind: dict[Kind, list[_Life]] = {kind: [] for kind in KINDS}
    largest = []
    for life in sorted(account.at_the_peak(), key=lambda life: -life.block.nbytes):
        by_kind[life.kind].append(life)
        if len(by_kind[life.kind]) <= LARGEST:
            largest.append(life)
    return Footprint(
        name=call.name,
        device=", ".join(map(str, devices)),
        timeline=tuple(account.timeline),
        process_bytes=recorder.process_growth,
        start_bytes=account.levels[0],
        end_bytes=account.levels[-1],
        at_high_water={kind: sum(x.block.nbytes for x in lives) for kind, lives in by_kind.items()},
        largest=tuple(replace(x.block, kind=x.kind, location=x.line and x.line.location) for x in largest),
    )
