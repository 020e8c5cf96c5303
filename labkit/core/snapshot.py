"""Captures all the state that a call can reach, and puts it back.

Objects keep their identity: a list is refilled, and a tensor's own memory is rewritten. Copies of tensors are
kept in host memory, whatever their device. Only what has changed is ever written, and never what another
thread may have changed.
"""

from __future__ import annotations

import array
import functools
import operator
import os
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.core import reach, threads
from labkit.core.devices import CPU, free_memory
from labkit.core.file_guard import FileGuard
from labkit.core.frames import is_library
from labkit.core.objects import attributes_of, slots_of
from labkit.core.reach import Found, Global
from labkit.core.settings import Setting, random_generators
from labkit.core.values import INTEGERS, byte_span, bytes_of, grad_of, identical, same_values
from labkit.internals import jit
from labkit.internals.autograd import global_hook_tables
from labkit.internals.tensors import (
    base,
    has_plain_memory,
    hook_tables,
    plainly,
    set_version,
    storage_key,
    version,
)
from labkit.units import format_bytes, listed

_CHUNK = 2**21  # elements moved to an accelerator at once, to be compared there
_MISSING = object()
_NAMED = 5
DATA_OBJECTS = 100_000
MOST_MAPPED_BYTES = 2**28  # a larger memory-mapped array is not copied, and is read-only meanwhile

#: Puts one piece of state back, and says whether it had changed.
Restorer = Callable[[], bool]


def _same_objects(now: list[Any], then: list[Any]) -> bool:
    return len(now) == len(then) and all(map(operator.is_, now, then))


def _keep(setting: Setting, same: Callable[[Any, Any], bool] = _same_objects) -> Restorer:
    before = setting.read()

    def restore() -> bool:
        if changed := not same(setting.read(), before):
            setting.write(before)
        return changed

    return restore


