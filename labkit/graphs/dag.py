"""The one shape that all three kinds of graph are reduced to, so that one view can draw them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from labkit.core.frames import Location, is_library, locate

Kind = Literal["input", "op", "output", "fused", "guard", "fallback", "saves", "stale", "folded"]

NODE_LIMIT, GRAPHS_DRAWN = 250, 12  # in one drawing, and in one view


@dataclass(frozen=True)
class Node:
    """A box in a drawing. `inputs` are positions in the tuple of nodes that this one belongs to."""

    label: str
    kind: Kind = "op"
    inputs: tuple[int, ...] = ()
    details: tuple[str, ...] = ()
    location: Location | None = None


def lines_drawn(*graphs: Sequence[Any]) -> Iterator[Location | None]:
    """The lines of those graphs whose nodes are all drawn. A drawing shows each when it is hovered over."""
    return (node.location for nodes in graphs if len(nodes) <= NODE_LIMIT for node in nodes)


def frames_in(text: str) -> list[tuple[str, int]]:
    """The files and lines that a printed traceback names, in its order."""
    return [(filename, int(line)) for filename, line in re.findall(r'File "(.+)", line (\d+)', text)]


def innermost(stack: list[tuple[str, int]]) -> Location | None:
    """The innermost line of the user's, or of the library's when the user wrote none of it."""
    own = [frame for frame in stack if not is_library(frame[0])] or stack
    return locate(*own[-1]) if own else None
