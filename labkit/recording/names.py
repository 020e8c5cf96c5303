"""The path of each module, as in "model.blocks.3.attention"."""

from __future__ import annotations

import re
import weakref
from typing import Any

from torch import nn

from labkit.core.reach import Found


class ModuleNames:
    """The program's thread adds names and the sampling thread reads them. No module is kept alive."""

    def __init__(self) -> None:
        self._names: dict[int, tuple[str, weakref.ref[nn.Module]]] = {}
        self.classes: dict[str, str] = {}

    def __contains__(self, module: nn.Module) -> bool:
        return id(module) in self._names

    def of(self, module: Any) -> str:
        known = self._names.get(id(module))
        return known[0] if known else type(module).__name__

    def add(self, module: nn.Module, name: str) -> None:
        """Name the module and all in it. One that has a name keeps it."""
        for path, inner in nn.Module.named_modules(module, prefix=name):
            if (key := id(inner)) not in self._names:
                path = path.replace("._orig_mod", "")  # the module inside a compiled one
                self._names[key] = path, weakref.ref(inner, lambda _, key=key: self._names.pop(key, None))  # type: ignore[misc]
                self.classes[path] = type(inner).__name__

    def add_variables(self, found: list[Found]) -> None:
        """Name each outermost module after the variable or attribute that holds it."""
        modules = [item for item in found if issubclass(type(item.obj), nn.Module)]
        inner = {id(child) for item in modules for child in nn.Module.children(item.obj)}
        for item in modules:
            if id(item.obj) not in inner:
                named = re.search(r"([A-Za-z]\w*)(?:\[(\d+)\])?$", item.path)
                usable = named and named[1] not in ("self", "fn", "args")
                name = ".".join(filter(None, named.groups())) if named and usable else ""
                self.add(item.obj, name or type(item.obj).__name__)
