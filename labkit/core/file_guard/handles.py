"""Files that were open before the guarded call began."""

from __future__ import annotations

import gc
import io
import logging
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any


def _is_open_for_writing(file: Any) -> bool:
    """Only a plain file on a disk counts. Dropping some bytes of a compressed one would ruin the rest."""
    with suppress(ValueError, OSError):
        raw = file.buffer if type(file) is io.TextIOWrapper else file
        raw = raw.raw if type(raw) in (io.BufferedWriter, io.BufferedRandom) else raw
        if type(raw) is io.FileIO and raw.writable() and stat.S_ISREG(os.fstat(raw.fileno()).st_mode):
            return not any(os.path.sameopenfile(raw.fileno(), console) for console in (1, 2))
    return False


def file_behind(obj: Any) -> Any:
    """The file that is open for writing, if `obj` is one or is a `csv.writer` of one."""
    if type(obj).__module__ == "_csv":
        obj = next((held.__self__ for held in gc.get_referents(obj) if hasattr(held, "__self__")), None)
    return obj if _is_open_for_writing(obj) else None


def reconnect(appending: Mapping[Any, str]) -> None:
    """A log that was opened under the guard, and is still open afterwards, goes on in its real file."""
    for file, path in list(appending.items()):
        if not file.closed and os.path.isfile(path):
            file.flush()
            with open(path, "ab") as real:
                os.dup2(real.fileno(), file.fileno(), inheritable=False)


def flush_all_files() -> None:
    for obj in gc.get_objects():
        if type(obj) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(ValueError, OSError):  # it is closed, or is a pipe with no reader
                obj.flush()


@contextmanager
def writing_to_a_copy(file: Any) -> Iterator[None]:
    """Inside, the same file object leads to a copy. Afterwards it goes on where it was."""
    file.flush()
    number = file.fileno()
    position = os.lseek(number, 0, os.SEEK_CUR)
    with open(os.dup(number), "rb" if file.readable() else "wb", buffering=0) as real:
        with tempfile.TemporaryFile() as copy:
            if file.readable():
                real.seek(0)
                shutil.copyfileobj(real, copy)
            copy.seek(position)
            os.dup2(copy.fileno(), number, inheritable=False)
        try:
            yield
        finally:
            if not file.closed:
                file.flush()
                os.dup2(real.fileno(), number, inheritable=False)
                file.seek(0, os.SEEK_END)  # which empties its buffer
                file.seek(position)


@contextmanager
def without_log_records(applies: Callable[[], bool]) -> Iterator[None]:
    """Keep records out of log files while `applies()`. Other threads' records still go there."""

    def may_pass(record: logging.LogRecord) -> bool:
        return not applies()

    with ExitStack() as undo:
        for logger in [logging.root, *list(logging.root.manager.loggerDict.values())]:
            for handler in getattr(logger, "handlers", ()):
                if isinstance(handler, logging.FileHandler):
                    handler.addFilter(may_pass)
                    undo.callback(handler.removeFilter, may_pass)
        yield
