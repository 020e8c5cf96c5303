"""Diagrams of lesson 14."""

from labkit.course.drawings import drawing
from labkit.views.sketch import Sketch


@drawing
def loading_ahead() -> Sketch:
    sketch = Sketch(
        290,
        "Time runs to the right. Without workers, the loop loads a batch and then trains on it. With "
        "workers, other processes load the coming batches, and the loop waits only when none is ready.",
    )
    sketch.text(4, 14, "No workers", anchor="start", bold=True)
    sketch.text(4, 52, "the loop", anchor="start")
    for n in range(3):
        sketch.box(100 + 264 * n, 34, 168, 36, f"load {n + 1}", tone="warn")
        sketch.box(270 + 264 * n, 34, 92, 36, f"train {n + 1}", tone="info")
    sketch.text(4, 116, "Two workers, with a core each", anchor="start", bold=True)
    for worker in range(2):
        sketch.text(4, 154 + 44 * worker, f"worker {worker + 1}", anchor="start")
        sketch.cells(100, 136 + 44 * worker, [f"load {n + worker}" for n in (1, 3, 5, 7)], "warn", (170, 36))
    sketch.text(4, 260, "the loop", anchor="start")
    sketch.box(100, 242, 168, 36, "wait", dashed=True)
    sketch.cells(270, 242, [f"train {n}" for n in range(1, 7)], "info", (94, 36))
    sketch.arrow((269, 218), (269, 241))
    return sketch


@drawing
def fork_or_spawn() -> Sketch:
    sketch = Sketch(
        230,
        "A forked worker is a copy of the running process, and shares its memory until either writes to it. "
        "A spawned worker is a new Python, which has to import torch and be sent the data set.",
    )
    main = sketch.box(
        4, 60, 190, 110, "your process", "torch is imported", "the data set exists", tone="info"
    )
    forked = sketch.box(
        330, 14, 566, 70, "a copy", "has all that you have, and is ready at once", tone="good"
    )
    steps = [
        sketch.box(330 + 196 * n, 146, 174, 70, *lines, tone="warn")
        for n, lines in enumerate((["start Python"], ["`import torch`"], ["get the data set"]))
    ]
    sketch.arrow(main.at(1, 0.3), (240, 93), (240, 49), forked.left, tone="good")
    sketch.arrow(main.at(1, 0.7), (240, 137), (240, 181), steps[0].left, tone="warn")
    sketch.arrow(steps[0].right, steps[1].left, tone="warn")
    sketch.arrow(steps[1].right, steps[2].left, tone="warn")
    sketch.text(280, 32, "fork", bold=True, tone="good")
    sketch.text(280, 198, "spawn", bold=True, tone="warn")
    return sketch


@drawing
def four_ways_to_pad() -> Sketch:
    sketch = Sketch(
        240,
        "Four texts of 2, 6, 3 and 5 words, in batches of two rows, with a limit of 8 words. "
        "A dashed square is padding: the model computes it, and the result is thrown away.",
    )
    tones = {"A": "info", "B": "good", "C": "warn", "D": "layer-1"}
    ways = {
        "To the limit": ["AA......", "BBBBBB..", "CCC.....", "DDDDD..."],
        "To the batch": ["AA....", "BBBBBB", "CCC..", "DDDDD"],
        "Buckets": ["AA.", "CCC", "DDDDD.", "BBBBBB"],
        "Packing": ["AABBBBBB", "CCCDDDDD"],
    }
    for x, (title, rows) in zip((4, 262, 468, 674), ways.items(), strict=True):
        sketch.text(x, 14, title, anchor="start", bold=True)
        for number, row in enumerate(rows):
            y = 38 + 32 * number + 18 * (number // 2)
            for place, text in enumerate(row):
                is_padding = text == "."
                sketch.box(
                    x + 27 * place,
                    y,
                    24,
                    28,
                    text.strip("."),
                    tone=tones.get(text, "grey"),
                    dashed=is_padding,
                )
        sketch.text(x, 214, f"{sum(map(len, rows))} positions", anchor="start")
    return sketch
