"""The process in which a kernel is tried. It imports neither torch nor labkit, so that it starts at once.

It runs in a folder that holds `order.json` and `data`, the bytes of the tensors. It writes what it has found
so far to `report.json` before each thing that can kill it.
"""

from __future__ import annotations

import ctypes
import json
import mmap
import os
import signal
from pathlib import Path
from typing import Any, BinaryIO

NUMBERS = {
    "b": ctypes.c_int8,
    "i": ctypes.c_int32,
    "q": ctypes.c_int64,
    "f": ctypes.c_float,
    "d": ctypes.c_double,
}
LINE = 64  # a copy starts at the same place in its cache line as the tensor, so that aligned loads act alike
FENCE = 2**28  # bytes on each side of a copy that can be neither read nor written. They take no memory
_MARK = b"\xa5"


def letters_of(library: ctypes.CDLL, name: str) -> str:
    read = library[f"labkit_letters_{name}"]
    read.restype = ctypes.c_char_p
    return str(read().decode())


def function_of(library: ctypes.CDLL, name: str) -> Any:
    address = library[f"labkit_address_{name}"]
    address.restype = ctypes.c_void_p
    kinds: list[Any] = [NUMBERS.get(letter, ctypes.c_void_p) for letter in letters_of(library, name)]
    return ctypes.CFUNCTYPE(None, *kinds)(address())


class Fenced:
    """A copy of a tensor that ends within a cache line of a fence. The rest of its pages is marked."""

    def __init__(self, data: BinaryIO, nbytes: int, offset: int) -> None:
        after = -(offset + nbytes) % LINE
        before = -(nbytes + after) % mmap.PAGESIZE
        room = before + nbytes + after
        self._memory = mmap.mmap(-1, 2 * FENCE + room, flags=mmap.MAP_PRIVATE)
        base = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        for fence in (base, base + FENCE + room):
            if ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(FENCE), 0):
                raise OSError("The system refused to protect the memory round a tensor.")
        first, self._origin = FENCE + before, base
        self.start, self.end = base + first, base + first + nbytes
        self._margins = [range(FENCE, first), range(first + nbytes, FENCE + room)]
        for margin in self._margins:
            self._memory[margin.start : margin.stop] = _MARK * len(margin)
        data.readinto(memoryview(self._memory)[first : first + nbytes])  # type: ignore[attr-defined]

    def stray_writes(self) -> list[int]:
        """The addresses in the margins that have lost their mark."""
        return [
            self._origin + at for margin in self._margins for at in margin if self._memory[at] != _MARK[0]
        ]


def main() -> None:
    import resource  # Windows lacks it, and the notebook's process imports this module too

    order, found = json.loads(Path("order.json").read_bytes()), {}

    def report(**facts: Any) -> None:
        found.update(facts)
        Path("report.json").write_text(json.dumps(found), encoding="utf-8")

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, order["limit_s"])  # this also ends a process whose parent has gone
    report()
    try:
        library = ctypes.CDLL(order["library"])
    except OSError as error:
        return report(unloadable=str(error))
    report(letters=letters_of(library, order["name"]))
    if (arguments := order["arguments"]) is not None:
        with open("data", "rb") as data:
            copies = {n: Fenced(data, *one) for n, one in enumerate(arguments) if isinstance(one, list)}
        report(copies=[(n, copy.start, copy.end) for n, copy in copies.items()])
        library.labkit_use_threads(order["threads"])
        library.labkit_report_crashes(os.open("crash", os.O_WRONLY))
        values = [copies[n].start if n in copies else one for n, one in enumerate(arguments)]
        function_of(library, order["name"])(*values)
        report(stray=[address for copy in copies.values() for address in copy.stray_writes()][:1])
    return report(returned=True)


if __name__ == "__main__":
    main()
