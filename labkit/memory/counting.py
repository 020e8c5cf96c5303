"""`footprint`: from the record of a call to its timeline and its high-water mark."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch

from labkit.core.call import Call, require_callable
from labkit.core.devices import AllocationWatch, about, accelerators_in_use
from labkit.core.interrupts import guarded
from labkit.core.schedulers import naming_finished_schedulers
from labkit.core.settings import preserved_state
from labkit.internals.base import Unavailable
from labkit.internals.profiler import AllocatorEvent, require_no_profiler
from labkit.memory.account import Account, Life, devices_counted
from labkit.memory.inventory import Inventory, take_inventory
from labkit.memory.recording import Are, Fact, Recorder
from labkit.memory.result import KINDS, Footprint, Kind

LARGEST = 4  # blocks of each kind that a result names


class NoMemory(ValueError):
    """The call works on tensors that have shapes and no data."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"footprint cannot count this call: {what} is on the meta device or is a fake tensor, and such "
            "tensors take no memory. Build the model on a real device, or use `forecast`, which needs no "
            "memory."
        )


def _require_countable(devices: Collection[torch.device]) -> None:
    if silent := [device for device in devices if not about(device).reports_allocations]:
        raise Unavailable(
            f"footprint cannot count memory on {silent[0].type}, whose allocator does not report to the "
            "profiler. Move the call to the CPU, where its tensors take the same bytes. "
            "In a lesson, unset LABKIT_DEVICE."
        )


def _left_out(paths: list[str]) -> str:
    more = f" and {len(paths) - 1:,} more" * (len(paths) > 1)
    return f"The high-water mark leaves out the tensors in `{paths[0]}`{more}: it is too long to look into."


@naming_finished_schedulers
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
    if before.imaginary:
        raise NoMemory(f"`{before.imaginary[0]}`" if before.imaginary[0] else "a tensor that it can reach")
    _require_countable({device for device, _ in before.blocks})
    with preserved_state():
        for device in accelerators_in_use():
            about(device).set_up_libraries()
        recorder, allocations = Recorder(before), AllocationWatch()
        result, events = recorder.run(call), recorder.record
        _require_countable(allocations.used())
    if recorder.met_imaginary:
        raise NoMemory("a tensor that it computes")
    after = take_inventory(roots)
    del result
    return replace(summed_up(call.name, events, before, after), process_bytes=recorder.process_growth)


def summed_up(
    name: str, events: list[AllocatorEvent | Fact], before: Inventory, after: Inventory
) -> Footprint:
    # New optimizer state and new weights are known for what they are only once the call has stored them.
    kinds = {address: known.block.kind for address, known in after.blocks.items()}
    stored = [Are(kind, [at]) for at, kind in kinds.items() if kind in ("weights", "optimizer state")]
    devices = devices_counted(events, before)
    account = Account(before, devices)
    for event in events + stored:
        account.add(event)
    by_kind: dict[Kind, list[Life]] = {kind: [] for kind in KINDS}
    largest = []
    for life in sorted(account.at_the_peak(), key=lambda life: -life.block.nbytes):
        by_kind[life.kind].append(life)
        if len(by_kind[life.kind]) <= LARGEST:
            largest.append(life)
    return Footprint(
        name=name,
        device=", ".join(map(str, devices)),
        timeline=tuple(account.timeline),
        process_bytes=0,
        start_bytes=account.levels[0],
        end_bytes=account.levels[-1],
        at_high_water={kind: sum(x.block.nbytes for x in lives) for kind, lives in by_kind.items()},
        largest=tuple(replace(x.block, kind=x.kind, location=x.line and x.line.location) for x in largest),
        notes=(_left_out(before.left_out),) if before.left_out else (),
    )
