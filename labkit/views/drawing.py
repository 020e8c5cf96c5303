"""A graph as the shapes of an SVG picture. templates/_drawing.html writes them out."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from labkit.graphs.dag import NODE_LIMIT, Node
from labkit.views.layout import Point, folded, lay_out

_FRAME_WIDTH, _FRAME_HEIGHT, _SMALLEST_SCALE, _MARGIN = 890, 400, 0.78, 4
# The text is monospaced, so its width is known without a browser.
_LABEL_CHAR, _DETAIL_CHAR, _LINE, _COLUMNS, _DETAIL_LINES = 7.3, 6.4, 14, 32, 5


@dataclass(frozen=True)
class Box:
    kind: str
    label: str
    details: list[str]
    tooltip: str
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True)
class Drawing:
    """`edges` and `arrowheads` are SVG paths. `hidden` counts the nodes that were folded."""

    boxes: list[Box]
    edges: str
    arrowheads: str
    width: int
    height: int
    scale: float
    scrolls: bool
    hidden: int


def _shortened(text: str) -> str:
    return text if len(text) <= _COLUMNS else f"{text[: _COLUMNS // 3]}…{text[-2 * _COLUMNS // 3 + 2 :]}"


def _details(node: Node) -> list[str]:
    lines = textwrap.wrap(", ".join(node.details), 24) if node.kind == "fused" else list(node.details)
    if len(lines) > _DETAIL_LINES:
        lines[_DETAIL_LINES - 1 :] = ["…"]
    return [_shortened(line) for line in lines]


def _size(label: str, details: list[str]) -> Point:
    width = max([len(label) * _LABEL_CHAR, *(len(line) * _DETAIL_CHAR for line in details)])
    return width + 14, 24 + _LINE * len(details)


def _fit(width: float, height: float) -> float:
    return min(1, _FRAME_WIDTH / width, _FRAME_HEIGHT / height)


def draw(nodes: Sequence[Node], *, backward: bool = False) -> Drawing:
    """Left to right if that fits the frame, and otherwise top to bottom. `backward` turns the arrows."""
    shown = folded(nodes, NODE_LIMIT)
    texts = [(_shortened(node.label), _details(node)) for node in shown]
    sizes = [_size(*text) for text in texts]
    layout = lay_out(shown, sizes)
    sideways = _fit(layout.length, layout.breadth) >= _SMALLEST_SCALE
    if not sideways:
        layout = lay_out(shown, [(height, width) for width, height in sizes])

    def place(along: float, across: float) -> Point:
        return (along + _MARGIN, across + _MARGIN) if sideways else (across + _MARGIN, along + _MARGIN)

    def path(*points: Point) -> str:
        return " ".join("{:.0f},{:.0f}".format(*place(*point)) for point in points)

    segments, arrowheads = [], []
    for route in layout.routes:
        for (start, left), (end, right) in itertools.pairwise(route):
            middle = (start + end) / 2
            bend = f"C{path((middle, left), (middle, right), (end, right))}"
            segments.append(f"M{path((start, left))}{bend if left != right else 'L' + path((end, right))}")
        (tip, side), back = (route[0], 6) if backward else (route[-1], -6)
        arrowheads.append(f"M{path((tip, side), (tip + back, side - 3.5), (tip + back, side + 3.5))}z")
    boxes = []
    for node, text, (width, height), centre in zip(shown, texts, sizes, layout.centres, strict=True):
        x, y = place(*centre)
        tooltip = "\n".join([node.label, *node.details, *([str(node.location)] if node.location else [])])
        boxes.append(Box(node.kind, *text, tooltip, x - width / 2, y - height / 2, width, height))
    width, height = (round(extent + _MARGIN) for extent in place(layout.length, layout.breadth))
    scrolls = not sideways and _fit(width, height) < _SMALLEST_SCALE
    scale = max(_SMALLEST_SCALE, _fit(width, 1)) if scrolls else _fit(width, height)
    hidden = len(nodes) - sum(node.kind != "folded" for node in shown)
    edges, heads = "".join(dict.fromkeys(segments)), "".join(dict.fromkeys(arrowheads))
    return Drawing(boxes, edges, heads, width, height, scale, scrolls, hidden)
