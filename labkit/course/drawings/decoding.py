"""Diagrams of lesson 17."""

from labkit.course.drawings import drawing
from labkit.views.sketch import Sketch


@drawing
def one_token() -> Sketch:
    sketch = Sketch(
        250,
        "A token goes through thirty layers of two parts each, and then through the head, which scores every "
        "possible next token. The best one is fed back in. Each name in code is a matrix.",
    )
    token = sketch.box(4, 62, 84, 70, "token")
    embedding = sketch.box(116, 62, 126, 70, "embedding", "576 numbers")
    sketch.region(268, 8, 392, 152, "a layer, 30 times", "info")
    attention = sketch.box(282, 48, 178, 98, "attention", "looks at the past", "`qkv`, `out`", tone="info")
    mlp = sketch.box(486, 48, 160, 98, "MLP", "on one token", "`gate_up`, `down`", tone="info")
    head = sketch.box(686, 62, 210, 70, "`head`", "49,152 scores", tone="warn")
    for before, after in ((token, embedding), (embedding, attention), (attention, mlp), (mlp, head)):
        sketch.arrow(before.right, after.left)
    sketch.arrow(head.bottom, (head.bottom[0], 200), (token.bottom[0], 200), token.bottom, tone="good")
    sketch.text(450, 222, "the token with the highest score comes next", tone="good")
    return sketch


@drawing
def the_cache() -> Sketch:
    sketch = Sketch(
        250,
        "Each row is one step. Without a cache, every step puts the whole text through the model again. With "
        "one, the keys and values of earlier tokens are kept, and only the newest token goes through.",
    )
    words = ["The", "sea", "is", "calm", "again", "now"]
    for x, title, keeps in ((4, "Without a cache", False), (484, "With a cache", True)):
        sketch.text(x, 14, title, anchor="start", bold=True)
        for step, count in enumerate(range(3, 7)):
            old = count - 1 if keeps and step else 0
            sketch.cells(
                x, 36 + 42 * step, words[:count], ["grey"] * old + ["warn"] * (count - old), (68, 36)
            )
    sketch.text(700, 54, "prefill", anchor="start", tone="info")
    sketch.text(768, 96, "decode", anchor="start", tone="info")
    for x, tone, meaning in ((250, "warn", "computed"), (450, "grey", "read from the cache")):
        sketch.box(x, 220, 24, 22, tone=tone)
        sketch.text(x + 32, 231, meaning, anchor="start")
    return sketch


@drawing
def one_read_many_uses() -> Sketch:
    sketch = Sketch(
        220,
        "A step reads every weight from memory once, however many tokens it works on. With one token, each "
        "weight is used in one multiply-add. With sixteen, the same trip serves sixteen.",
    )
    for y, count, words in ((8, 1, "1 token"), (120, 16, "16 tokens")):
        memory = sketch.box(4, y, 200, 88, "main memory", "all the weights")
        core = sketch.region(360, y, 536, 88, f"the cores, with {words}", "info")
        sketch.arrow(memory.right, core.left, tone="warn")
        sketch.text(282, y + 26, "one trip", tone="warn")
        for n in range(16):
            sketch.box(374 + 32 * n, y + 40, 28, 34, "×" * (n < count), tone="info", dashed=n >= count)
    return sketch


@drawing
def guess_and_check() -> Sketch:
    sketch = Sketch(
        240,
        "One step checks four guesses. The first two are what the model chose itself. The third is not, so "
        "we take the model's choice there and drop the rest. That makes three tokens for one trip to memory.",
    )
    sketch.text(4, 52, "goes in", anchor="start")
    sketch.text(4, 162, "the model's", "next token", anchor="start")
    sketch.text(205, 14, "the last token", bold=True)
    sketch.text(585, 14, "four guesses", bold=True)
    given = sketch.cells(
        130, 32, ["The", "sea", "is", "blue", "and"], ["grey", "good", "good", "bad", "grey"], (152, 42)
    )
    chosen = sketch.cells(
        130, 142, ["sea", "is", "calm", "and", "deep"], ["good"] * 3 + ["grey"] * 2, (152, 42)
    )
    for above, below in zip(given, chosen, strict=True):
        sketch.arrow(above.bottom, below.top)
    for below, above, tone in zip(chosen, given[1:], ("good", "good", "bad"), strict=False):
        sketch.line(below.at(0.8, 0), above.at(0.2, 1), tone=tone, dashed=True)
    sketch.text(357, 212, "kept", bold=True, tone="good")
    sketch.text(737, 212, "dropped, since they follow “blue”")
    return sketch