def _mapping(obj: dict[Any, Any]) -> Setting:
    """Through the built-in class, since a subclass may forbid `update` or, like Counter, redefine it."""
    builtin: Any = OrderedDict if isinstance(obj, OrderedDict) else dict

    def write(flat: list[Any]) -> None:
        builtin.clear(obj)
        for key, value in zip(flat[: len(flat) // 2], flat[len(flat) // 2 :], strict=True):
            builtin.__setitem__(obj, key, value)

    return Setting(lambda: [*builtin.keys(obj), *builtin.values(obj)], write)


def _attributes_but(attributes: dict[str, Any], theirs: set[str]) -> Setting:
    """Another thread assigns to `theirs`, and may read any of the others at any moment."""

    def read() -> dict[str, Any]:
        return {name: value for name, value in attributes.copy().items() if name not in theirs}

    def write(before: dict[str, Any]) -> None:
        for name in read().keys() - before.keys():
            del attributes[name]
        attributes.update(before)

    return Setting(read, write)


def _collection(obj: Any, builtin: Any) -> Setting:
    def write(items: list[Any]) -> None:
        builtin.clear(obj)
        (set.update if builtin is set else builtin.extend)(obj, items)

    return Setting(lambda: list(builtin.__iter__(obj)), write)


def _variable(get: Callable[[], Any], put: Callable[[Any], object], delete: Callable[[], object]) -> Setting:
    """Something that can also be without a value: a global, a closure's variable or a slot."""

    def read() -> list[Any]:
        try:
            return [get()]
        except (KeyError, ValueError, AttributeError):
            return []

    return Setting(read, lambda value: put(value[0]) if value else delete())


def _class(kind: type, theirs: set[str]) -> Setting:
    def read() -> dict[str, Any]:
        return {name: value for name, value in reach.class_attributes(kind).items() if name not in theirs}

    def write(before: dict[str, Any]) -> None:
        now = read()
        for name in now.keys() - before.keys():
            type.__delattr__(kind, name)
        for name, value in before.items():
            if now.get(name, _MISSING) is not value:
                type.__setattr__(kind, name, value)

    return Setting(read, write)


def _same_attributes(now: dict[str, Any], then: dict[str, Any]) -> bool:
    return now.keys() == then.keys() and all(now[name] is then[name] for name in now)


def _by_value(obj: Any) -> Setting | None:
    """State that is written in C, and can be read as a value."""
    if isinstance(obj, torch.Generator | np.random.RandomState):
        return Setting(obj.get_state, obj.set_state)
    if isinstance(obj, np.random.BitGenerator):
        return Setting(lambda: obj.state, functools.partial(setattr, obj, "state"))
    if isinstance(obj, random.Random) and not isinstance(obj, random.SystemRandom):
        return Setting(obj.getstate, obj.setstate)
    if isinstance(obj, np.ndarray) and obj.flags.writeable:
        return Setting(lambda: np.array(obj, subok=False), lambda values: np.copyto(obj, values))
    if isinstance(obj, bytearray | array.array):
        blank: Any = obj[:0]
        return Setting(lambda: list(obj), lambda items: obj.__setitem__(slice(None), _filled(blank, items)))
    if jit.holds_attributes(type(obj)):
        return Setting(lambda: jit.attributes(obj), lambda values: jit.set_attributes(obj, values))
    return None


def _filled(blank: Any, items: list[Any]) -> Any:
    twin = blank[:]
    twin.extend(items)
    return twin


def _keep_object(obj: Any, theirs: set[str]) -> Iterator[Restorer]:
    """All but the attributes that are `theirs`, another thread's."""
    kind, call = type(obj), functools.partial
    if kind is Global:
        accessors = (call(f, obj.namespace, obj.name) for f in (dict.__getitem__, dict.__setitem__, dict.pop))
        yield _keep(_variable(*accessors))
    elif kind is CellType:
        yield _keep(_variable(*(call(f, obj, "cell_contents") for f in (getattr, setattr, delattr))))
    elif issubclass(kind, type):
        yield _keep(_class(obj, theirs), _same_attributes)
    elif not (
        issubclass(kind, ModuleType) or (kind is FunctionType and is_library(obj.__code__.co_filename))
    ):
        if issubclass(kind, dict):
            yield _keep(_mapping(obj))
        for builtin in (list, set, deque):
            if issubclass(kind, builtin):
                yield _keep(_collection(obj, builtin))
        if setting := _by_value(obj):
            yield _keep(setting, identical)
        for slot in (slot for slot in slots_of(kind) if slot.__name__ not in theirs):
            yield _keep(_variable(*(call(f, obj) for f in (slot.__get__, slot.__set__, slot.__delete__))))
        if (attributes := attributes_of(obj)) is not None:
            yield (
                _keep(_attributes_but(attributes, theirs), _same_attributes)
                if theirs
                else _keep(_mapping(attributes))
            )
            # A lazy module, and its parameters, change their class in their first call.
            yield _keep(Setting(lambda: type(obj), call(object.__setattr__, obj, "__class__")), operator.is_)


def _keep_memory(storage: torch.UntypedStorage, start: int, end: int) -> Restorer:
    size, word = storage.nbytes(), next(INTEGERS[n] for n in INTEGERS if not (start % n or end % n))
    copy = bytes_of(storage)[start:end].view(word).to(CPU, copy=True)

    def restore() -> bool:
        if changed := storage.nbytes() < end:  # it was freed on purpose, as sharded training does
            storage.resize_(size)
        for now, then in zip(
            bytes_of(storage)[start:end].view(word).split(_CHUNK), copy.split(_CHUNK), strict=True
        ):
            if not torch.equal(now, then := then.to(now.device)):
                now.copy_(then)
                changed = True
        return changed

    return restore


def _keep_special_values(t: Tensor) -> Restorer:
    """A sparse, nested or quantized tensor, whose memory is not one block."""
    copy = t.detach().to(CPU, copy=True)

    def restore() -> bool:
        if changed := not same_values(t.detach().to(CPU), copy):
            t.data = copy.to(t.device, copy=True)
        return changed

    return restore


def _place(t: Tensor) -> tuple[object, ...]:
    return (storage_key(t), t.storage_offset(), t.size(), t.stride(), t.dtype) if has_plain_memory(t) else ()


def _keep_tensor(t: Tensor) -> Restorer:
    """All but its values. A graph that saved the tensor goes on working, since the version is put back."""
    data, place, was_leaf, required, grad, count = (
        t.detach(),
        _place(t),
        t.is_leaf,
        t.requires_grad,
        grad_of(t),
        version(t),
    )

    hookless = [table is None for table in hook_tables(t)]  # a table that exists is put back like any dict

    def restore() -> bool:
        new_hooks = [
            table for table, was_none in zip(hook_tables(t), hookless, strict=True) if was_none and table
        ]
        for table in new_hooks:
            table.clear()
        now = t.is_leaf, t.requires_grad, version(t), _place(t)
        if now == (was_leaf, required, count, place) and grad_of(t) is grad:
            return bool(new_hooks)
        if was_leaf and not t.is_leaf:  # as after `self.total += loss`
            with suppress(RuntimeError):  # a view cannot be detached in place. `Snapshot` names it
                t.detach_()
        if _place(t) != place:
            t.data = data
        if t.is_leaf:
            t.requires_grad_(required)
        if grad_of(t) is not grad:
            t.grad = grad
        if version(t) != count:
            set_version(t, count)
        return True

    return restore


class Snapshot:
    """The state of the global random generators, and of everything that `roots` can reach.

    Open files among that are handed to the guard `files`, if there is one. `restoring` brings one along.
    """

    def __init__(self, roots: Mapping[str, Any], files: FileGuard | None = None) -> None:
        self.found: list[Found] = []
        self.changed: dict[Restorer, Found | None] = {}  # by any run so far
        self._restorers: dict[Restorer, Found | None] = {
            _keep(s, identical): None for s in random_generators()
        }
        self._copies: list[Restorer] = []  # those that hold a tensor's values
        self._walk = reach.Walk(DATA_OBJECTS, with_empty=True)
        self._spans: dict[int, list[tuple[int, int]]] = {}
        self._histories: list[tuple[Found, Tensor, object]] = []
        self._files = files
        with plainly():
            found = self._walk.from_roots({**roots, "the global hooks": global_hook_tables()})
            self._theirs = threads.changes_by_other_threads(self.has)
            threads.require_no_conflict(self._theirs, roots, found)
        self._capture(found)

    def has(self, obj: Any) -> bool:
        return self._walk.has_seen(obj)

    def is_another_threads(self, obj: Any) -> bool:
        return threads.key_of(obj) in self._theirs.objects

    def add(self, roots: Mapping[str, Any]) -> None:
        """Also capture what these reach. An object that is known already keeps its earlier state."""
        with plainly():
            self._capture(self._walk.from_roots(roots))

    def _sorted_out(self, item: Found) -> Found:
        if self._theirs.includes(item):
            return item._replace(nature="another thread may change it")
        if issubclass(type(item.obj), np.memmap) and item.obj.nbytes <= MOST_MAPPED_BYTES:
            return item._replace(nature="open")
        if item.nature in ("a file", "a library object") and self._files and self._files.cover(item.obj):
            return item._replace(nature="a guarded file")
        return item

    def _capture(self, found: list[Found]) -> None:
        with plainly():
            found = list(map(self._sorted_out, found))
            readable = [item for item in found if item.nature in ("open", "too large to look into")]
            tensors = [item for item in readable if issubclass(type(item.obj), Tensor)]
            blocks = [(item, *span) for item in tensors if (span := self._new_span(item.obj))]
            arrays = [a.nbytes for a in reach.instances(np.ndarray, readable) if a.flags.writeable]
            _require_room(sum(end - start for _, start, end in blocks) + sum(arrays))
            kept = [(_keep_tensor(item.obj), item) for item in tensors]
            kept += [(_keep_special_values(item.obj), item) for item in tensors if _is_special(item.obj)]
            copies = [(_keep_memory(item.obj.untyped_storage(), *span), item) for item, *span in blocks]
            kept += copies
            self._copies += [restorer for restorer, _ in copies]
            for item in readable:
                kept += [(r, item) for r in _keep_object(item.obj, self._theirs.attributes_of(item.obj))]
            wholes = [(item, item.obj if (whole := base(item.obj)) is None else whole) for item in tensors]
            self._histories += [(item, whole, whole.grad_fn) for item, whole in wholes]
        self._restorers.update(kept)
        self.found += found

    def histories(self) -> dict[Any, str]:
        """The backward node of each tensor that had one, with the tensor's name."""
        return {node: item.path for item, _, node in self._histories if node is not None}

    def _new_span(self, t: Tensor) -> tuple[int, int] | None:
        if not has_plain_memory(t) or not t.numel():
            return None
        (start, end), known = byte_span(t), self._spans.setdefault(storage_key(t), [])
        # The rows of one large tensor can be many thousands, so only the first and the last few are tried.
        if end > t.untyped_storage().nbytes() or any(
            a <= start and end <= b for a, b in known[:4] + known[-4:]
        ):
            return None
        known.append((start, end))
        return start, end

    def restore(self) -> None:
        self._run(self._restorers)
        self.changed = {r: item for r, item in self._restorers.items() if r in self.changed}  # in that order

    def rewind(self) -> None:
        """Put back only what `restore` has found changed before, which leaves the rest out of the caches."""
        self._run(self.changed)

    def drop_unneeded_copies(self) -> None:
        """Free the copies of tensors that no run has changed, if later runs repeat the same call."""
        self.restore()
        if not self.has_streams:
            while self._copies:
                if (restorer := self._copies.pop()) not in self.changed:
                    del self._restorers[restorer]

    def _run(self, restorers: dict[Restorer, Found | None]) -> None:
        """Latest first, so that the earliest copy wins where two overlap. An error holds up none of them."""
        failure: BaseException | None = None
        with plainly():
            for restorer, item in reversed(list(restorers.items())):
                for _ in range(2):
                    try:
                        if restorer():
                            self.changed[restorer] = item
                        break
                    except BaseException as error:  # from a signal's handler, say: try again, raise it last
                        failure = failure or error
        if self.changed:
            torch.clear_autocast_cache()  # it may hold casts of weights that have just been put back
        if failure:
            raise failure

    @property
    def has_streams(self) -> bool:
        """Whether each run may read or write something for good."""
        return any(item.nature in ("an iterator", "a file") for item in self.found)

    def _not_put_back(self) -> list[str]:
        lost = [
            f"`{item.path or type(item.obj).__name__}` ({item.nature})"
            for item in self.found
            if item.nature not in ("open", "a guarded file")
        ]
        with plainly():
            rewritten = [item for item, whole, node in self._histories if whole.grad_fn is not node]
        return lost + [f"the autograd history of `{item.path}`" for item in rewritten]

    def notes(self) -> list[str]:
        """What could not be put back, and what putting back the rest means for a measurement."""
        notes = []
        if lost := self._not_put_back():
            more = f" and {len(lost) - _NAMED:,} more" if len(lost) > _NAMED else ""
            notes.append(
                f"Not put back between runs or afterwards: {', '.join(lost[:_NAMED])}{more}. "
                "Whatever the call does to these, it did in every run."
            )
        spared = [f"`{item.path}` (a file)" for item in self.found if item.nature == "a guarded file"]
        if spared := spared + [
            f"`{os.path.basename(path)}`" for path in (self._files.spared if self._files else ())
        ]:
            notes.append(
                f"What the call wrote to {listed(spared[:_NAMED])} went to a copy, which was dropped."
            )
        changed = {id(item.obj) for item in self.changed.values() if item}
        optimizers = reach.instances(torch.optim.Optimizer, self.found)
        if any(id(o.state) in changed and not o.state and _has_state(o) for o in optimizers):
            notes.append(
                "Every run was the optimizer's first step, which also creates its state. "
                "To look at a later step, call the function once yourself first."
            )
        return notes


def _has_state(optimizer: torch.optim.Optimizer) -> bool:
    return not isinstance(optimizer, torch.optim.SGD) or any(g["momentum"] for g in optimizer.param_groups)


def _is_special(t: Tensor) -> bool:
    """A subclass that wraps other tensors is not: they are among its attributes."""
    return type(t) in (Tensor, torch.nn.Parameter) and not has_plain_memory(t) and not t.is_meta


def _require_room(nbytes: int) -> None:
    if nbytes > 2**26 and nbytes > (free := free_memory(CPU)):
        raise MemoryError(
            f"The call can reach {format_bytes(nbytes)} of tensors and arrays, which must be copied so that "
            f"they can be put back, and {format_bytes(free)} is free. If most of that is a data set, pass a "
            "function that reaches only the model and one batch."
        )


@contextmanager
def restoring(root: Any, /, **named: Any) -> Iterator[Snapshot]:
    """Afterwards everything that these can reach is as it was, and so is every file that existed."""
    with FileGuard() as files:
        snapshot = Snapshot({"": root, **named}, files)
        try:
            yield snapshot
        finally:
            snapshot.restore()
