"""What `advise` returns."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from labkit.core.frames import Location
from labkit.core.installed import is_installed
from labkit.core.results import Result, with_text_only_of
from labkit.edits.splicing import diff_of
from labkit.units import format_bytes, listed, plural

Kind = Literal[
    "caller",  # the caller's tensor
    "parameter",  # a parameter or a buffer
    "outside",  # memory that the call did not allocate
    "saved",  # saved for backward
    "read",  # read later
    "alias",  # a live alias
    "escapes",  # outlives the call
    "broadcast",
    "dtype",
    "overlap",
    "autograd",  # a leaf, a guarded view or a hook
    "strides",  # later code depends on the result's strides
    "order",  # the operands cannot change places
    "opaque",  # the trace cannot see enough
    "form",  # there is no in-place way to write it
    "rehearsal",  # the edited code behaved differently
]


@dataclass(frozen=True)
class Obstacle:
    """One reason against an edit. `operand` is source text, or empty if the reason is about the whole."""

    kind: Kind
    text: str
    operand: str = ""
    location: Location | None = None

    def __str__(self) -> str:
        return f"`{self.operand}` {self.text}" if self.operand else self.text


@dataclass(frozen=True)
class Refusal:
    location: Location
    expression: str
    obstacles: tuple[Obstacle, ...]

    @property
    def kind(self) -> Kind:
        return self.obstacles[0].kind

    @property
    def reason(self) -> str:
        return "; ".join(map(str, self.obstacles))

    def __str__(self) -> str:
        return f"{self.location.place}: keep {self.expression}: {self.reason}"


@dataclass(frozen=True)
class Edit:
    """`saved_bytes` is the memory that is no longer allocated, summed over the `runs` of the line."""

    location: Location
    before: str
    after: str
    saved_bytes: int
    runs: int
    strides: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # before and after, if they differ
    through_view: bool = False
    batch_caution: str = ""  # why it is, or may be, unsafe at another batch size

    @property
    def depends_on_batch_size(self) -> bool:
        return bool(self.batch_caution)

    @property
    def in_library(self) -> bool:
        return is_installed(self.location.filename)

    @property
    def changes_strides(self) -> bool:
        return self.strides is not None

    @property
    def cautions(self) -> list[str]:
        cautions = [self.batch_caution] * self.depends_on_batch_size
        if self.in_library:
            cautions.append(
                "It lies in an installed library, where an upgrade would undo it. Edit a subclass or a copy."
            )
        if self.strides:
            cautions.append(f"The result's strides change from {self.strides[0]} to {self.strides[1]}.")
        if self.through_view:
            cautions.append("It writes through a view, so backward makes an extra copy of the gradient.")
        return cautions

    def __str__(self) -> str:
        runs = f" over {self.runs:,} runs" if self.runs > 1 else ""
        head = f"{self.location.place}: {self.before} -> {self.after}"
        return "\n    ".join([head, f"Saves {format_bytes(self.saved_bytes)}{runs}.", *self.cautions])


@dataclass(frozen=True, repr=False)
class Advice(Result):
    """`rewritten` maps the name of each edited file or cell to its whole new source; `sources` to the old.

    Those two are not saved. `diff` and `lines`, which are made from them, are.
    """

    name: str
    training: bool
    edits: tuple[Edit, ...]
    refusals: tuple[Refusal, ...]
    rewritten: dict[str, str] = field(compare=False)
    sources: dict[str, str] = field(compare=False)
    notes: tuple[str, ...] = ()
    peak_bytes: tuple[int, int] | None = None  # `footprint`'s, before and after all the edits
    diff: str = ""
    # By file and number, with their indentation.
    lines: dict[str, dict[str, str]] = field(default_factory=dict)
    conditions: tuple[str, ...] = ()  # under which the edits were checked too, as in "in eval mode"

    def __post_init__(self) -> None:
        if self.sources:
            diff = "".join(diff_of(name, self.sources[name], new) for name, new in self.rewritten.items())
            sources = {name: re.split(r"\r\n|\r|\n", text) for name, text in self.sources.items()}
            lines: dict[str, dict[str, str]] = {}
            for at in self.locations:
                if at.lineno <= len(source := sources.get(at.filename, [])):
                    lines.setdefault(at.filename, {})[str(at.lineno)] = source[at.lineno - 1]
            vars(self).update(diff=diff, lines=lines)

    @property
    def locations(self) -> list[Location]:
        """The lines that a view shows: those of the edits and refusals, and those that a refusal cites."""
        cited = [
            obstacle.location
            for refusal in self.refusals
            for obstacle in refusal.obstacles
            if obstacle.location and obstacle.location.filename == refusal.location.filename
        ]
        return [*(edit.location for edit in self.edits), *(each.location for each in self.refusals), *cited]

    def as_shown(self) -> Self:
        return with_text_only_of(self.locations, replace(self, rewritten={}, sources={}))

    @property
    def saved_bytes(self) -> int:
        return sum(edit.saved_bytes for edit in self.edits)

    @property
    def summary(self) -> str:
        total = len(self.edits) + len(self.refusals)
        if not total:
            return "No out-of-place pointwise operation ran in your source."
        among = plural(total, "pointwise operation")
        if not self.edits:
            return f"0 of {among} can safely go in place."
        return f"{len(self.edits)} of {among} can go in place, saving {format_bytes(self.saved_bytes)}."

    @property
    def peak(self) -> str:
        """What the edits do to the call's peak, in words. Empty if it was not measured."""
        if self.peak_bytes is None:
            return ""
        before, after = map(format_bytes, self.peak_bytes)
        if before == after:
            return (
                f"The call's peak stays at {before}: the memory that the edits save is not what is live then."
            )
        way = "falls" if self.peak_bytes[1] < self.peak_bytes[0] else "rises"
        return f"The call's peak {way} from {before} to {after}."

    @property
    def scope(self) -> str:
        mode = "" if self.training else ", without gradients"
        return (
            "The advice holds for the traced path, shapes, device, autocast setting and "
            + f"requires_grad flags{mode}. "
            + f"The edits were also run {listed(self.conditions)}. " * bool(self.edits and self.conditions)
            + "It counts bytes not allocated and promises no speed: race both versions with compare."
        )

    def __repr__(self) -> str:
        head = f"advise({self.name}, training={self.training}): {self.summary}"
        items = [f"  {item}" for item in (*self.edits, *self.refusals)]
        return "\n".join(filter(None, [head, *items, self.peak, *self.notes, self.scope]))
