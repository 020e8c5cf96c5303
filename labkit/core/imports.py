"""Acting on a module as soon as the program has imported it, without importing it first."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    def __init__(self, names: Collection[str], then: Callable[[str], object]) -> None:
        self.names, self.then = set(names), then

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name not in self.names:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, *where) for finder in later)), None)
        if spec is not None and (loader := spec.loader) is not None:
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                execute(module)
                if name in self.names:
                    self.then(name)

            vars(loader)["exec_module"] = exec_module
        return spec


@contextmanager
def after_importing(names: Collection[str], then: Callable[[str], object]) -> Iterator[None]:
    """Call `then(name)` for each of these modules: now if it is loaded, or else when its import ends."""
    loaded = [name for name in names if name in sys.modules]
    finder = _Finder(set(names) - set(loaded), then)
    try:
        sys.meta_path.insert(0, finder)
        for name in loaded:
            then(name)
        yield
    finally:
        finder.names.clear()
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)
