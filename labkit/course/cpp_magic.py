"""The `%%cpp` cell magic."""

from __future__ import annotations

from typing import Any

from labkit.course.optional import available
from labkit.course.output import note
from labkit.kernels.building import build, names_and_flags
from labkit.machine import host
from labkit.machine.cpp import compiler_command
from labkit.units import listed


def register(ipython: Any) -> None:
    def cpp(line: str, cell: str) -> None:
        """Compile the cell as C++, and give Python the functions that the first line names.

        `%%cpp scale -ffast-math` defines the variable `scale`. Without a compiler it is None.
        """
        names, _ = names_and_flags(line)
        for name in names:  # so that a cell which no longer compiles leaves no old kernel to be timed
            ipython.user_ns.pop(name, None)
        if not available(host("cpu").cpp, listed([f"`{name}`" for name in names])):
            return ipython.user_ns.update(dict.fromkeys(names))
        kernels = build(line, "\n" + cell)  # the magic itself is the editor's line 1
        ipython.user_ns.update(kernels)
        if "#pragma omp parallel" in cell and "-fopenmp" not in compiler_command():
            note(
                "This compiler has no OpenMP, so the kernel runs on one thread, whatever PyTorch has.", "warn"
            )
        return note(f"Built {listed([f'`{kernel!r}`' for kernel in kernels.values()])}.", "good")

    ipython.register_magic_function(cpp, "cell", "cpp")
