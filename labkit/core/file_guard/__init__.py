"""Keeps a call whose effects are taken back, or a program that is cut short, from changing existing files.

Such code is given a copy of each file that it is about to change, so the real one is never touched, even if
the process is killed. New files are made as usual, unless the copies are an `Overlay`.

`copies` keeps the copies, `calls` says what each file function does to its paths, `patching` puts wrappers in
the place of those functions, `handles` covers files that are open already, and `commands` covers other
programs. Nothing here imports torch, since a diagnosed script must be the first to do that.
"""

from labkit.core.file_guard.commands import WouldChangeFile
from labkit.core.file_guard.guard import FileGuard

__all__ = ["FileGuard", "WouldChangeFile"]
