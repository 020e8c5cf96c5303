"""Lesson 14's pipeline after its repairs, against its start.

    python benchmarks/feeding.py

Target: 3×, with the same batches. The first race checks the batches, and the others the losses.
"""

import torch
from lesson_code import lesson_code

from labkit import compare, host


def main() -> None:
    lesson = lesson_code("14", "plain", "repaired", "with_workers", "train")
    loaders = {"start": lesson.plain, "2 workers": lesson.with_workers(2)}
    loaders |= lesson.repaired

    def decode_and_train() -> torch.Tensor:
        torch.stack([lesson.decode(path) for path, _ in lesson.files])
        return lesson.train(loaders["and batched"], epochs=10)

    races = {
        "The loader alone": {name: lambda one=one: list(one) for name, one in loaders.items()},
        "An epoch of training": {name: lambda one=one: lesson.train(one) for name, one in loaders.items()},
        "Ten epochs, with the decoding": {
            "start": lambda: lesson.train(lesson.plain, epochs=10),
            "repaired": decode_and_train,
        },
    }
    print(host().summary)
    for title, variants in races.items():
        print(compare(variants, title=title, budget_s=5, rtol=0, atol=0, progress=False), flush=True)


if __name__ == "__main__":
    main()
