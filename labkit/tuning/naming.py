"""How the user would write an object, such as `trainer.model`, at the place where new code will stand."""

from __future__ import annotations

import ast
import functools
import inspect
import keyword
import re
from collections.abc import Collection
from types import FrameType
from typing import Any

from labkit.core.frames import callable_name, user_frame
from labkit.core.reach import Found, Walk
from labkit.edits.running import Scope
from labkit.internals.tensors import plainly

_STEP = re.compile(r"\.[^\W\d]\w*|\[(\d+|'[\w .-]*')\]")  # what can be pasted: `.model`, `[0]`, `['critic']`
_IPYTHONS = re.compile(r"_+\d*|_[io]h|In|Out|__\w+__")  # where it keeps earlier cells and their results


def _path(item: Found) -> str | None:
    """None if the way to the object cannot be written down, as when it leads through a closure."""
    link = item
    while link.parent is not None:
        if not _STEP.fullmatch(link.step):
            return None
        link = link.parent
    path = re.sub(r"\.(\d+)\b", r"[\1]", item.path)  # the layers of a Sequential
    return path if re.fullmatch(rf"{link.step}({_STEP.pattern})*", path) else None


class Names:
    """`unset` are variables of that frame which have no value yet where the code will stand."""

    def __init__(self, frame: FrameType | None = None, unset: Collection[str] = ()) -> None:
        self.scope = Scope(frame or user_frame())
        variables = [pair for pair in self.scope.variables.items() if pair[0] not in unset]
        self._variables = {n: v for n, v in variables if n.isidentifier() and not _IPYTHONS.fullmatch(n)}
        self.made_up: dict[str, Any] = {}  # the objects that have no name there

    @functools.cached_property
    def _found(self) -> dict[int, Found]:
        holders = {n: v for n, v in self._variables.items() if not inspect.isroutine(v)}
        with plainly():
            return {id(item.obj): item for item in Walk(data_objects=2_000).from_roots(holders)}

    def known(self, obj: Any) -> str | None:
        if name := next((name for name, value in self._variables.items() if value is obj), None):
            return name
        if inspect.ismethod(obj) and (owner := self.known(obj.__self__)) and obj.__name__.isidentifier():
            return f"{owner}.{obj.__name__}"
        return _path(self._found[id(obj)]) if id(obj) in self._found else None

    def of(self, obj: Any, role: str) -> str:
        """An object with no name here is called after its `role`, and `legend` explains that."""
        if name := self.known(obj):
            return name
        name = next((name for name, known in self.made_up.items() if known is obj), None) or self.unused(role)
        self.made_up[name] = obj
        return name

    def unused(self, name: str) -> str:
        """A name that overwrites none of the user's variables."""
        while self.scope.is_taken(name) or name in self.made_up or keyword.iskeyword(name):
            name += "_"
        return name

    def legend(self, code: str) -> list[str]:
        used = {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}
        kinds = {
            name: re.sub(r"\W", "", callable_name(obj)) for name, obj in self.made_up.items() if name in used
        }
        lines = [f"`{name}` stands for your {kind}, which has no name here." for name, kind in kinds.items()]
        return lines + ["So these lines cannot be pasted as they are. Adapt them:"] * bool(lines)
