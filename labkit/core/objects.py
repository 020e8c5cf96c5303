"""What kind of thing an object is: the user's own or a library's, and whether its state can be put back."""

from __future__ import annotations

import array
import enum
import functools
import io
import logging
import random
import re
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GenericAlias,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
    UnionType,
)
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from labkit.core.frames import is_library
from labkit.core.installed import is_installed
from labkit.internals import jit

T = TypeVar("T")

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice, object, CodeType})
# Values that never change, and machinery whose state is no part of the user's work, such as a compiler's.
_STATELESS = (
    *(int, float, str, bytes, enum.Enum, logging.Filterer, GenericAlias, UnionType),
    *(np.generic, np.dtype, np.ufunc, type(np.sum)),
)
_STATELESS_MODULES = re.compile(
    r"(builtins|_abc|_thread|ast|datetime|decimal|fractions|importlib|inspect|logging|operator|pathlib|re)\b"
    r"|(pybind11_builtins|typing|uuid|torch\.fx|torch\.jit)\b|(numpy|torch)\._|torch$"
)
# An object from these stands for something outside Python, so resetting its attributes would break it.
_LIVE_PACKAGES = frozenset(
    "asyncio concurrent io _io multiprocessing queue socket subprocess tempfile threading "  # noqa: SIM905
    "ipykernel IPython traitlets tornado zmq".split()
)
WRAPPERS = (MethodType, BuiltinMethodType, MethodWrapperType, staticmethod, classmethod, property)
VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
# Written in C, and yet this module and `snapshot` know how to read them.
_UNDERSTOOD = (
    *(*VIEWS, threading.local),
    *(list, tuple, dict, set, frozenset, deque, bytearray, array.array, np.ndarray, MappingProxyType),
    *(random.Random, torch.Generator, np.random.RandomState, np.random.Generator, np.random.BitGenerator),
    *(*WRAPPERS, FunctionType, CellType, ModuleType, SimpleNamespace, functools.partial, weakref.ref, type),
)

Nature = Literal[
    "ignored",
    "open",
    "an iterator",
    "a file",
    "a guarded file",
    "a library object",
    "too large to look into",
    "another thread may change it",
]


def attributes_of(obj: Any) -> dict[str, Any] | None:
    builtin: Any = threading.local if issubclass(type(obj), threading.local) else object
    with suppress(AttributeError, TypeError):
        if type(attributes := builtin.__getattribute__(obj, "__dict__")) is dict:
            return attributes
    return None


def _for_each_class(answer: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=4096)(answer)


@_for_each_class
def slots_of(kind: type) -> tuple[MemberDescriptorType, ...]:
    declared = (vars(base).values() for base in kind.__mro__ if "__slots__" in vars(base))
    return tuple(member for members in declared for member in members if type(member) is MemberDescriptorType)


def _hides_state(kind: type) -> bool:
    """Whether its instances are larger than their attributes explain, which is how `pickle` tells too."""
    pointers = len(slots_of(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + tuple.__itemsize__ * pointers


def is_own_file(filename: str | None) -> bool:
    return filename is not None and not (is_library(filename) or is_installed(filename))


def is_own_module(module: ModuleType) -> bool:
    names = vars(module)
    if names.get("__name__") == "__main__":
        return True
    folders = names.get("__path__") if names.get("__file__") is None else None  # a namespace package
    return is_own_file(names.get("__file__") or next(iter(folders or ()), None))


@_for_each_class
def is_own_class(kind: type) -> bool:
    module = sys.modules.get(str(kind.__module__))
    if module is None or kind.__module__ == "builtins":  # made by `exec`, if it has methods in Python
        return any(
            type(f) is FunctionType and is_own_file(f.__code__.co_filename) for f in vars(kind).values()
        )
    return is_own_module(module)


@_for_each_class
def nature_of(kind: type) -> Nature:
    modules = [str(base.__module__) for base in kind.__mro__]
    packages, own = {module.partition(".")[0] for module in modules}, is_own_class(kind)
    if issubclass(kind, io.IOBase | np.memmap):
        return "a file"
    if issubclass(kind, nn.Module | Tensor) or jit.holds_attributes(kind):
        return "open"
    if packages & _LIVE_PACKAGES or kind in (torch.ScriptObject, *weakref.ProxyTypes):
        return "a library object"
    if hasattr(kind, "__next__") and (not own or _hides_state(kind)):
        return "an iterator"
    if issubclass(kind, _UNDERSTOOD):
        return "open"
    if issubclass(kind, _STATELESS) or (not own and _STATELESS_MODULES.match(modules[0])):
        return "ignored"
    return "a library object" if _hides_state(kind) else "open"
