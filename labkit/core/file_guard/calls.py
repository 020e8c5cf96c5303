"""What each file function does to its paths. Every one of them is called on the copies instead."""

from __future__ import annotations

import errno
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from typing import Any

from labkit.core.file_guard.copies import Copies, Use
from labkit.internals.writers import Writer

#: Takes the copies, the real function and then that function's arguments.
Handler = Callable[..., Any]


@functools.lru_cache(4096)
def _resolved(folder: str, *identity: int) -> str:
    return os.path.realpath(folder)


def _real_folder(folder: str) -> str:
    """A data set may open a file for each sample, and `realpath` makes a system call for each folder."""
    try:
        status = os.stat(folder or ".")
    except OSError:
        return os.path.realpath(folder)
    whole = folder if os.path.isabs(folder) else os.path.join(os.getcwd(), folder)
    return _resolved(whole, status.st_dev, status.st_ino, status.st_ctime_ns)


def absolute(path: Any, folder_fd: int | None = None, follow_link: bool = True) -> str:
    name = os.path.join("" if folder_fd is None else f"/proc/self/fd/{folder_fd}", os.fsdecode(path))
    folder, last = os.path.split(name.rstrip(os.sep))
    if follow_link or last in ("", ".", ".."):
        return os.path.realpath(name)
    return os.path.join(_real_folder(folder) if folder_fd is None else os.path.realpath(folder), last)


def _redirected(
    copies: Copies, path: Any, use: Use, folder_fd: int | None = None, on_links: bool = False
) -> Any:
    """`on_links` is for a function that acts on links and folders too. The others change only files."""
    if not isinstance(path, str | bytes | os.PathLike) or (use == "read" and not copies.copied):
        return path
    real = absolute(path, folder_fd, follow_link=False)
    if not on_links and not copies.is_deleted(real):
        real = os.path.realpath(real) if os.path.islink(real) else real
        use = "read" if use == "read" or os.path.isdir(real) else use
    instead = copies.path_for(real, use)
    return path if instead == real else instead


