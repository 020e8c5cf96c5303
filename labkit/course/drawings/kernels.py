"""Diagrams of lesson 16."""

from collections.abc import Callable

from labkit.course.drawings import drawing
from labkit.views.sketch import Sketch


def _grid(
    sketch: Sketch, x: float, y: float, name: str, tone: str, is_used: Callable[[int, int], bool]
) -> None:
    sketch.text(x + 59, y - 14, f"`{name}`")
    for row in range(6):
        tones = [tone if is_used(row, column) else "grey" for column in range(6)]
        sketch.cells(x, y + 20 * row, [""] * 6, tones, (20, 18))


@drawing
def from_a_cell_to_a_call() -> Sketch:
    sketch = Sketch(
        130,
        "The compiler turns the cell into a library of machine code. Before Python calls it with new sizes, "
        "another process tries the same call on copies of the tensors.",
    )
    stages = (
        ("your cell", "C++", "grey"),
        ("compiler", "makes machine code", "info"),
        ("trial", "in another process", "warn"),
        ("the real call", "on your tensors", "good"),
    )
    boxes = [
        sketch.box(4 + 234 * n, 6, 190, 70, *lines, tone=tone) for n, (*lines, tone) in enumerate(stages)
    ]
    for before, after in zip(boxes, boxes[1:], strict=False):
        sketch.arrow(before.right, after.left)
    sketch.text(boxes[1].top[0], 104, "an error names your line", tone="info")
    sketch.text(boxes[2].top[0], 104, "a crash stays here", tone="warn")
    return sketch


@drawing
def down_or_along() -> Sketch:
    sketch = Sketch(
        240,
        "The coloured elements are those that the innermost loop touches. A matrix is stored row by row. So "
        "going down a column of b uses one number of each cache line, and going along a row uses all of it.",
    )
    sketch.text(4, 14, "Innermost loop over `p`", anchor="start", bold=True)
    _grid(sketch, 4, 66, "a", "good", lambda row, column: row == 1)
    _grid(sketch, 148, 66, "b", "bad", lambda row, column: column == 2)
    _grid(sketch, 292, 66, "c", "info", lambda row, column: (row, column) == (1, 2))
    sketch.text(207, 212, "each step jumps a whole row of `b`", tone="bad")
    sketch.line((450, 4), (450, 230), dashed=True)
    sketch.text(488, 14, "Innermost loop over `j`", anchor="start", bold=True)
    _grid(sketch, 488, 66, "a", "info", lambda row, column: (row, column) == (1, 3))
    _grid(sketch, 632, 66, "b", "good", lambda row, column: row == 3)
    _grid(sketch, 776, 66, "c", "good", lambda row, column: row == 1)
    sketch.text(691, 212, "each step moves to the next number", tone="good")
    return sketch


@drawing
def a_tile_in_registers() -> Sketch:
    sketch = Sketch(
        300,
        "One turn of the innermost loop. Each sum is its row's number from a, times its column's vector from "
        "b. The twelve sums stay in registers until the loop ends, and are written to c once.",
    )
    sketch.cells(170, 10, ["a vector of `b`", "the next vector"], "warn", (170, 36))
    sketch.region(160, 62, 358, 232, tone="good")
    for row in range(6):
        sketch.box(60, 72 + 36 * row, 70, 32, "`a`", tone="info")
        sketch.arrow((130, 88 + 36 * row), (168, 88 + 36 * row), tone="info")
        sketch.cells(170, 72 + 36 * row, [f"`sums[{row}][{half}]`" for half in range(2)], "good", (170, 32))
    for x in (254, 424):
        sketch.arrow((x, 46), (x, 71), tone="warn")
    sketch.box(580, 62, 316, 100, "Without a tile", "2 loads and 1 store", "for 1 multiply-add")
    sketch.box(
        580, 194, 316, 100, "With this tile", "8 loads and no store", "for 12 multiply-adds", tone="good"
    )
    return sketch


@drawing
def online_softmax() -> Sketch:
    sketch = Sketch(
        230,
        "The scores 1, 3, 5 and 2 arrive in two blocks. The second block has a larger top, so the total so "
        "far is multiplied by exp(3 − 5). It is then what it would have been, had we known the 5 from the "
        "start.",
    )
    first = sketch.box(4, 110, 300, 100, "top = 3", "total = exp(1 − 3) + exp(3 − 3)", "= 1.135", tone="info")
    lines = ("top = 5", "total = 0.154 + exp(5 − 5) + exp(2 − 5)", "= 1.203")
    second = sketch.box(536, 110, 360, 100, *lines, tone="good")
    for box, scores, tone in ((first, ["1", "3"], "info"), (second, ["5", "2"], "good")):
        sketch.cells(box.top[0] - 60, 14, scores, tone, (61, 48))
        sketch.arrow((box.top[0], 62), box.top, tone=tone)
    sketch.arrow(first.right, second.left, tone="warn")
    sketch.text(420, 140, "× exp(3 − 5)", bold=True, tone="warn")
    sketch.text(420, 182, "1.135 becomes 0.154", tone="warn")
    return sketch
