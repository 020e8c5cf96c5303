"""Tries a kernel in another process, on copies of its tensors, and says in words how it failed."""

from __future__ import annotations

import json
import signal
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from labkit.kernels import child
from labkit.units import plural

_SIGNALS = {
    "SIGSEGV": "used memory that is not its own. Look for a wrong pointer, a very large local array, or "
    "recursion that does not end",
    "SIGFPE": "divided a whole number by zero",
    "SIGABRT": "aborted. An `assert` failed, an exception was thrown, or it wrote outside a `std::vector`",
    "SIGKILL": "was killed by the system, which usually means that it took too much memory",
}


class KernelError(RuntimeError):
    """A kernel did not compile, or failed its trial."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the Python frames, none of which is at fault."""
        return [f"KernelError: {self}"]


def _outside(address: int, copies: Sequence[Sequence[int]], args: Sequence[Any]) -> str | None:
    """Which element of which tensor the address would be, if it is near one."""
    for n, start, end in copies:
        if start - child.FENCE <= address < end + child.FENCE:
            index, count = (address - start) // args[n].element_size(), plural(args[n].numel(), "element")
            return (
                f"element {index:,} of argument {n + 1}, which has {count}. Check the ends of its loops, "
                "and the sizes that you pass"
            )
    return None


def _failure(
    found: dict[str, Any], status: int, crash: bytes, args: Sequence[Any], limit_s: float
) -> str | None:
    if "unloadable" in found:
        return f"cannot be loaded: {found['unloadable'].rpartition('.so: ')[2]}. Define all that it calls"
    if found.get("returned"):
        return (
            f"wrote to {_outside(found['stray'][0], found['copies'], args)}" if found.get("stray") else None
        )
    if status >= 0:
        return f"ended its process with status {status}. Use `return` in place of `exit`"
    if crash and (element := _outside(struct.unpack_from("P", crash)[0], found["copies"], args)):
        return f"reached for {element}"
    if -status == signal.SIGALRM:
        return (
            f"did not end within {limit_s:g} s. Look for a loop whose counter does not advance. If it is "
            "only slow, use smaller tensors, or raise its `limit_s`"
        )
    return _SIGNALS.get(signal.Signals(-status).name, f"crashed: {signal.strsignal(-status)}")


def try_apart(library: Path, name: str, args: Sequence[Any] | None, limit_s: float) -> str:
    """Load the library and, unless `args` is None, call the function. Returns its parameters' letters."""
    with tempfile.TemporaryDirectory(prefix="labkit-trial-") as place:
        folder = Path(place)
        with (folder / "data").open("wb") as data:
            for tensor in (arg for arg in args or () if isinstance(arg, Tensor)):
                data.write(tensor.detach().numpy().reshape(-1).data)
        described = args and [
            [a.nbytes, a.data_ptr() % child.LINE] if isinstance(a, Tensor) else a for a in args
        ]
        order = {"library": str(library), "name": name, "arguments": described, "limit_s": limit_s}
        (folder / "order.json").write_text(json.dumps(order | {"threads": torch.get_num_threads()}), "utf-8")
        (folder / "crash").touch()
        nowhere = subprocess.DEVNULL  # a loop that never ends may also print
        command = [sys.executable, "-I", "-S", child.__file__]
        status = subprocess.call(command, cwd=folder, stdin=nowhere, stdout=nowhere, stderr=nowhere)
        found, crash = json.loads((folder / "report.json").read_bytes()), (folder / "crash").read_bytes()
    if failure := _failure(found, status, crash, args or (), limit_s):
        raise KernelError(f"`{name}` {failure}. It was tried in another process, so nothing here is harmed.")
    return str(found["letters"])
