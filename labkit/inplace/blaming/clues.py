"""A finding, with what the run showed that a patch needs to know."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from labkit.inplace.blaming.evidence import Route
from labkit.inplace.blaming.result import Finding
from labkit.inplace.blaming.scenes import Scene
from labkit.inplace.blaming.sites import Instruction


@dataclass(frozen=True)
class Clues:
    """It keeps no tensor alive."""

    route: Route | None  # None for an error that PyTorch raised at the write
    scenes: Sequence[Scene] = ()
    all_writes_seen: bool = True
    saved_by: Instruction | None = None
    operands: frozenset[str] = frozenset()  # how that line calls the saved tensor
    to_a_slice: bool = False
    entered_by: Instruction | None = None  # the `with torch.inference_mode()` under which the tensor was made


class Case(NamedTuple):
    finding: Finding
    clues: Clues | None = None  # None if the cure depends on what the author meant
    earlier_passes: int = 0  # backward passes that had ended when it was found
