"""Lesson 16's matrix product against `torch.mm`.

    python benchmarks/products.py

Target: at least 0.9×, from 384² to 1,024², and at sizes that are no multiple of its tile.
"""

import torch
from lesson_code import lesson_code

from labkit import host

SIZES = (384, 385, 512, 641, 768, 1001, 1024)


def main() -> None:
    lesson = lesson_code("16", "race", "tiles")
    print(host().summary)
    for threads in sorted({1, torch.get_num_threads()}):
        for size in SIZES:
            race = lesson.race({"tiles": lesson.tiles}, size, threads, budget_s=1.5, progress=False)
            gain, rate = race.speedup("tiles", over="torch.mm"), 2 * size**3 / race.seconds("tiles") / 1e9
            print(
                f"threads {threads}, size {size:4}: {gain}, {rate:.0f} GFLOP/s {race.disturbed}", flush=True
            )


if __name__ == "__main__":
    main()
