"""A copy of a stack, taken in one piece, that keeps none of its frames alive.

A Python loop over another thread's frames can lose the GIL half way. That thread then goes on, and the loop
holds the last reference to a frame. Its variables are freed late and on the wrong thread, which breaks
those of torch's guards that set a thread's state. So the whole walk is a single call of C iterators.

Two things could still run Python in the middle of that call:

- Reading `f_code` calls every audit hook, and filelock installs one. So the code is read through the C API.
- In Python 3.11, reading `f_back` can start a garbage collection, which runs finalizers. So the collector is
  off during the call. Later versions collect only between bytecodes.
"""

from __future__ import annotations

import ctypes
import gc
import sys
import time
from collections.abc import Callable, Iterable
from itertools import accumulate, chain, compress, repeat, starmap, takewhile
from operator import attrgetter, call, is_, methodcaller
from types import CodeType, FrameType
from typing import Any

from labkit.core import clock
from labkit.internals.autograd import module_call_code

Entry = tuple[
    CodeType, int | None, int, dict[str, Any]
]  # the code, its line, its instruction and its globals
Snapshot = tuple[list[Entry], list[Any]]  # innermost first, and the modules that are running

_code, _lineno, _offset = map(attrgetter, ("f_code", "f_lineno", "f_lasti"))
_globals, _variables = map(attrgetter, ("f_globals", "f_locals"))
_unaudited_code = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("PyFrame_GetCode", ctypes.pythonapi))
_PAUSE = (gc.isenabled, gc.disable) if sys.version_info < (3, 12) else ()


def _copy(
    innermost: Iterable[FrameType | None], code_of: Callable[[FrameType], CodeType], first: Iterable[Any] = ()
) -> tuple[list[Any], Snapshot]:
    """Every iterator here is lazy. The last `list` runs them in order, beginning with `first`."""
    frames: list[FrameType] = []
    codes: list[CodeType] = []
    was_collecting: list[Any] = []
    steps: Iterable[Any] = chain(innermost, repeat("f_back"))
    prepare = chain(
        map(was_collecting.append, map(call, _PAUSE)),
        map(frames.extend, [takewhile(bool, accumulate(steps, getattr))]),
        map(codes.extend, [map(code_of, frames)]),
    )
    entries = zip(codes, map(_lineno, frames), map(_offset, frames), map(_globals, frames), strict=True)
    module_calls = compress(frames, map(is_, codes, repeat(module_call_code())))
    modules = map(methodcaller("get", "self"), map(_variables, module_calls))
    finish = map(call, chain([frames.clear], compress([gc.enable], was_collecting)))
    parts: tuple[Iterable[Any], ...] = (first, prepare, entries, modules, finish)
    results, _, copied, running, _ = list(map(list, parts))
    return results, (copied, running)


def stack_from(frame: FrameType | None) -> Snapshot:
    """Of the thread that calls this."""
    return _copy([frame], _code)[1]


def stack_of_thread(thread: int, after_s: float = 0) -> tuple[float, Snapshot]:
    """The time and the stack, after a sleep. That is part of the same call, or the thread could move on."""
    sleep_and_time = chain(map(time.sleep, [after_s] * (after_s > 0)), map(call, [clock.now]))
    innermost = map(methodcaller("get", thread), starmap(sys._current_frames, [()]))
    results, stack = _copy(innermost, _unaudited_code, sleep_and_time)
    return results[-1], stack
