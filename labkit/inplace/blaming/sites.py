"""Where the program is: the user's line, and the module and optimizer that it is inside."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType, FrameType

import torch
from torch import nn

from labkit.core.frames import Location, is_library, is_users, locate
from labkit.internals import autograd

_OPTIMIZER_FILE = sys.modules[torch.optim.Optimizer.__module__].__file__

Instruction = tuple[CodeType, int]  # with its offset in that code


@dataclass(frozen=True)
class Site:
    location: Location | None
    module: str | None = None
    in_optimizer: bool = False
    instruction: Instruction | None = None


class Sites:
    """Reads the Python stack. Module hooks would be simpler, but they change how some modules run."""

    def __init__(self, modules: Iterable[nn.Module], boundary: CodeType) -> None:
        self.limits: dict[str, None] = {}
        self._boundary, self._module_call = boundary, autograd.module_call_code()
        self._known: dict[tuple[object, ...], Site] = {}
        self._paths: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        for module in sorted(modules, key=lambda m: -sum(1 for _ in m.modules())):
            self._path(module)

    def _path(self, module: nn.Module, parent: str = "") -> str:
        known = self._paths.get(id(module))
        if known is None or known[0]() is not module:
            root = f"{parent} > {type(module).__name__}" if parent else type(module).__name__
            for path, child in module.named_modules(prefix=root):
                named = self._paths.get(id(child))
                if named is None or named[0]() is not child:
                    label = path if child is module else f"{path} ({type(child).__name__})"
                    self._paths[id(child)] = weakref.ref(child), label
        return self._paths[id(module)][1]

    def at(self, frame: FrameType | None) -> Site:
        user, calls, in_optimizer, compiled, inside = None, [], False, False, True
        while frame is not None and (inside or user is None):
            code = frame.f_code
            if code is self._module_call:
                calls.append(frame)
            elif code is self._boundary:
                inside = False
            elif code.co_filename == _OPTIMIZER_FILE:
                # A step's closure is called from here too, but it is the user's code and comes first.
                in_optimizer = in_optimizer or user is None or _is_optimizer_method(user)
            elif user is None and not is_library(code.co_filename) and is_users(frame):
                user = frame
            elif code.co_name == "compile_wrapper":
                compiled = compiled or autograd.is_compiled_call(frame)
            frame = frame.f_back
        line = (user.f_code.co_filename, user.f_lineno or 0) if user else None
        key = (
            line,
            user and (id(user.f_code), user.f_lasti),
            self._module(calls) if calls else None,
            in_optimizer,
        )
        site = self._known.get(key)
        if site is None:
            instruction = (user.f_code, user.f_lasti) if user else None
            site = self._known[key] = Site(locate(*line) if line else None, key[2], in_optimizer, instruction)
            self._note_limits(site.location, compiled)
        return site

    def along(self, frames: list[tuple[FrameType, int]]) -> Site:
        """The site where a traceback ends."""
        lines = [locate(frame.f_code.co_filename, lineno) for frame, lineno in frames if is_users(frame)]
        calls = [frame for frame, _ in reversed(frames) if frame.f_code is self._module_call]
        location = lines[-1] if lines else self.at(sys._getframe()).location
        self._note_limits(location, any(autograd.is_compiled_call(frame) for frame, _ in frames))
        return Site(location, self._module(calls) if calls else None)

    def _module(self, calls: list[FrameType]) -> str:
        innermost = calls[0].f_locals["self"]
        known = self._paths.get(id(innermost))
        if known is not None and known[0]() is innermost:
            return known[1]
        path = ""
        for call in reversed(calls):
            path = self._path(call.f_locals["self"], path)
        return path

    def note_torchscript(self) -> None:
        self.limits[
            "Part of the step ran as TorchScript. What a scripted function saves or writes is placed "
            "at the line that called it. Set PYTORCH_JIT=0 for the line inside."
        ] = None

    def _note_limits(self, location: Location | None, compiled: bool) -> None:
        if compiled:
            self.limits[
                "Part of the step ran under torch.compile. What a compiled region saves or writes is placed "
                "at the line that called it. Run it uncompiled for exact lines."
            ] = None
        elif autograd.in_torchscript():
            self.note_torchscript()
        elif location is not None and not location.text:
            self.limits[f"There is no source for {location.filename}, so only line numbers are shown."] = None


def _is_optimizer_method(frame: FrameType) -> bool:
    return "self" in frame.f_code.co_varnames and isinstance(
        frame.f_locals.get("self"), torch.optim.Optimizer
    )
