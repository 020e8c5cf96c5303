"""What `footprint` and `forecast` return."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, get_args

from labkit.core.frames import Location
from labkit.core.results import Result
from labkit.units import format_bytes, plural

Kind = Literal[
    "weights", "gradients", "optimizer state", "saved activations", "temporaries", "inputs and others"
]
KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclass(frozen=True, slots=True)
class MemoryEvent:
    operator: str  # "" for a release between operators
    nbytes: int  # negative for a release
    live_bytes: int


@dataclass(frozen=True, slots=True)
class Block:
    """One tensor's memory. `name` is the operator that allocated it or, if it is older, where it is kept."""

    kind: Kind
    nbytes: int
    name: str
    location: Location | None = None  # the line that allocated it. None if it is older than the call
    remark: str = ""  # why `nbytes` is not the size of the tensor that `name` describes, if it is not

    def __str__(self) -> str:
        where = f" at {self.location}" if self.location else ""
        remark = f" ({self.remark})" if self.remark else ""
        return f"{format_bytes(self.nbytes)}, {self.kind}: {self.name}{remark}{where}"


@dataclass(frozen=True, repr=False)
class Footprint(Result):
    """`timeline` and what derives from it count the call's own allocations on `device`.

    `start_bytes`, `end_bytes` and the high-water mark also count the older tensors that the call can reach.
    """

    name: str
    device: str
    timeline: tuple[MemoryEvent, ...]
    process_bytes: int  # growth of the resident set: the operating system's view, which memory_profiler reads
    start_bytes: int = 0
    end_bytes: int = 0
    at_high_water: dict[Kind, int] = field(default_factory=dict)
    largest: tuple[Block, ...] = ()  # a few of each kind, from those live at the high-water mark
    notes: tuple[str, ...] = ()
    is_forecast: bool = False  # nothing was allocated, so `process_bytes` is 0

    @property
    def high_water_bytes(self) -> int:
        """The most that was live at once. This is what must fit on the device."""
        return sum(self.at_high_water.values())

    @property
    def growth_bytes(self) -> int:
        """How much more is live after the call than before it. A steady training step has none."""
        return self.end_bytes - self.start_bytes

    @property
    def replaced_bytes(self) -> int:
        """Older memory that the call freed, such as the last step's gradients."""
        return self.retained_bytes - self.growth_bytes if self.at_high_water else 0

    @property
    def peak_bytes(self) -> int:
        return max((event.live_bytes for event in self.timeline), default=0)

    @property
    def allocated_bytes(self) -> int:
        return sum(event.nbytes for event in self.timeline if event.nbytes > 0)

    @property
    def allocations(self) -> int:
        return sum(event.nbytes > 0 for event in self.timeline)

    @property
    def retained_bytes(self) -> int:
        """What the call allocated and was still live at the end: the result, and what autograd saved."""
        return self.timeline[-1].live_bytes if self.timeline else 0

    @property
    def by_operator(self) -> dict[str, int]:
        """Bytes allocated by each operator, largest first."""
        totals: Counter[str] = Counter()
        for event in self.timeline:
            if event.nbytes > 0:
                totals[event.operator or "outside operators"] += event.nbytes
        return dict(totals.most_common())

    def __repr__(self) -> str:
        firsts: dict[Kind, Block] = {}
        for block in self.largest:
            firsts.setdefault(block.kind, block)
        most = max((block.nbytes for block in self.largest), default=0)
        kinds = ", ".join(f"{kind} {format_bytes(n)}" for kind, n in self.at_high_water.items() if n)
        replaced = f" in place of {format_bytes(self.replaced_bytes)} that it freed" * bool(
            self.replaced_bytes
        )
        return "\n".join(
            [
                f"{'Forecast of ' * self.is_forecast}{self.name} on {self.device}: "
                f"high-water mark {format_bytes(self.high_water_bytes)}, "
                f"from {format_bytes(self.start_bytes)} at the start "
                f"to {format_bytes(self.end_bytes)} at the end",
                *[f"  Live at that mark: {kinds}"] * bool(kinds),
                *(f"    largest: {block}" for block in firsts.values() if 50 * block.nbytes >= most),
                f"  New in this call: peak {format_bytes(self.peak_bytes)}, "
                f"{format_bytes(self.allocated_bytes)} in {plural(self.allocations, 'allocation')}, "
                f"{format_bytes(self.retained_bytes)} retained{replaced}",
                *(f"  {note}" for note in self.notes),
            ]
        )
