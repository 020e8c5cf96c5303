"""Puts a wrapper in the place of a function, under every name that the function has in any module."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

#: Takes the real function and then its arguments.
Around = Callable[..., Any]

_USED_BY_IMPORT = ("posix", "nt", "_io")


class _Wrapper:
    """Equal to the real function, since `shutil` asks questions like `os.stat in os.supports_dir_fd`."""

    def __init__(self, real: Any, around: Around) -> None:
        functools.update_wrapper(self, real, updated=())
        self.real, self._around = real, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.real, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.real

    def __hash__(self) -> int:
        return hash(self.real)


@functools.lru_cache(maxsize=16)
def _libraries_without(functions: frozenset[int]) -> dict[str, int]:
    """Those that had no name for these functions, each with its count of names then. There are thousands."""
    return {}


def _rebind(new_by_id: dict[int, Any], without: dict[str, int]) -> None:
    """`from os import remove` gives a function another name, and so does IPython's own `open`."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name not in _USED_BY_IMPORT:
            names = ModuleType.__getattribute__(module, "__dict__")  # a lazy module stays unloaded
            if without.get(name) == len(names):
                continue
            if not new_by_id.keys().isdisjoint(map(id, list(names.values()))):
                names.update({key: new_by_id[id(v)] for key, v in list(names.items()) if id(v) in new_by_id})
            elif "site-packages" in str(names.get("__file__")):
                without[name] = len(names)


def _method(real: Any, around: Around) -> Any:
    @functools.wraps(real)
    def method(*args: Any, **kwargs: Any) -> Any:
        return around(real, *args, **kwargs)

    return method


@contextmanager
def wrapped(wanted: Mapping[str, Mapping[str, Around]]) -> Iterator[None]:
    """`wanted` is by module and attribute. One that this release of a library lacks is passed over."""
    wrappers: dict[int, _Wrapper] = {}
    with ExitStack() as undo:
        for module, attributes in wanted.items():
            for attribute, around in attributes.items():
                *path, name = attribute.split(".")
                owner: Any = sys.modules[module]
                for step in path:
                    owner = getattr(owner, step, None)
                if (real := getattr(owner, name, None)) is None:
                    continue
                if isinstance(owner, type):
                    own = vars(owner).get(name)
                    undo.callback(*((setattr, owner, name, own) if own else (delattr, owner, name)))
                    setattr(owner, name, _method(real, around))
                else:
                    wrappers[id(real)] = _Wrapper(real, around)
        if wrappers:
            without = _libraries_without(frozenset(wrappers))
            undo.callback(_rebind, {id(wrapper): wrapper.real for wrapper in wrappers.values()}, without)
            _rebind(wrappers, without)
        yield
