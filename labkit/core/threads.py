"""What the program's other threads may change, and so must never be put back.

Python cannot tell afterwards which thread made a change. So this reads the code that a thread is running. It
follows only the attributes that the code names, and asks whether the code has a way to change what it finds.
"""

from __future__ import annotations

import dis
import functools
import re
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from labkit.core.frames import is_library
from labkit.core.objects import is_own_class, is_own_file
from labkit.core.reach import Found, Global, Walk, instances, is_weight, reach
from labkit.internals.tensors import plainly, storage_key

_CHANGES_A_COLLECTION = re.compile(
    r"(append|extend|pop)(left)?|insert|remove|clear|sort|reverse|rotate|add|discard|update|setdefault"
    r"|popitem|move_to_end|heap\w+|shuffle|insort\w*"
)
_CHANGES_AN_ARRAY = re.compile(r"[a-z]\w*[a-z]_|fill|put|copyto|sort|shuffle|out")
_CHANGES_A_MODULE = frozenset({"backward", "load_state_dict", "zero_grad"})
_ALWAYS_FOLLOWED = frozenset({"forward", "args", "keywords", "_modules", "_parameters", "_buffers"})
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__", "__setstate__")  # they change only new objects
_WAITING_FOR_A_THREAD = ("Thread.join", "Future.result")


class SharedWithAThread(RuntimeError):
    """The call cannot be taken back without taking back what another thread does meanwhile."""


@dataclass
class Changes:
    """What some code may change."""

    objects: dict[int, Any] = field(default_factory=dict)  # by `key_of`
    owners: set[int] = field(default_factory=set)  # the objects and namespaces that it can reach
    assigned: set[str] = field(default_factory=set)  # the attributes and variables that it assigns to
    codes: set[CodeType] = field(default_factory=set)  # the functions that it may run

    def includes(self, item: Found) -> bool:
        if type(item.obj) is Global:
            return item.obj.name in self.assigned and id(item.obj.namespace) in self.owners
        return key_of(item.obj) in self.objects or (type(item.obj) is CellType and item.step in self.assigned)

    def attributes_of(self, obj: Any) -> set[str]:
        return self.assigned if id(obj) in self.owners else set()


def key_of(obj: Any) -> int:
    """The same for a tensor and its views."""
    return storage_key(obj) if type(obj) in (Tensor, nn.Parameter) else id(obj)


@functools.lru_cache(maxsize=4096)
def _read(code: CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str], bool]:
    """The names that it uses, assigns to and updates with `+=`, and whether it assigns to items."""
    codes, used, assigned, updated, sets_items = [code], set[str](), set[str](), set[str](), False
    for inner in codes:
        codes += [constant for constant in inner.co_consts if isinstance(constant, CodeType)]
        used.update(inner.co_names, *(c for c in inner.co_consts if c == ("out",)))
        is_updating = False
        for op in dis.get_instructions(inner):
            is_updating |= op.opname == "BINARY_OP" and op.argrepr.endswith("=")
            if op.opname.startswith(("STORE_", "DELETE_")):
                sets_items |= op.opname.endswith(("_SUBSCR", "_SLICE"))
                if "_FAST" not in op.opname and op.argval not in inner.co_cellvars:
                    assigned.add(op.argval)
                if is_updating:
                    updated.add(op.argval[0] if isinstance(op.argval, tuple) else op.argval)
                is_updating = False
    return frozenset(used), frozenset(assigned), frozenset(updated), sets_items


class _ByName(Walk):
    """Follows an attribute, or a part of a module, only if its name is among `names`."""

    def __init__(self, names: set[str]) -> None:
        super().__init__(data_objects=0, with_empty=True)
        self._names = names | _ALWAYS_FOLLOWED

    def _meet_leaves(self, tensors: list[Tensor], found: list[Found]) -> None:
        pass

    def _meet(self, obj: Any, step: str, parent: Found | None, found: list[Found]) -> None:
        name = "" if parent is None or step.startswith("[") or "." not in step else step.rpartition(".")[2]
        if parent is not None and parent.step in ("._modules", "._parameters", "._buffers"):
            name = step.strip("[']").lstrip("0123456789")
        if not name or name in self._names or (name.startswith("__") and name not in _CONSTRUCTORS):
            super()._meet(obj, step, parent, found)


