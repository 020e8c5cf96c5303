"""A step's time set against this machine's roofs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from labkit.units import format_bytes, format_ratio, format_seconds, format_share, listed, three_digits

Part = Literal[
    "at the roof",
    "kernels below their roof",
    "small operators",
    "Python",
    "data",
    "waiting",
    "other steps' work",
]
PARTS: tuple[Part, ...] = get_args(Part)
_WORTH_NAMING = 0.03
# What could win each part back.
_WAYS_ON: dict[Part, str] = {
    "kernels below their roof": "`tune` tries other layouts, threads and compiling",
    "small operators": "larger batches or `torch.compile` do the same work in fewer operators",
    "Python": "larger batches spread it over more examples",
}


def format_flops(flops: float) -> str:
    for prefix, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if flops >= size:
            return f"{three_digits(flops / size)} {prefix}FLOP"
    return f"{flops:.0f} FLOP"


@dataclass(frozen=True)
class Account:
    """Of one step. `parts` add up to its time, and the first of them is the floor."""

    flops: int
    nbytes: int  # that its operators must read and write
    parts: dict[Part, float]  # in seconds

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    @property
    def floor_seconds(self) -> float:
        return self.parts["at the roof"]

    @property
    def share_of_roof(self) -> float:
        return self.floor_seconds / self.seconds

    @property
    def rest(self) -> dict[Part, float]:
        """The shares of the parts above the floor that are worth naming, largest first."""
        shares = {part: t / self.seconds for part, t in self.parts.items() if part != "at the roof"}
        return {p: s for p, s in sorted(shares.items(), key=lambda item: -item[1]) if s >= _WORTH_NAMING}

    @property
    def work(self) -> str:
        return (
            f"A step does {format_flops(self.flops)} and moves {format_bytes(self.nbytes)}. On this machine "
            f"that takes at least {format_seconds(self.floor_seconds)}, which is "
            f"{format_share(self.share_of_roof)} of its {format_seconds(self.seconds)}."
        )

    @property
    def room(self) -> str:
        """How much is left to gain, and where."""
        if not self.rest or self.share_of_roof > 0.8:
            return (
                "It runs close to this machine's roof, so only less work or a faster machine can help much."
            )
        gain = "over 20×" if self.share_of_roof < 0.05 else format_ratio(1 / self.share_of_roof)
        part, share = next(iter(self.rest.items()))
        way_on = f": {_WAYS_ON[part]}" if part in _WAYS_ON else ""
        return f"The room that is left is {gain}. {format_share(share)} of the time is {part}{way_on}."

    def __str__(self) -> str:
        rest = listed([f"{part} {format_share(share)}" for part, share in self.rest.items()])
        return f"{self.work} The rest: {rest}." if rest else self.work
