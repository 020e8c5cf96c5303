"""This machine's C++ compiler, and the flags with which it builds a fast shared library."""

from __future__ import annotations

import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from labkit.internals.base import Unavailable

LIMIT_S = 60
_ALWAYS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-shared", "-fPIC")
# The first of each group that the compiler takes is used. Apple's has no OpenMP, and ARM has another name.
_IF_TAKEN = (("-march=native", "-mcpu=native"), ("-fopenmp",))
_PROBE = "#include <vector>\nint size() { return std::vector<int>(3).size(); }\n"


def complaints(command: Sequence[str], folder: Path) -> str | None:
    """Run the compiler in `folder`. None if it succeeds, and otherwise what it printed."""
    done = subprocess.run(
        command,
        cwd=folder,
        env={**os.environ, "LC_ALL": "C"},  # its messages are searched for the word "error"
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=LIMIT_S,
    )
    return done.stderr.strip() if done.returncode else None


@functools.cache
def compiler_command() -> tuple[str, ...]:
    """CXX, or else the first compiler on the PATH, with its flags. Raises `Unavailable` if none works."""
    if os.name != "posix":
        raise Unavailable("it needs Linux or macOS")
    named = shlex.split(os.environ.get("CXX", ""))
    compiler = named or [next(filter(shutil.which, ("g++", "clang++")), "c++")]
    if not shutil.which(compiler[0]):
        raise Unavailable("no C++ compiler was found")
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "probe.cpp").write_text(_PROBE, encoding="utf-8")
        command = [*compiler, *_ALWAYS]

        def trying(*flags: str) -> str | None:
            return complaints([*command, *flags, "probe.cpp", "-o", "probe.so"], Path(name))

        if (said := trying()) is not None:
            raise Unavailable(f"{compiler[0]} cannot build a library ({said.partition(os.linesep)[0]})")
        for group in _IF_TAKEN:
            command += next(([flag] for flag in group if trying(flag) is None), [])
    return tuple(command)