def _may_change(item: Found, names: set[str], updated: set[str], sets_items: bool) -> bool:
    kind = type(item.obj)
    if item.step in ("._modules", "._parameters", "._buffers"):
        return False
    if issubclass(kind, list | dict | set | deque | bytearray | Tensor | np.ndarray):
        verbs = _CHANGES_AN_ARRAY if issubclass(kind, Tensor | np.ndarray) else _CHANGES_A_COLLECTION
        return sets_items or item.path.rpartition(".")[2] in updated or any(map(verbs.fullmatch, names))
    if issubclass(kind, nn.Module):
        in_place = "parameters" in names and any(map(_CHANGES_AN_ARRAY.fullmatch, names))
        return in_place or not names.isdisjoint(_CHANGES_A_MODULE)
    # A library's method may change anything that its object holds, as an optimizer's `step` does.
    methods = (vars(base).get(name) for base in kind.__mro__ if not is_own_class(base) for name in names)
    is_stateful = issubclass(kind, torch.Generator | np.random.Generator | np.random.RandomState)
    return is_stateful or any(type(method) is FunctionType for method in methods)


def changes_by(roots: Mapping[str, Any], running: Iterable[CodeType] = ()) -> Changes:
    """`running` is code that is under way, whose variables are among the `roots`."""
    codes, read = set(running), -1
    names, assigned, updated, sets_items = set[str](), set[str](), set[str](), False
    while len(codes) > read:  # each function that is found names more attributes
        read = len(codes)
        for code in codes:
            its_names, its_assigned, its_updated, its_items = _read(code)
            names, assigned, updated = names | its_names, assigned | its_assigned, updated | its_updated
            sets_items |= its_items
        found = _ByName(names).from_roots(roots)
        functions = instances(FunctionType, found)
        codes |= {fn.__code__ for fn in functions if not is_library(fn.__code__.co_filename)}
    changes = Changes(assigned=assigned, codes=codes)
    for item in found:
        changes.owners.add(id(item.obj.namespace if type(item.obj) is Global else item.obj))
        if item.nature in ("open", "too large to look into") and _may_change(
            item, names, updated, sets_items
        ):
            is_whole = isinstance(item.obj, list | dict | set | deque | bytearray | Tensor | np.ndarray)
            changes.objects |= {
                key_of(part.obj): part.obj for part in ([item] if is_whole else reach(item.obj))
            }
        elif item.nature == "a file":
            changes.objects[id(item.obj)] = item.obj
    return changes


def changes_by_other_threads(is_reached: Callable[[Any], bool]) -> Changes:
    """A thread that runs only a library's code counts if it works on an object that `is_reached`."""
    roots, running, stacks = dict[str, Any](), list[CodeType](), sys._current_frames()
    for thread in threading.enumerate():
        if thread is threading.current_thread() or thread.ident not in stacks:
            continue
        frames = [frame for frame, _ in traceback.walk_stack(stacks[thread.ident or 0])]
        if any(frame.f_code.co_qualname in _WAITING_FOR_A_THREAD for frame in frames):
            continue
        for frame in frames:
            code, variables = frame.f_code, dict(frame.f_locals)
            if is_own_file(code.co_filename):
                variables = {} if frame.f_locals is frame.f_globals else variables
                variables |= {name: Global(frame.f_globals, name) for name in _read(code)[0]}
            elif is_library(code.co_filename) or not is_reached(variables.get("self")):
                continue
            running.append(code)
            roots |= {f"[{len(running)}].{name}": value for name, value in variables.items()}
        if isinstance(thread, threading.Timer):  # whose function has not begun yet
            roots[thread.name] = thread.function, thread.args
    with plainly():
        return changes_by(roots, running) if roots else Changes()


def require_no_conflict(theirs: Changes, roots: Mapping[str, Any], found: list[Found]) -> None:
    """Refuse if the call's changes could be taken back only together with another thread's."""
    if not theirs.objects:
        return
    ours = changes_by(roots)
    for item in found:
        is_a_weight = issubclass(type(item.obj), Tensor) and is_weight(item.obj)
        is_ours_too = item.nature != "a file" and key_of(item.obj) in ours.objects
        if key_of(item.obj) in theirs.objects and (is_a_weight or is_ours_too):
            raise SharedWithAThread(
                f"Another thread is running that may change `{item.path}`, and so may this call. The call "
                "must run several times and be taken back, and that would take the thread's work back too. "
                "Stop the thread first, or pass a function that works on a copy."
            )
