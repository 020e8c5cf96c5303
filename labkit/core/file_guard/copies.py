"""The copies that stand in for existing files and folders."""

from __future__ import annotations

import functools
import json
import mmap
import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from typing import Any, Literal
from weakref import WeakKeyDictionary

#: What a function does to a path. "replace" also stands for removing: neither needs the old content.
Use = Literal["read", "create", "replace", "update", "append"]

# A lock works only if all processes use the same file. The rest are the caches of Python and the compiler.
_SHARED = re.compile(r"\.lock$|[/\\](__pycache__|\.triton|torchinductor_[^/\\]*)[/\\]")
_THE_SYSTEMS = re.compile(r"/(dev|proc|sys)/(?!shm/)")
_STAMP_BYTES, _MOST_REMEMBERED = 8, 10_000


@functools.lru_cache(4096)
def _with_parents(path: str) -> tuple[str, ...]:
    parent = os.path.dirname(path)
    return (path,) if parent == path else (path, *_with_parents(parent))


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.remove(path)


class Copies:
    """All paths are absolute. A path that has a copy is deleted, for the program, once that copy is.

    Processes that are given the same `folder` share their copies.
    """

    def __init__(self, folder: str = "") -> None:
        self._folder = os.path.realpath(folder or tempfile.mkdtemp(prefix="labkit-copies-"))
        self._new = {self._folder}  # these, and all that is in them, need no copy
        if cache := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):
            self._new.add(os.path.realpath(cache))
        # The list is kept in a file, since forked workers share it.
        self._list = os.path.join(self._folder, "list")
        self._copied: dict[str, int | None] = {}  # the file's size then, if it has only been appended to
        self.appending: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # open copies, and their real paths
        open(self._list, "ab").close()
        # Shared memory that changes with the list, so that looking for news takes no system call.
        with open(os.path.join(self._folder, "stamp"), "a+b") as file:
            file.truncate(_STAMP_BYTES)
            self._stamp, self._stamp_read = mmap.mmap(file.fileno(), _STAMP_BYTES), b""
        self._for_reading: dict[str, str] = {}

    @property
    def copied(self) -> dict[str, int | None]:
        if (stamp := self._stamp[:]) != self._stamp_read:
            with open(self._list, "rb") as file:
                self._copied, self._for_reading = dict(map(json.loads, file)), {}
            self._stamp_read = stamp
        return self._copied

    def known_for_reading(self, name: str) -> str | None:
        """The path to read in place of `name`, if that has been worked out. Some programs ask for the same
        files in every step, as anomaly detection does, and must not seem slower for that."""
        return self._for_reading.get(name) if self._stamp[:] == self._stamp_read else None

    def remember_for_reading(self, name: str, instead: str) -> None:
        if len(self._for_reading) < _MOST_REMEMBERED:
            self._for_reading[name] = instead

    def _note(self, path: str, size: int | None) -> None:
        with open(self._list, "a", encoding="ascii") as file:
            file.write(json.dumps([path, size]) + "\n")
        self._stamp[:] = os.urandom(_STAMP_BYTES)

    def copy_of(self, path: str) -> str:
        drive, rest = os.path.splitdrive(path)
        return os.path.join(self._folder, "files", re.sub(r"\W", "", drive), rest.lstrip(os.sep))

    def is_the_users(self, path: str) -> bool:
        """Whether this is a file, folder or link that the guarded code did not make."""
        exists = os.path.isfile(path) or os.path.isdir(path) or os.path.islink(path)
        return exists and not self._needs_no_copy(path)

    def _needs_no_copy(self, path: str) -> bool:
        return self._is_free(path) or bool(_SHARED.search(path))

    def _is_free(self, path: str) -> bool:
        return not self._new.isdisjoint(_with_parents(path)) or bool(_THE_SYSTEMS.match(path))

    def is_only_a_copy(self, path: str) -> bool:
        return path in self.copied and not os.path.lexists(path)

    def is_deleted(self, path: str) -> bool:
        return path in self.copied and not os.path.lexists(self.copy_of(path))

    def path_for(self, path: str, use: Use) -> str:
        """The path that the program gets in place of `path`."""
        if not self.copied.keys().isdisjoint(_with_parents(path)):
            if use not in ("read", "append") and self._copied.get(path) is not None:
                self._note(path, None)
            return self.copy_of(path)
        if use != "read" and not os.path.lexists(path):
            return self._path_for_new(path)
        if use in ("read", "create") or not self.is_the_users(path):
            return path
        may_fail = os.path.isfile(path) and not os.access(path, os.W_OK)
        self._copy(path, with_content=use != "replace" or may_fail)
        self._note(path, os.path.getsize(self.copy_of(path)) if use == "append" else None)
        return self.copy_of(path)

    def _path_for_new(self, path: str) -> str:
        self._new.add(path)
        self._for_reading.clear()  # it may be a link to a file that has a copy
        return path

    def _copy(self, path: str, with_content: bool) -> None:
        copy = self.copy_of(path)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if os.path.islink(path):
            os.symlink(os.path.realpath(path), copy)
        elif os.path.isfile(path) and with_content:
            shutil.copy2(path, copy)
        elif os.path.isfile(path):
            open(copy, "wb").close()
            shutil.copymode(path, copy)
        elif with_content:

            def copied_already(folder: str, names: list[str]) -> list[str]:
                return [name for name in names if os.path.join(folder, name) in self._copied]

            shutil.copytree(path, copy, symlinks=True, ignore=copied_already, dirs_exist_ok=True)
        else:
            _remove(copy)
            os.mkdir(copy)

    def apply(self) -> None:
        """Make the real files what their copies have become."""
        copied = self.copied
        for path, size in copied.items():
            copy = self.copy_of(path)
            if not copied.keys().isdisjoint(_with_parents(path)[1:]):
                continue  # it moves with its folder
            if size is not None:  # another process may have appended to it too
                with open(copy, "rb") as source, open(path, "ab") as target:
                    source.seek(size)
                    shutil.copyfileobj(source, target)
            elif os.path.lexists(copy):
                draft = shutil.move(copy, f"{path}.{os.getpid()}.tmp")  # which may take long, or fail
                if os.path.isdir(path) or os.path.isdir(draft):
                    _remove(path)
                os.replace(draft, path)
            else:
                _remove(path)

    def drop(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class Overlay(Copies):
    """New files are made among the copies too, so the program leaves none. It may write in `free` folders."""

    def __init__(self, folder: str, free: Iterable[str]) -> None:
        super().__init__(folder)
        self._new = {self._folder, *map(os.path.realpath, free)}

    def _needs_no_copy(self, path: str) -> bool:
        return self._is_free(path)

    def _path_for_new(self, path: str) -> str:
        if self._is_free(path) or not os.path.isdir(os.path.dirname(path)):
            return path
        os.makedirs(os.path.dirname(self.copy_of(path)), exist_ok=True)
        self._note(path, None)
        return self.copy_of(path)
