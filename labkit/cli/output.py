"""Saving a command's result, and printing it."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from labkit.core.results import Result


def checked_output(path: Path, rank: str | None = None) -> Path:
    """Checked before the program runs, which can take hours, and absolute, since it may change folder."""
    from labkit.saving.destination import require_replaceable

    path = path.absolute() if rank is None else path.absolute().with_stem(f"{path.stem}.rank{rank}")
    require_replaceable(path)
    return path


def deliver(result: Result, out: Path | None, console: TextIO, below: str = "") -> None:
    """Saved first, since printing fails once Ctrl-C has ended the `tee` that reads it."""
    from labkit.saving import save

    try:
        below += f"Saved to {write_result(partial(save, result), out)}\n" if out else ""
    finally:
        try:
            console.write(f"\n{result}\n{below}")  # in one piece, since other ranks write too
            console.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), console.fileno())


def write_result(save: Callable[[Path], Path], out: Path) -> Path:
    try:
        return save(out)
    except FileExistsError:  # the program itself has written a file of that name meanwhile
        return save(out.with_stem(f"{out.stem}.labkit"))
