"""The five layers, and where each lesson stands among them."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


class Layer(NamedTuple):
    name: str
    holds: str


class Lesson(NamedTuple):
    number: str
    title: str
    layers: tuple[int, ...]
    file: str = ""


LAYERS = (
    Layer("CPython", "bytecode, objects, reference counts, the GIL"),
    Layer("PyTorch frontend", "the dispatcher, autograd, graph capture"),
    Layer("PyTorch backend", "kernels, libraries, threads, the allocator"),
    Layer("Hardware abstraction", "SIMD level, strides, pages, the GPU driver"),
    Layer("Hardware", "cores, caches, memory bandwidth"),
)

LESSONS = (
    Lesson("00", "Measure first", (1, 2, 3, 4, 5), "00-measure-first.ipynb"),
    Lesson("01", "The Python layer", (1,), "01-python-layer.ipynb"),
    Lesson("02", "The PyTorch frontend", (2,), "02-pytorch-frontend.ipynb"),
    Lesson("03", "The PyTorch backend", (3,), "03-pytorch-backend.ipynb"),
    Lesson("04", "Hardware abstraction", (4,), "04-hardware-abstraction.ipynb"),
    Lesson("05", "Hardware", (5,), "05-hardware.ipynb"),
    Lesson("06", "The += speedup", (3, 4, 5), "06-plus-equals.ipynb"),
    Lesson("07", "The version counter", (1, 2), "07-version-counter.ipynb"),
    Lesson("08", "Fusion", (2, 3, 5), "08-fusion.ipynb"),
    Lesson("09", "Specialization", (2, 3), "09-specialization.ipynb"),
    Lesson("10", "What autodiff costs", (1, 2, 3), "10-autodiff-cost.ipynb"),
    Lesson("11", "The tuning menu", (2, 3, 4, 5), "11-tuning-menu.ipynb"),
    Lesson("12", "Capstone", (1, 2, 3, 4, 5), "12-capstone.ipynb"),
    Lesson("13", "Your own training script", (1, 2, 3), "13-your-own-script.ipynb"),
    Lesson("14", "Feeding the model", (1, 2, 4), "14-feeding-the-model.ipynb"),
    Lesson("15", "Will it fit?", (2, 3, 5), "15-will-it-fit.ipynb"),
    Lesson("16", "Write a kernel", (3, 4, 5), "16-write-a-kernel.ipynb"),
    Lesson("17", "Decoding a language model", (1, 3, 5), "17-decoding.ipynb"),
)


def notebooks_folder() -> Path:
    """A wheel has the course's notebooks inside the package, a checkout beside it."""
    package = Path(__file__).resolve().parents[1]
    return package / "notebooks" if (package / "notebooks").is_dir() else package.parent / "notebooks"
