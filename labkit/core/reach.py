"""Finds everything that a call can reach: through closures, globals, attributes, slots and containers.

The walk reads objects without running their code. It follows the globals and class attributes of the user's
own code only, since those of libraries lead to every module that is loaded.
"""

from __future__ import annotations

import dis
import functools
import gc
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from labkit.core.frames import is_library
from labkit.core.installed import is_installed
from labkit.core.objects import (
    ATOMS,
    VIEWS,
    WRAPPERS,
    Nature,
    attributes_of,
    is_own_class,
    is_own_file,
    is_own_module,
    nature_of,
    slots_of,
)
from labkit.core.values import grad_of
from labkit.internals import jit
from labkit.internals.nodes import leaves_behind
from labkit.internals.tensors import hook_tables, is_fake, plainly

DATA_ITEMS = 200  # a longer container may be a data set, and is looked into last
MOST_OBJECTS = 500_000
_TABLES = (dict, OrderedDict, set)
CACHED_FUNCTION = type(functools.cache(int))

Items = list[tuple[Any, Any]]


class Global(NamedTuple):
    """One name in a module, which may have no value yet."""

    namespace: dict[str, Any]
    name: str


class Found(NamedTuple):
    """An object, and the way to it. It is "open" if all of its state can be read and written."""

    obj: Any
    nature: Nature
    step: str
    parent: Found | None

    @property
    def path(self) -> str:
        """How the user would write it, as in `trainer.loader`."""
        found: Found | None = self
        steps: list[str] = []
        while found is not None and (not steps or steps[-1][:1] in ".["):
            steps.append(found.step)
            found = found.parent
        path = "".join(reversed(steps))
        for inner in ("._modules['", "._parameters['", "._buffers['"):
            while inner in path:
                head, _, tail = path.partition(inner)
                path = head + "." + tail.replace("']", "", 1)
        return path.lstrip(".")[-120:]


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
    """The globals that the code uses, the modules that it imports, and every name that it mentions."""
    codes, used, imported = [code], dict[str, None](), dict[str, None]()
    for inner in codes:
        codes += [constant for constant in inner.co_consts if isinstance(constant, CodeType)]
        for op in dis.get_instructions(inner):
            if op.opname == "IMPORT_NAME":
                imported[op.argval] = None
            elif op.opname.endswith(("_GLOBAL", "_NAME")):
                used[op.argval] = None
    return tuple(used), tuple(imported), tuple({name: None for inner in codes for name in inner.co_names})


def _globals_of(fn: FunctionType) -> Iterator[tuple[str, Any]]:
    """Of a module that the function uses, such as `config`, only the names that it mentions count."""
    used, imported, mentioned = _names_in(fn.__code__)
    pending = [(name, Global(fn.__globals__, name)) for name in used]
    pending += [(name, Global(sys.modules, name)) for name in imported if name in sys.modules]
    seen = set()
    for path, variable in pending:
        module: Any = variable.namespace.get(variable.name)
        if not issubclass(type(module), ModuleType):
            yield path, variable
        elif id(module) not in seen and is_own_module(module):
            seen.add(id(module))
            pending += [(f"{path}.{n}", Global(vars(module), n)) for n in mentioned if n in vars(module)]


