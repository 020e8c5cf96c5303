"""Landlock, with which a process on Linux 5.13 or later gives up its rights, and those of all that it starts.

The numbers are those of the kernel's `linux/landlock.h`.
"""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_THE_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38

# Rights over files, by the version that first has them: to write, remove and make; to move; to truncate.
_CHANGES = {1: 1 << 1 | sum(1 << bit for bit in range(4, 13)), 2: 1 << 13, 3: 1 << 14}
_CONNECT_TCP, _FIRST_WITH_TCP = 1 << 1, 4
_SIGNALS, _FIRST_WITH_SIGNALS = 1 << 1, 6


def _call(number: int, *arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments)]
    return ctypes.CDLL(None, use_errno=True).syscall(*words)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock failed: {os.strerror(ctypes.get_errno())}")
    return result


def version() -> int:
    """0 where there is no Landlock."""
    return max(_call(_CREATE_RULESET, None, 0, _ASK_FOR_THE_VERSION), 0) if sys.platform == "linux" else 0


def confine(free_folders: Iterable[str]) -> None:
    """Let this thread, and all that it starts, write only in these folders and open no TCP connection."""
    if not (level := version()):
        return
    changes = sum(rights for first, rights in _CHANGES.items() if first <= level)
    network, scope = _CONNECT_TCP * (level >= _FIRST_WITH_TCP), _SIGNALS * (level >= _FIRST_WITH_SIGNALS)
    handled = struct.pack("=QQQ", changes, network, scope)
    rules = _checked(_call(_CREATE_RULESET, handled, len(handled), 0))
    for folder in filter(os.path.isdir, ["/dev", "/proc", *free_folders]):
        opened = os.open(folder, os.O_RDONLY)
        _checked(_call(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", changes, opened), 0))
        os.close(opened)
    _checked(ctypes.CDLL(None, use_errno=True).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _checked(_call(_RESTRICT_SELF, rules, 0))
    os.close(rules)
