"""`--steps`: ending a program early, so that it leaves no changed file and no process behind."""

from __future__ import annotations

import atexit
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

import psutil

from labkit.core.file_guard import FileGuard
from labkit.core.file_guard.handles import flush_all_files

CLEAN_UP_S = 10.0  # for the program's `finally` blocks and `atexit` functions together


class Cutter:
    """Guards the user's files from now on. `report` is called once, however the program ends."""

    def __init__(self, report: Callable[[], None]) -> None:
        self._report, self._process = report, os.getpid()
        self._reporting, self._has_reported = threading.Lock(), False
        self._hooks, self.status = ExitStack(), 0
        self.files = FileGuard().__enter__()
        atexit.register(self._apply_changes)  # which runs after the functions that the program registers

    def _apply_changes(self) -> None:
        """The program has ended by itself before the limit, so it was no trial after all."""
        if os.getpid() == self._process:
            self.files.apply()
            self.files.__exit__()

    def report(self) -> None:
        with self._reporting, self.files.exempt():
            if not self._has_reported:
                self._has_reported = True
                self._report()

    def start_cleaning_up(self) -> None:
        """The program may now unwind. It is ended by force if it goes on training, or takes too long."""
        atexit.unregister(self._apply_changes)
        self.files.allows_commands = False
        timer = threading.Timer(CLEAN_UP_S, self.end_by_force)
        timer.daemon = True
        timer.start()
        if "torch" in sys.modules:
            from labkit.internals import autograd, training

            self._hooks.enter_context(training.before_module_calls(self.end_by_force))
            self._hooks.enter_context(autograd.around_backward(self.end_by_force))

    def end(self) -> NoReturn:
        """Python itself would wait for the program's threads and workers, which may never end."""
        try:
            self._hooks.close()
            self.report()
            for child in multiprocessing.active_children():
                if not child.daemon:
                    child.kill()
            atexit._run_exitfuncs()
        finally:
            self.end_by_force()

    def end_by_force(self, *_: Any) -> NoReturn:
        try:
            if os.getpid() == self._process:
                flush_all_files()
                self.report()
        finally:
            try:
                kill_descendants()
                self.files.discard()
            finally:
                os._exit(self.status)


def kill_descendants() -> None:
    """But for the one that frees shared memory after the others, and then ends by itself."""
    killed = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "resource_tracker" not in " ".join(child.cmdline()):
                child.kill()
                killed.append(child)
    psutil.wait_procs(killed, timeout=1)
