"""What the program's variables hold at a write or a save. A patch needs this, and the source cannot tell."""

from __future__ import annotations

import functools
import inspect
import linecache
import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from labkit.core.frames import is_labkit, is_users, user_frame, variables_of
from labkit.core.installed import is_installed
from labkit.core.reach import Found, Global, ways_to
from labkit.core.trees import tensors_in
from labkit.edits.documents import position
from labkit.inplace.blaming.liveness import still_read
from labkit.inplace.blaming.sites import Instruction, Site
from labkit.inplace.blaming.write_log import Window, memory_of
from labkit.internals import autograd

MOST_WRITES, MOST_SAVES = 32, 8  # of one instruction that are looked at, since looking takes time

# These only hand a gradient, or a checkpoint's input, on to the user's function.
_PASSING_ON = ("torch.autograd", "torch.utils.checkpoint", "torch.utils.hooks")

#: Frames, innermost first, each with the offset of the instruction that it is running.
Stack = list[tuple[FrameType, int]]


@dataclass(frozen=True)
class Scene:
    """One write, as the user's innermost function sees it."""

    instruction: Instruction
    names: frozenset[str]  # that function's variables that show the written elements
    read_later: frozenset[str]  # those of them that may be read after the write
    shared: bool  # something else that may be read later shows them too: a caller's variable, say
    recorded: bool  # by autograd, so that an out-of-place form has the same gradient
    one_dtype: bool  # so that an out-of-place form has the same dtype
    layers: tuple[nn.Module, ...]  # the running modules, innermost first


def dotted_names(text: str) -> list[str]:
    return re.findall(r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*", text)


def look_up(dotted: str, scope: Callable[[str], Any]) -> tuple[str, Any]:
    """Follow `a.b.c` as far as the first tensor, without running a property. Returns that part of it."""
    first, *rest = dotted.split(".")
    value, taken = scope(first), [first]
    for name in rest:
        if isinstance(value, Tensor):
            break
        tables = (
            [vars(value)[t] for t in ("_parameters", "_buffers", "_modules")]
            if isinstance(value, nn.Module)
            else []
        )
        member = next((table[name] for table in tables if name in table), None)
        value = inspect.getattr_static(value, name, None) if member is None else member
        taken.append(name)
    return ".".join(taken), value


def _shows(t: Tensor, value: Any) -> bool:
    if not issubclass(type(value), Tensor) or memory_of(value) is not memory_of(t):
        return False
    return value is t or Window.of(value).overlaps(Window.of(t))


@functools.lru_cache(maxsize=4096)
def _names_in(instruction: Instruction, filename: str) -> list[str]:
    first, last = position(*instruction)[:2]
    lines = (linecache.getline(filename, n) for n in range(first or 0, (last or 0) + 1))
    return list(dict.fromkeys(dotted_names("".join(lines))))


def stack_of(frame: FrameType | None) -> Stack:
    return [(outer, outer.f_lasti) for outer, _ in traceback.walk_stack(frame)] if frame else []


def stack_of_error(error: BaseException) -> Stack:
    stack, entry = [], error.__traceback__
    while entry is not None:
        stack.append((entry.tb_frame, entry.tb_lasti))
        entry = entry.tb_next
    return stack[::-1]


class Scenes:
    def __init__(self, step: Any, boundary: Any) -> None:
        """What `step` can reach outlives it, and so counts as read later. Frames end at `boundary`."""
        self._step, self._boundary = step, boundary
        self._scenes: dict[Instruction, list[Scene]] = {}
        self._writes: Counter[Instruction | None] = Counter()
        self._saves: Counter[int] = Counter()

    def operands(self, t: Tensor, site: Site, frame: FrameType) -> frozenset[str]:
        """How the line that saves `t` calls it, as in `x` or `self.gain`."""
        self._saves[id(site)] += 1
        if self._saves[id(site)] > MOST_SAVES or not site.instruction or not (user := user_frame(frame)):
            return frozenset()
        if is_installed(filename := user.f_code.co_filename):
            return frozenset()
        variables, namespace = variables_of(user), user.f_globals
        looked_up = (
            look_up(dotted, lambda name: variables.get(name, namespace.get(name)))
            for dotted in _names_in(site.instruction, filename)
        )
        return frozenset(name for name, value in looked_up if _shows(t, value))

    def count_write(self, site: Site) -> None:
        self._writes[site.instruction] += 1

    def note_write(self, t: Tensor, site: Site, frame: FrameType, operands: Any) -> None:
        if site.instruction and not site.in_optimizer and not is_installed(site.instruction[0].co_filename):
            known = self._scenes.setdefault(site.instruction, [])
            if len(known) < MOST_WRITES and not any(scene.shared for scene in known):
                known += filter(None, [self.look(t, stack_of(frame), operands)])

    def at(self, site: Site) -> tuple[list[Scene], bool]:
        """The scenes of an instruction's writes, and whether those are all the writes that it made."""
        known = self._scenes.get(site.instruction, []) if site.instruction else []
        return known, len(known) >= self._writes[site.instruction]

    def look(self, t: Tensor, stack: Stack, operands: Any = ()) -> Scene | None:
        inside = next((n for n, (frame, _) in enumerate(stack) if frame.f_code is self._boundary), len(stack))
        stack = [
            (frame, offset) for frame, offset in stack[:inside] if not is_labkit(frame.f_code.co_filename)
        ]
        writer, offset = next(((frame, offset) for frame, offset in stack if is_users(frame)), (None, 0))
        if writer is None:
            return None
        names = frozenset(name for name, value in variables_of(writer).items() if _shows(t, value))
        in_a_cell = writer.f_locals is writer.f_globals  # whose variables any later code may read

        def is_own_variable(holder: Found | None) -> bool:
            variable = holder and holder.obj
            return in_a_cell and type(variable) is Global and variable.namespace is writer.f_globals

        roots = [self._step, *_read_later(stack, writer, names)]
        module_call = autograd.module_call_code()
        floats = [
            x for x in tensors_in(operands) if x.dtype != torch.bool and (x.is_floating_point() or x is t)
        ]
        return Scene(
            instruction=(writer.f_code, offset),
            names=names,
            read_later=names if in_a_cell else names & still_read(writer.f_code, offset),
            shared=not all(map(is_own_variable, ways_to(functools.partial(_shows, t), roots))),
            recorded=torch.is_grad_enabled() or not t.requires_grad,
            one_dtype=t.is_floating_point() and all(x.dtype == t.dtype for x in floats),
            layers=tuple(frame.f_locals["self"] for frame, _ in stack if frame.f_code is module_call),
        )


def _read_later(stack: Stack, writer: FrameType, names: frozenset[str]) -> Iterator[Any]:
    """The values that the running functions may still read, besides the writer's own `names`."""
    for frame, offset in stack[[frame for frame, _ in stack].index(writer) :]:
        if not str(frame.f_globals.get("__name__")).startswith(_PASSING_ON):
            variables = (frame.f_globals if is_users(frame) else {}) | variables_of(frame)
            later = still_read(frame.f_code, offset) - (names if frame is writer else frozenset())
            yield from (variables[name] for name in later if name in variables)
