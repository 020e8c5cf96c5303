"""What a trace records: the life of each block of memory, and each pointwise operation."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from labkit.core.frames import Line
from labkit.inplace.advising.results import Kind


class Hazard(NamedTuple):
    """A reason not to overwrite an operand. `{line}` in the text stands for `line`."""

    kind: Kind
    text: str
    line: Line | None = None


class Use(NamedTuple):
    tick: int
    line: Line | None
    tensor_id: int


class Twin(NamedTuple):
    """Memory that `operator` copied from or to in this call, and that it may share in another."""

    memory: Memory
    operator: str
    line: Line | None


@dataclass(eq=False)
class Memory:
    """One storage. `owner` says whose it is, unless the call allocated it."""

    owner: Hazard | None = None
    saved: Hazard | None = None
    hidden: Hazard | None = None
    reshaped: Hazard | None = None
    survives: bool = False
    uses: list[Use] = field(default_factory=list)
    twins: list[Twin] = field(default_factory=list)

    def possible_aliases(self) -> list[Twin]:
        """Its twins and theirs, each with the first operator on the way there."""
        found, seen = list(self.twins), {self, *(twin.memory for twin in self.twins)}
        for twin in found:
            further = [other.memory for other in twin.memory.twins if other.memory not in seen]
            found += [twin._replace(memory=memory) for memory in further]
            seen.update(further)
        return found

    def first_use_after(self, tick: int) -> Use | None:
        index = bisect.bisect_right(self.uses, tick, key=lambda use: use.tick)
        return self.uses[index] if index < len(self.uses) else None


@dataclass
class Operand:
    """A tensor as it was when an operation read it. `misfit` is why it could not have held the result."""

    memory: Memory
    tensor_id: int
    misfit: Hazard | None
    strides: tuple[tuple[int, ...], tuple[int, ...]] | None
    through_view: bool
    narrow: bool  # it has a leading dimension of size 1, and the other operand is a tensor


@dataclass
class Run:
    """One execution of a pointwise operation. `operands` are its first two arguments, None for numbers."""

    tick: int
    func: Any
    name: str
    arity: int
    keywords: frozenset[str]
    operands: tuple[Operand | None, ...]
    result: Memory
    result_bytes: int
    in_module: bool


@dataclass
class Trace:
    """`runs` is keyed by bytecode instruction: a file, a code object and an offset.

    `outline` lists the other calls in order, each with whether it returned memory that it was given.
    """

    runs: dict[tuple[str, CodeType, int], list[Run]] = field(default_factory=dict)
    outline: list[tuple[str, bool, Line | None]] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)
    recorded_graph: bool = False
    ran_backward: bool = False
    writes_to_saved: int = 0
