"""From C++ source to kernels."""

from __future__ import annotations

import re
import shlex
from pathlib import Path
from tempfile import TemporaryDirectory

from labkit.kernels.kernel import LIBRARY, Kernel
from labkit.kernels.trial import KernelError
from labkit.machine.cpp import compiler_command, complaints

PRELUDE = Path(__file__).with_name("prelude.h")
MOST_LINES = 20  # of the compiler's message
_SOURCE, _EXPORTS = "cell.cpp", "exports.cpp"


def names_and_flags(header: str) -> tuple[list[str], list[str]]:
    """The words after `%%cpp`. Those that begin with a dash are for the compiler."""
    words = shlex.split(header)
    names, flags = [w for w in words if not w.startswith("-")], [w for w in words if w.startswith("-")]
    if not names or not all(name.isidentifier() for name in names):
        raise KernelError(f"Name the functions that Python will call, as in `%%cpp scale`. Got {header!r}.")
    return list(dict.fromkeys(names)), flags


def _refusal(said: str, source: str, names: list[str]) -> str:
    said = re.sub(rf"^In file included from {_EXPORTS}.*\n", "", said, flags=re.MULTILINE)
    said = said.replace(f"./{_SOURCE}", _SOURCE)  # Clang's spelling
    shown = "\n".join(said.splitlines()[:MOST_LINES])
    # An error inside a template of the standard library is "required from" a line of the source.
    if at := re.search(rf"^{_SOURCE}:(\d+):\d+: +(?:(?:fatal )?error|required from)", said, re.MULTILINE):
        text = "".join(source.split("\n")[int(at[1]) - 1 :][:1]).strip()
        return f"Line {at[1]} does not compile: {text}\n\n{shown}"
    if at := re.search(rf"{_EXPORTS}:(\d+):", said):
        name = names[min(int(at[1]), len(names) + 1) - 2]
        return (
            f"The cell needs one function `void {name}(…)`, since its first line names `{name}`. "
            "If it has one, look for a brace that is not closed."
        )
    return f"The compiler failed.\n\n{shown}"


def build(header: str, source: str) -> dict[str, Kernel]:
    """The kernels that `header` names, as in "scale shift -ffast-math". Lines are numbered as in `source`."""
    names, flags = names_and_flags(header)
    folder = TemporaryDirectory(prefix="labkit-cpp-")
    exports = [f'#include "{_SOURCE}"', *(f"LABKIT_EXPORT({name})" for name in names), ""]
    Path(folder.name, _SOURCE).write_text(source + "\n", encoding="utf-8")
    Path(folder.name, _EXPORTS).write_text("\n".join(exports), encoding="utf-8")
    command = [*compiler_command(), *flags, "-include", str(PRELUDE), _EXPORTS, "-o", LIBRARY]
    if (said := complaints(command, Path(folder.name))) is not None:
        folder.cleanup()
        raise KernelError(_refusal(said, source, names))
    return {name: Kernel(name, folder) for name in names}
