"""What the instruments' results and refusals have in common."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Self, TypeVar

from labkit.core.frames import Location

T = TypeVar("T")

_IN_ASCII = str.maketrans({"µ": "u", "×": "x", "±": "+/-", "·": "|", "…": "...", "→": "->", "≈": "~"})


class TooLarge(ValueError):
    """The call is beyond an instrument's limit, past which the instrument would take gigabytes."""

    def __init__(self, instrument: str, limit: str) -> None:
        super().__init__(instrument, limit)

    def __str__(self) -> str:
        return (
            f"The call is too long for {self.args[0]}, which takes up to {self.args[1]}. "
            "Pass a part of it, such as one step of a loop or a shorter sequence."
        )


def printable(text: str) -> str:
    """`text`, or its nearest spelling that standard output can encode, as under Windows's code pages."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        return text.translate(_IN_ASCII).encode(encoding, "backslashreplace").decode(encoding)
    return text


def with_text_only_of(shown: Iterable[Location | None], value: T) -> T:
    """A copy of a result in which every other `Location` has lost its line of source."""
    kept = set(shown)

    def strip(part: Any) -> Any:
        if isinstance(part, Location):
            return part if part in kept else replace(part, text="")
        if is_dataclass(part) and not isinstance(part, type):
            return replace(part, **{f.name: strip(getattr(part, f.name)) for f in fields(part)})
        if type(part) is dict:
            return {key: strip(item) for key, item in part.items()}
        return tuple(map(strip, part)) if type(part) is tuple else part

    return strip(value)


@dataclass(frozen=True)
class Provenance:
    """Where and when a result was first saved."""

    machine: str
    versions: dict[str, str]
    date: str  # ISO 8601, in UTC
    notebook: str = ""  # its file name, if the result was saved from one and that is known

    def __str__(self) -> str:
        versions = ", ".join(
            f"{name} {version}" for name, version in self.versions.items() if name != "torch"
        )
        return f"Saved on {self.date[:10]}, on {self.machine}, {versions}"


class Result:
    """A result's `repr` is its plain text, and `print` shows that on any console."""

    provenance: Provenance | None = None  # set by `load`

    def as_shown(self) -> Self:
        """What `save` writes: the result without any of the user's source that its view leaves out."""
        return self

    def __str__(self) -> str:
        return printable(repr(self))
