"""Which paths are traces, which are other data, and which is a program."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from labkit.diagnosis.errors import CannotDiagnose

_TRACE = re.compile(r".*\.json(\.gz)?", re.IGNORECASE | re.DOTALL)
# Much data, such as a CSV file of numbers, is also valid Python. So a script is known by its name.
_SCRIPT_SUFFIXES = ("", ".py", ".pyw")


def _traces_in(folder: Path) -> list[Path]:
    """A folder may hold other JSON too, so the names that TensorBoard's handler gives come first."""
    files = [path for path in sorted(folder.iterdir()) if _TRACE.fullmatch(path.name) and path.is_file()]
    return [path for path in files if ".pt.trace." in path.name.lower()] or files


def is_for_the_trace_reader(path: Path) -> bool:
    """That reader goes by the content, and says what is wrong with a file that is no trace."""
    if path.is_dir():
        return bool(_traces_in(path))
    if path.suffix.lower() in (".json", ".gz"):
        return True
    if not path.is_file() or path.suffix.lower() == ".py":
        return False
    with path.open("rb") as file:
        return bool(re.match(rb'\s*(\{\s*"|\[\s*\{)|\x1f\x8b', file.read(256))) and path.suffix != ".ipynb"


def require_script(path: Path) -> None:
    """Refuse a file of data. What else can be wrong with a script is found when it is compiled."""
    if not path.is_file() or path.suffix.lower() in (*_SCRIPT_SUFFIXES, ".ipynb"):
        return
    with path.open("rb") as file:
        if re.match(rb"#!.*python", file.readline(256)):
            return
    cure = (
        f"If labkit saved it, use `labkit show {path}`. " if path.suffix.lower() in (".html", ".htm") else ""
    )
    raise CannotDiagnose(
        f"{path} is no Python script by its name, so it was not run. {cure}Give a .py file, or a trace that "
        "torch.profiler wrote, as .json or .json.gz."
    )


def trace_files(paths: Iterable[Path]) -> list[Path]:
    """With each folder replaced by the traces in it."""
    files: list[Path] = []
    for path in map(Path.expanduser, paths):
        if path.suffix.lower() == ".py":
            raise CannotDiagnose(
                f"{path} is a script, and no trace. Diagnose it on its own, with `labkit diagnose {path}`."
            )
        if not (found := _traces_in(path) if path.is_dir() else [path]):
            raise CannotDiagnose(f"{path} is a folder with no .json or .json.gz file. Give a trace's path.")
        files += found
    return list(dict.fromkeys(files))
