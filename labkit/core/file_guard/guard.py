"""The guard itself: which threads it applies to, and for how long."""

from __future__ import annotations

import functools
import os
import subprocess  # noqa: F401  # so that it is among the modules to wrap
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from labkit.core.file_guard import calls, commands, handles
from labkit.core.file_guard.copies import Copies
from labkit.core.file_guard.patching import wrapped
from labkit.core.imports import after_importing
from labkit.internals.writers import NATIVE_WRITERS


class _Thread(threading.local):
    is_exempt = False


class FileGuard:
    """Applies to the thread that enters it, and to threads and forked workers that start later."""

    def __init__(self, new_copies: Callable[[], Copies] = Copies) -> None:
        self._new_copies = new_copies
        self.allows_commands = True  # those that are not known to change a file
        self._here, self._undo, self._is_on = _Thread(), ExitStack(), False
        self._spared: list[str] = []
        self._covered: list[Any] = []

    def __enter__(self) -> FileGuard:
        self._others = {t.ident: t for t in threading.enumerate() if t is not threading.current_thread()}
        self._copies, self._process = self._new_copies(), os.getpid()
        of_commands: dict[str, dict[str, calls.Handler]] = {
            "subprocess": {"Popen.__init__": self._start_process},
            "os": calls.HANDLERS["os"] | {"system": self._run_shell},
        }
        with ExitStack() as undo:
            undo.callback(self._drop_copies)
            undo.enter_context(self._wrapped(calls.HANDLERS | of_commands))
            undo.enter_context(handles.without_log_records(self._applies))
            undo.enter_context(after_importing(NATIVE_WRITERS, self._wrap_native_writers))
            self._undo.push(undo.pop_all())
        self._is_on = True
        return self

    def __exit__(self, *error: object) -> None:
        self._is_on = False  # a wrapper that someone has kept now only passes the call on
        self._undo.close()

    def _drop_copies(self) -> None:
        self._spared = list(self._copies.copied)
        handles.reconnect(self._copies.appending)
        self.discard()

    def discard(self) -> None:
        """Delete the copies and stay on, for a process that is about to end. A forked worker leaves them."""
        if os.getpid() == self._process:
            with self.exempt():
                self._copies.drop()

    def _applies(self) -> bool:
        other = self._others.get(threading.get_ident())
        return self._is_on and not self._here.is_exempt and not (other and other.is_alive())

    @contextmanager
    def exempt(self) -> Iterator[None]:
        """Inside, this thread works on the real files."""
        before, self._here.is_exempt = self._here.is_exempt, True
        try:
            yield
        finally:
            self._here.is_exempt = before

    def _call(self, handler: calls.Handler, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._applies():
            return real(*args, **kwargs)
        is_a_look = handler is calls.only_looks and args and type(args[0]) is str
        if is_a_look and (instead := self._copies.known_for_reading(args[0])):
            return real(instead, *args[1:], **kwargs)
        if kwargs.get("opener"):  # it chooses the path itself, and its own call of `os.open` is guarded
            return real(*args, **kwargs)
        with self.exempt():
            return handler(self._copies, real, *args, **kwargs)

    def _wrapped(self, handlers: Mapping[str, Mapping[str, calls.Handler]]) -> Any:
        return wrapped(
            {
                module: {name: functools.partial(self._call, handler) for name, handler in named.items()}
                for module, named in handlers.items()
            }
        )

    def _wrap_native_writers(self, module: str) -> None:
        handlers = {writer.attribute: calls.native(writer) for writer in NATIVE_WRITERS[module]}
        self._undo.enter_context(self._wrapped({module: handlers}))

    def _check_command(self, command: Any, folder: Any = None) -> None:
        if not self.allows_commands:
            raise commands.WouldChangeFile(
                "A command was not started: the program has been cut short, and it might change a file."
            )
        commands.refuse_changes(self._copies, command, folder)

    def _start_process(
        self, _: Copies, real: Any, /, process: Any, args: Any, *rest: Any, **options: Any
    ) -> None:
        self._check_command(args, options.get("cwd"))
        real(process, args, *rest, **options)

    def _run_shell(self, _: Copies, real: Any, /, command: Any) -> int:
        self._check_command(command)
        return real(command)

    def cover(self, obj: Any) -> bool:
        """Also guard a file that is open already. Returns whether writes to it now go to a copy."""
        if type(obj).__name__ == "memmap" and obj.flags.writeable:
            self._undo.callback(obj.setflags, write=True)
            obj.setflags(write=False)
        if (file := handles.file_behind(obj)) is None:
            return False
        if file not in self._covered:
            self._covered.append(file)
            with self.exempt():
                self._undo.enter_context(handles.writing_to_a_copy(file))
        return True

    @property
    def spared(self) -> list[str]:
        """The files and folders that would have been changed so far."""
        with self.exempt():
            return list(self._copies.copied) if self._is_on else self._spared

    def apply(self) -> None:
        """The run counts after all, so make its changes to the real files."""
        handles.flush_all_files()
        with self.exempt():
            self._copies.apply()