def _held_by_function(fn: FunctionType) -> Iterator[tuple[str, Any]]:
    filename = fn.__code__.co_filename
    cells = list(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
    if is_library(filename):  # a decorator's wrapper leads on to the user's function, and keeps its own state
        yield "", getattr(fn, "__wrapped__", None)
        yield from ((name, v) for name, cell in cells for v in _contents(cell) if callable(v))
        return
    yield from cells
    yield f"{fn.__name__}'s defaults", (fn.__defaults__, fn.__kwdefaults__)
    yield from ((f"{fn.__name__}.{name}", value) for name, value in vars(fn).items())
    if not is_installed(filename):
        yield from _globals_of(fn)


def _contents(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # a variable that has no value yet
        return []


def class_attributes(kind: type) -> dict[str, Any]:
    """Without Python's own bookkeeping, such as `__annotations__`."""
    found = vars(kind).items()
    return {name: v for name, v in found if not name.startswith(("__", "_abc_")) or type(v) is FunctionType}


def _items_of(obj: Any, kind: type) -> list[tuple[Any, Any]] | None:
    """Read through the built-in class, since a subclass may do work of its own when it is iterated."""
    if issubclass(kind, dict):
        return list(dict.items(obj))
    for builtin in (list, tuple, set, frozenset, deque):
        if issubclass(kind, builtin):
            return list(enumerate(builtin.__iter__(obj)))
    if kind is np.ndarray and obj.dtype == object:
        return list(enumerate(obj.flat))
    return list(obj.items()) if kind is MappingProxyType else None


def _objects_in(obj: Any) -> Items:
    """A container's items that can have state. The keys of a dict count too."""
    items = [] if type(obj) is Global else _items_of(obj, type(obj)) or []
    keys = [(key, key) for key, _ in items if type(key) not in ATOMS]
    return [(key, value) for key, value in items if type(value) not in ATOMS] + keys


def _held_by(obj: Any) -> Iterator[tuple[str, Any]]:
    """What `obj` holds besides its items, each with the step that leads to it."""
    kind = type(obj)
    if kind in (dict, list, tuple):
        return
    if kind is Global:
        yield "", obj.namespace.get(obj.name)
    elif kind is CellType:
        yield from (("", value) for value in _contents(obj))
    elif kind is FunctionType:
        yield from _held_by_function(obj)
    elif issubclass(kind, ModuleType):
        names = [name for name in vars(obj) if name[0] != "_"] if is_own_module(obj) else []
        yield from ((f".{name}", Global(vars(obj), name)) for name in names)
    elif issubclass(kind, type):
        for base in filter(is_own_class, obj.__mro__):
            yield "", base
            yield from ((f"{base.__name__}.{name}", v) for name, v in class_attributes(base).items())
    elif issubclass(kind, WRAPPERS):
        owner = getattr(obj, "__self__", None)
        yield "self", None if issubclass(type(owner), ModuleType) else owner
        yield from (("", getattr(obj, name, None)) for name in ("__func__", "fget", "fset"))
    else:
        if issubclass(kind, functools.partial):
            yield from (("", obj.func), (".args", obj.args), (".keywords", obj.keywords))
        elif issubclass(kind, weakref.ref):
            yield "", weakref.ref.__call__(obj)
        elif kind is np.random.Generator:
            yield "", obj.bit_generator
        elif issubclass(kind, Tensor):
            yield ".grad", grad_of(obj)
            yield from ((".hooks", hooks) for hooks in hook_tables(obj))
        elif issubclass(kind, VIEWS):
            yield "", gc.get_referents(obj)
        elif jit.holds_attributes(kind):
            yield from ((f".{name}", value) for name, value in jit.attributes(obj).items())
        if not is_fake(obj):  # whose attributes are torch's own bookkeeping
            yield from ((f".{name}", value) for name, value in list((attributes_of(obj) or {}).items()))
        for slot in slots_of(kind):
            with suppress(AttributeError):  # it has no value yet
                yield f".{slot.__name__}", slot.__get__(obj)
        yield "", kind


class Walk:
    """Meets each object once, nearest first, over any number of calls of `from_roots`.

    Long containers come last, and get `data_objects` objects between them. So no data set crowds out a model.
    Empty dicts and sets, of which each module has a dozen, matter only to whoever puts them back.
    """

    def __init__(self, data_objects: int, with_empty: bool = False) -> None:
        self._seen: dict[object, Any] = {}
        self._data_objects, self._with_empty = data_objects, with_empty

    def has_seen(self, obj: Any) -> bool:
        return id(obj) in self._seen

    def from_roots(self, roots: Mapping[str, Any]) -> list[Found]:
        found: list[Found] = []
        for name, root in roots.items():
            self._meet(root, name, None, found)
        long = self._explore(found, 0, MOST_OBJECTS)
        most = min(MOST_OBJECTS, len(self._seen) + self._data_objects)
        long.sort(key=lambda entry: len(entry[1]))
        for index, items in long:
            if len(self._seen) + len(items) > most:
                found[index] = found[index]._replace(nature="too large to look into")
            else:
                start = len(found)
                self._meet_items(items, found[index], found)
                long += self._explore(found, start, most)
        return found

    def _explore(self, found: list[Found], done: int, most: int) -> list[tuple[int, Items]]:
        """Look into `found[done:]` and all that it leads to. Returns the containers that were put off."""
        long = []
        while done < len(found):
            for index in range(done, end := len(found)):
                if (item := found[index]).nature != "open":
                    continue
                if len(self._seen) > most:
                    found[index] = item._replace(nature="too large to look into")
                    continue
                if len(items := _objects_in(item.obj)) > DATA_ITEMS:
                    long.append((index, items))
                else:
                    self._meet_items(items, item, found)
                for step, value in _held_by(item.obj):
                    self._meet(value, step, item, found)
            self._meet_leaves(instances(Tensor, found[done:end]), found)
            done = end
        return long

    def _meet_leaves(self, tensors: list[Tensor], found: list[Found]) -> None:
        for leaf in leaves_behind(tensors):
            self._meet(leaf, "a leaf of a pending graph", None, found)

    def _meet_items(self, items: Items, container: Found, found: list[Found]) -> None:
        for key, value in items:
            self._meet(value, f"[{key!r:.40}]" if type(key) in ATOMS else "[…]", container, found)

    def _meet(self, obj: Any, step: str, parent: Found | None, found: list[Found]) -> None:
        if type(obj) in ATOMS or (type(obj) in _TABLES and not (obj or self._with_empty)):
            return
        kind = type(obj := jit.owner_of(obj))
        key = (id(obj.namespace), obj.name) if kind is Global else id(obj)
        if key in self._seen:
            return
        self._seen[key] = obj
        nature = nature_of(kind)
        if issubclass(kind, type) and not is_own_class(obj):
            return
        if kind is CACHED_FUNCTION:  # its table cannot be read
            self._meet(obj.__wrapped__, step, parent, found)
            code = getattr(obj.__wrapped__, "__code__", None)
            nature = "ignored" if code and not is_own_file(code.co_filename) else "a library object"
        if nature != "ignored" and obj is not sys.stdout and obj is not sys.stderr:
            found.append(Found(obj, nature, step, parent))


class _Search(Walk):
    """Notes each way to a wanted object, and not just the first. It does not look into graphs."""

    def __init__(self, is_wanted: Callable[[Any], bool]) -> None:
        super().__init__(data_objects=2_000)
        self.is_wanted, self.holders = is_wanted, list[Found | None]()

    def _meet_leaves(self, tensors: list[Tensor], found: list[Found]) -> None:
        pass

    def _meet(self, obj: Any, step: str, parent: Found | None, found: list[Found]) -> None:
        if self.is_wanted(obj):
            self.holders.append(parent)
        super()._meet(obj, step, parent, found)


def ways_to(is_wanted: Callable[[Any], bool], roots: list[Any]) -> list[Found | None]:
    """Everything that holds a wanted object and can be reached from `roots`. None stands for a root."""
    search = _Search(is_wanted)
    with plainly():
        search.from_roots({str(number): root for number, root in enumerate(roots)})
    return search.holders


def instances(kind: Any, found: list[Found]) -> list[Any]:
    return [item.obj for item in found if issubclass(type(item.obj), kind)]


def names_of_tensors(found: list[Found]) -> dict[int, str]:
    """By id. A weight is named after its module, even if the way through an optimizer is shorter."""
    names = {id(item.obj): item.path for item in found if issubclass(type(item.obj), Tensor)}
    for item in reversed(found):
        if issubclass(type(item.obj), nn.Module):
            own = (attributes_of(item.obj) or {}).get("_parameters", {}).items()
            names |= {id(t): f"{item.path}.{name}".lstrip(".") for name, t in own}
    return names


def reach(*roots: Any) -> list[Found]:
    walk = Walk(data_objects=2_000)
    with plainly():
        return [found for root in roots for found in walk.from_roots({"": root})]


def modules_of(*roots: Any) -> list[nn.Module]:
    return instances(nn.Module, reach(*roots))


def is_weight(t: Tensor) -> bool:
    return isinstance(t, nn.Parameter) or (t.is_leaf and t.requires_grad)
