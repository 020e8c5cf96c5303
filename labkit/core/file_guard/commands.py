"""Another program cannot be given copies, so a command that would change an existing file is refused."""

from __future__ import annotations

import glob
import itertools
import os
import shlex
from collections.abc import Iterator
from typing import Any

from labkit.core.file_guard.copies import Copies

_CHANGE_ALL = ("rm", "tee", "truncate", "unlink", "gzip", "del")
_CHANGE_THE_LAST = ("cp", "mv", "rsync", "scp", "ln", "install", "copy")
_SHELLS = ("sh", "bash", "zsh")


class WouldChangeFile(RuntimeError):
    """A command was not run."""


def _words(command: Any) -> list[str]:
    if not isinstance(command, str | bytes | os.PathLike):
        words = list(map(os.fsdecode, command))
        return _words(words[-1]) if len(words) > 2 and os.path.basename(words[0]) in _SHELLS else words
    lexer = shlex.shlex(os.path.expandvars(os.fsdecode(command)), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        return list(lexer)
    except ValueError:  # a quote that is never closed, which the shell will refuse too
        return []


def _targets(words: list[str], folder: str) -> Iterator[str]:
    def paths(word: str) -> list[str]:
        return glob.glob(os.path.join(folder, os.path.expanduser(word)))

    for arrow, word in itertools.pairwise(words):
        yield from paths(word) if arrow in (">", ">>", "&>") else ()
    for _, group in itertools.groupby(words, lambda word: bool(word.strip(";&|()<>"))):
        program, *rest = group
        named = [path for word in rest if not word.startswith("-") for path in paths(word)]
        program = os.path.basename(program)
        if program in _CHANGE_ALL:
            yield from named
        elif program in _CHANGE_THE_LAST and rest:
            last = paths(rest[-1])
            sources = [path for path in named if path not in last]
            yield from sources if program == "mv" else ()
            for path in last:
                inside = (os.path.join(path, os.path.basename(source)) for source in sources)
                yield from inside if os.path.isdir(path) else [path]


def refuse_changes(copies: Copies, command: Any, folder: Any = None) -> None:
    """Knows the shell's redirections and its usual file commands."""
    words = _words(command)
    for path in _targets(words, os.fsdecode(folder or "")):
        if copies.is_the_users(os.path.realpath(path)):
            raise WouldChangeFile(
                f"The command `{os.path.basename(words[0])}` would change {path}. This run is only a trial, "
                "so it was not started. Leave the command out, or use `os` and `shutil`, which get a copy."
            )
