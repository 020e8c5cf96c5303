"""Diagrams of lesson 15."""

from labkit.course.drawings import drawing
from labkit.views.sketch import Sketch


@drawing
def memory_of_a_step() -> Sketch:
    sketch = Sketch(
        330,
        "Weights and the optimizer's state are always there. Forward saves activations, and backward frees "
        "them as it makes gradients. The tallest column is the high-water mark, and that is what must fit.",
    )
    saved, gradients = (1, 2, 3, 4, 3, 2, 1, 0, 0), (0, 0, 0, 0, 1, 2, 3, 4, 4)
    for n, (activations, made) in enumerate(zip(saved, gradients, strict=True)):
        x, top = 4 + 76 * n, 186 - 9 * made
        if made:
            sketch.box(x, top, 72, 9 * made - 2, tone="warn")
        if activations:
            sketch.box(x, top - 38 * activations, 72, 38 * activations - 2, tone="layer-1")
    sketch.box(4, 186, 680, 62, "optimizer state", tone="good")
    sketch.box(4, 250, 680, 36, "weights", tone="info")
    sketch.line((4, 30), (684, 30), tone="bad", dashed=True)
    sketch.text(696, 30, "high-water mark", anchor="start", bold=True, tone="bad")
    sketch.text(696, 100, "saved activations", "grow with the batch", anchor="start", tone="layer-1")
    sketch.text(696, 167, "gradients", anchor="start", tone="warn")
    for left, right, name in ((4, 304, "forward"), (308, 608, "backward"), (612, 684, "update")):
        sketch.arrow((left, 298), (right, 298))
        sketch.text((left + right) / 2, 316, name)
    return sketch


@drawing
def a_fake_tensor() -> Sketch:
    sketch = Sketch(
        210,
        "An operator can work out the shape and the dtype of its result without reading a number. A fake "
        "tensor has only those, so it takes no memory, and we still know how much the real one would take.",
    )
    for x, title, is_real in ((4, "A real tensor", True), (464, "A fake tensor", False)):
        sketch.region(x, 4, 432, 200, title)
        facts = sketch.box(
            x + 16, 50, 170, 130, "its description", "4096 × 4096", "float32", "on the CPU", tone="info"
        )
        lines = ("its numbers", "64 MiB") if is_real else ("no numbers", "counted as 64 MiB")
        numbers = sketch.box(x + 236, 50, 180, 130, *lines, tone="warn", dashed=not is_real)
        sketch.arrow(facts.right, numbers.left, dashed=not is_real)
    return sketch


@drawing
def an_adapter() -> Sketch:
    sketch = Sketch(
        250,
        "The large matrix is frozen, so it needs no gradient and no optimizer state. Two thin matrices "
        "beside it are trained. At rank 16 they have 131,072 numbers, where it has 16,777,216.",
    )
    x = sketch.box(4, 100, 70, 50, "`x`")
    frozen = sketch.box(270, 6, 320, 120, "the layer's own weights", "4096 × 4096", "frozen")
    down = sketch.box(220, 170, 190, 70, "down", "4096 to 16, trained", tone="good")
    up = sketch.box(450, 170, 190, 70, "up", "16 to 4096, trained", tone="good")
    plus = sketch.box(720, 100, 50, 50, "+")
    sketch.arrow(x.right, (140, 125), (140, 66), frozen.left)
    sketch.arrow((140, 125), (140, 205), down.left, tone="good")
    sketch.arrow(down.right, up.left, tone="good")
    sketch.arrow(frozen.right, (745, 66), plus.top)
    sketch.arrow(up.right, (745, 205), plus.bottom, tone="good")
    sketch.arrow(plus.right, sketch.box(816, 100, 80, 50, "result").left)
    return sketch


@drawing
def copies_or_shards() -> Sketch:
    sketch = Sketch(
        250,
        "Each strip stands for the weights, gradients and optimizer state of four blocks. With shards, a "
        "rank keeps half of each block. It fetches the other half of the weights just before the block runs, "
        "here block 2.",
    )
    for x, title in ((4, "Copies"), (464, "Shards")):
        sketch.text(x, 14, title, anchor="start", bold=True)
        for rank in range(2):
            y = 32 + 116 * rank
            sketch.region(x, y, 432, 96, f"rank {rank}")
            for block in range(4):
                left = x + 14 + 103 * block
                if title == "Copies":
                    sketch.box(left, y + 38, 96, 46, f"block {block + 1}", tone="info")
                    continue
                sketch.box(left + 49 * rank, y + 38, 47, 46, str(block + 1), tone="info")
                if block == 1:
                    sketch.box(left + 49 * (1 - rank), y + 38, 47, 46, "2", tone="warn", dashed=True)
    sketch.arrow((604, 116), (604, 186), tone="warn")
    sketch.arrow((654, 186), (654, 116), tone="warn")
    return sketch


@drawing
def a_full_card() -> Sketch:
    sketch = Sketch(
        250,
        "PyTorch reserves large blocks of the card, and places tensors in them. The gaps and the free memory "
        "together would hold the new tensor, but it needs one piece. That is fragmentation.",
    )
    sketch.region(4, 4, 892, 150, "the card's capacity")
    sketch.box(16, 76, 150, 56, "CUDA context,", "other programs")
    sketch.region(176, 36, 610, 108, "reserved by PyTorch", "info")
    x = 188
    for width, is_tensor in ((130, True), (84, False), (100, True), (70, False), (110, True), (82, False)):
        sketch.box(x, 76, width, 56, "allocated" if is_tensor else "gap", tone="info", dashed=not is_tensor)
        x += width + 2
    sketch.box(796, 76, 88, 56, "free", tone="good", dashed=True)
    wanted = sketch.box(366, 190, 220, 52, "the new tensor", tone="bad")
    sketch.text(wanted.right[0] + 14, 216, "fits in no single gap", anchor="start", tone="bad")
    return sketch