def _on_path(use: Use, position: int = 0, keyword: str = "path", on_links: bool = False) -> Handler:
    def handle(copies: Copies, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        def redirected(path: Any) -> Any:
            return _redirected(copies, path, use, kwargs.get("dir_fd"), on_links)

        if len(args) > position:
            args = (*args[:position], redirected(args[position]), *args[position + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = redirected(kwargs[keyword])
        return real(*args, **kwargs)

    return handle


def only_looks(copies: Copies, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(name := args[0], str) and os.path.isabs(name):
        copies.remember_for_reading(name, instead := _redirected(copies, name, "read"))
        return real(instead, *args[1:], **kwargs)
    return _on_path("read")(copies, real, *args, **kwargs)


def _use_of(mode: str) -> Use:
    uses: dict[str, Use] = {"x": "create", "w": "replace", "+": "update", "a": "append"}
    return next((use for letter, use in uses.items() if letter in mode), "read")


def _open(copies: Copies, real: Any, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    opened = real(instead := _redirected(copies, file, _use_of(str(mode))), mode, *args, **kwargs)
    if "a" in mode and instead is not file:
        copies.appending[opened] = absolute(file)
    return opened


def _open_descriptor(copies: Copies, real: Any, /, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    letters = {os.O_EXCL: "x", os.O_TRUNC: "w", os.O_APPEND: "a"}
    mode = "".join(letter for flag, letter in letters.items() if flags & flag) or "+"
    use = _use_of(mode) if flags & (os.O_WRONLY | os.O_RDWR) else "read"
    return real(_redirected(copies, path, use, kwargs.get("dir_fd")), flags, *args, **kwargs)


def _is_a_folder(path: Any) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _require_empty(copies: Copies, path: Any, folder_fd: int | None) -> None:
    if _list_folder(copies, os.listdir, absolute(path, folder_fd)):
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)


def _removing(folders: bool) -> Handler:
    """A function that removes only folders, or only files, fails on the other kind and leaves it as it is."""

    def handle(copies: Copies, real: Any, /, path: Any, *args: Any, **kwargs: Any) -> Any:
        folder_fd = kwargs.get("dir_fd")
        present = _redirected(copies, absolute(path, folder_fd, follow_link=False), "read", on_links=True)
        use: Use = "replace" if _is_a_folder(present) == folders else "read"
        return real(_redirected(copies, path, use, folder_fd, on_links=True), *args, **kwargs)

    return handle


def _rename(copies: Copies, real: Any, /, src: Any, dst: Any, **folders: Any) -> None:
    source = _redirected(copies, src, "update", folders.get("src_dir_fd"), on_links=True)
    present = _redirected(copies, dst, "read", folders.get("dst_dir_fd"), on_links=True)
    if not os.path.lexists(source):
        return real(source, present, **folders)  # which fails, and says why
    if os.path.lexists(present) and present != source:
        if _is_a_folder(present) != _is_a_folder(source):
            number = errno.EISDIR if _is_a_folder(present) else errno.ENOTDIR
            raise OSError(number, os.strerror(number), src, None, dst)
        if _is_a_folder(present):
            _require_empty(copies, dst, folders.get("dst_dir_fd"))
    target = _redirected(copies, dst, "replace", folders.get("dst_dir_fd"), on_links=True)
    try:
        real(source, target, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV:  # the copies may be on another disk
            raise
        if os.path.isdir(target):
            os.rmdir(target)
        shutil.move(source, target)
    return None


def _remove_folder(copies: Copies, real: Any, /, path: Any, **kwargs: Any) -> None:
    _require_empty(copies, path, kwargs.get("dir_fd"))
    _removing(folders=True)(copies, real, path, **kwargs)


class _Entries:
    """What `os.scandir` returns: an iterator that is also a context manager."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def close(self, *error: object) -> None:
        """The folder has been read to its end already."""

    __exit__ = close


def _list_folder(copies: Copies, real: Any, /, path: Any = ".") -> Any:
    entries = real(listed := _redirected(copies, path, "read"))
    if not copies.copied or isinstance(path, int):
        return entries
    folder = absolute(path or ".")

    def path_of(entry: Any) -> str:
        return os.path.join(folder, os.fsdecode(getattr(entry, "name", entry)))

    left = [entry for entry in entries if not copies.is_deleted(path_of(entry))]
    if listed is path and os.path.isdir(copy := copies.copy_of(folder)):
        copied = real(os.fsencode(copy) if isinstance(path, bytes) else copy)
        left += [entry for entry in copied if copies.is_only_a_copy(path_of(entry))]
    return left if isinstance(entries, list) else _Entries(left)


def native(writer: Writer) -> Handler:
    """It gets the old content too, since it may fail before it has written anything."""
    reading, writing = (_on_path(use, writer.position, writer.keyword) for use in ("read", "update"))

    def handle(copies: Copies, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        mode = next(iter(args[writer.position + 1 :]), kwargs.get("mode", "r"))
        only_reads = writer.only_reads or (writer.has_a_mode and mode == "r")
        return (reading if only_reads else writing)(copies, real, *args, **kwargs)

    return handle


_on_link = functools.partial(_on_path, on_links=True)

#: By module and attribute. `pathlib`, NumPy, pandas and the rest of `shutil` go through these.
HANDLERS: dict[str, dict[str, Handler]] = {
    "builtins": {"open": _open},
    "io": {"open_code": only_looks},
    "os": {
        "open": _open_descriptor,
        **dict.fromkeys(["rename", "replace"], _rename),
        **dict.fromkeys(["remove", "unlink"], _removing(folders=False)),
        **dict.fromkeys(["truncate", "chmod", "chown", "utime", "setxattr"], _on_path("update")),
        **dict.fromkeys(["link", "symlink"], _on_link("create", 1, "dst")),
        **dict.fromkeys(["listdir", "scandir"], _list_folder),
        **dict.fromkeys(["stat", "statvfs", "access", "chdir", "listxattr", "getxattr"], only_looks),
        **dict.fromkeys(["lstat", "readlink"], _on_link("read")),
        "mkdir": _on_link("create"),
        "rmdir": _remove_folder,
    },
    "shutil": {"rmtree": _removing(folders=True)},
}
