"""Which code is the user's, and a line of it in a file or in a notebook cell."""

from __future__ import annotations

import ctypes
import functools
import inspect
import linecache
import os
import re
import sys
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from labkit.core.installed import IN_SITE_PACKAGES
from labkit.internals.dynamo import is_generated

_LABKIT = os.path.dirname(os.path.dirname(__file__)) + os.sep
_WORKLOADS = os.path.join(_LABKIT, "workloads", "")
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STDLIB = os.path.dirname(os.__file__) + os.sep


@dataclass(frozen=True)
class Location:
    filename: str
    lineno: int
    text: str = field(compare=False)  # empty in a saved result, if its view does not show this line

    @property
    def place(self) -> str:
        """A short name for the line: "model.py:12" or "cell 3, line 4"."""
        cell = cell_name(self.filename)
        return f"{cell}, line {self.lineno}" if cell else f"{os.path.basename(self.filename)}:{self.lineno}"

    def __str__(self) -> str:
        return f"{self.place}: {self.text}" if self.text else self.place


class Line(NamedTuple):
    """A `Location` without its text, which is cheap enough to make for every operator."""

    filename: str
    lineno: int

    @property
    def location(self) -> Location:
        return locate(self.filename, self.lineno)


def cell_name(filename: str) -> str | None:
    """What to call the notebook cell that IPython compiled under `filename`; None for a real file."""
    if named := re.fullmatch(r"<cell: (.*)>", filename):  # in a saved result
        return named[1]
    if numbered := re.match(r"<ipython-input-(\d+)-", filename):
        return f"cell {numbered[1]}"
    if not re.search(r"ipykernel_\d+[/\\]\d+\.py$|ipython-input-\d+\.py$", filename):
        return None
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    number = getattr(getattr(shell, "compile", None), "_filename_map", {}).get(filename)
    return "cell" if number is None else f"cell {number}"


def locate(filename: str, lineno: int) -> Location:
    return Location(filename, lineno, linecache.getline(filename, lineno).strip())


def read_source(filename: str) -> str | None:
    """The whole text of a file or cell, with newlines as `\\n`, or None if there is none."""
    linecache.checkcache(filename)
    return "".join(linecache.getlines(filename)) or None


def is_labkit(filename: str) -> bool:
    """The workloads are studied like any user's code, so they do not count."""
    return filename.startswith(_LABKIT) and not filename.startswith(_WORKLOADS)


@functools.lru_cache(maxsize=4096)
def is_library(filename: str) -> bool:
    """Whether this is torch, labkit or the standard library, whose lines are never shown as the user's."""
    if is_labkit(filename) or filename.startswith((_TORCH, "<frozen ", "<eval_with_key>")):
        return True
    return filename.startswith(_STDLIB) and not IN_SITE_PACKAGES.search(filename)


def is_users(frame: FrameType) -> bool:
    return is_users_code(frame.f_code, frame.f_globals)


def is_users_code(code: CodeType, namespace: dict[str, Any]) -> bool:
    if is_library(code.co_filename) or is_generated(code, namespace):
        return False
    module = str(namespace.get("__name__"))
    if code.co_filename == "<string>" and module.startswith(("labkit.", "namedtuple_")):
        return False  # methods that dataclasses and named tuples generate
    return not module.startswith(("numpy.", "torch."))


def user_frame(frame: FrameType | None = None) -> FrameType | None:
    """The innermost frame of the user's code, from `frame` or the caller outwards."""
    frame = frame or sys._getframe(1)
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return frame


def user_location() -> Location | None:
    frame = user_frame()
    return locate(frame.f_code.co_filename, frame.f_lineno) if frame else None


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A running frame's variables. Unlike `f_locals` before Python 3.13, this keeps none of them alive."""
    cached = frame.f_locals
    variables = dict(cached)
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        # Without this, a traced frame would copy the emptied dict back into its variables.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        if sys.getrefcount(cached) <= 3:  # with more, the program has kept `locals()` itself
            for name in frame.f_code.co_varnames + frame.f_code.co_cellvars:
                cached.pop(name, None)
    return variables


def callable_name(fn: object) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = fn.name if isinstance(fn, torch.jit.ScriptFunction) else getattr(fn, "__name__", None)
    return name if isinstance(name, str) else type(fn).__name__
