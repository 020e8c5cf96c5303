"""The lessons' diagrams. Each module draws those of one lesson, and is named as its exercises are."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from importlib import import_module

from labkit.views.plain import View
from labkit.views.sketch import Sketch

_DRAWINGS: dict[str, Callable[[], Sketch]] = {}


def drawing(draw: Callable[[], Sketch]) -> Callable[[], Sketch]:
    """Register a diagram under its function's name, with hyphens for underscores."""
    name = draw.__name__.replace("_", "-")
    if _DRAWINGS.setdefault(name, draw) is not draw:
        raise ValueError(f"Two diagrams are called {name!r}. Rename one.")
    return draw


def drawings() -> dict[str, Callable[[], Sketch]]:
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return _DRAWINGS


def diagram(name: str) -> View:
    """End a cell with this to show the diagram."""
    if name not in drawings():
        raise KeyError(f"There is no diagram {name!r}. Choose from {sorted(_DRAWINGS)}.")
    return _DRAWINGS[name]().view()
