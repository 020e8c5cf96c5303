"""A trial's own process. `start_up` runs in it first, and also in each interpreter that it starts."""

from __future__ import annotations

import _thread
import functools
import io
import itertools
import os
import pickle
import random
import shutil
import signal
import sys
import sysconfig
import traceback
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import psutil

from labkit.core.file_guard.patching import wrapped
from labkit.core.imports import after_importing
from labkit.core.installed import is_installed
from labkit.diagnosis import program
from labkit.diagnosis.cutting import kill_descendants
from labkit.diagnosis.errors import CannotDiagnose
from labkit.trials import sandbox
from labkit.trials.order import FOLDER_VARIABLE, Folder, Order, Outcome, Task
from labkit.units import first_line

SEED = 0
_NOT_THE_USERS = tuple(
    os.path.join(os.path.realpath(folder), "")
    for folder in (str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
)

_run: _Run | None = None


class _NoInput(io.RawIOBase):
    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> NoReturn:
        assert _run
        place = _run.place_in(traceback.extract_stack())
        _run.end(f"waits for input{place}, and a trial has no keyboard. Pass the value as an argument.")


class _Run:
    def __init__(self, folder: Folder, order: Order) -> None:
        self._folder, self._order, self._process = folder, order, os.getpid()
        self._task: Task | None = None
        self._hooks = ExitStack()

    def _is_the_users(self, filename: Any) -> bool:
        if not (isinstance(filename, str) and os.path.isfile(filename)):
            return False
        others = (*_NOT_THE_USERS, *self._order.free_folders)
        return not os.path.realpath(filename).startswith(others) and not is_installed(filename)

    def place_in(self, stack: traceback.StackSummary) -> str:
        own = [frame for frame in stack if self._is_the_users(frame.filename)]
        return f" at {os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else ""

    def _start_task(self, outside: FrameType, chosen: program.Program, _: str) -> None:
        import numpy as np
        import torch

        self._task = task = pickle.loads(self._order.task)
        np.random.seed(SEED)
        torch.manual_seed(SEED)
        task.start(outside, chosen.ownership, self.end)

    def _failure(self, error: BaseException) -> str:
        if isinstance(error, CannotDiagnose):
            return f"could not be started. {error}"
        place = self.place_in(traceback.extract_tb(error.__traceback__))
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, sandbox.Refused):
            cause = cause.__cause__ or cause.__context__
        if cause:
            return f"was stopped{place}. {cause}"
        if isinstance(error, SystemExit):
            said = error.code if isinstance(error.code, str) else _last_line(self._folder.errors)
            return f"exited{place} with an error{f': {said}' * bool(said)}."
        inner = getattr(error, "inner_exception", error)  # the compiler wraps its errors
        return f"failed{place} with {type(inner).__name__}: {first_line(inner)[:300]}."

    def main(self) -> NoReturn:
        command, failure = self._order.command, ""
        lifeline = os.dup(0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        _thread.start_new_thread(self._end_with_the_parent, (lifeline,))
        sys.stdin = io.TextIOWrapper(io.BufferedReader(_NoInput()))
        for filename, source in self._order.sources.items():
            Path(filename).write_bytes(source)  # which the guard turns into a copy
        random.seed(SEED)
        try:
            chosen = (program.module if command.is_module else program.script)(*command[:2])
            chosen = program.with_own_folders(chosen, command.own_folders)
            start = functools.partial(self._start_task, sys._getframe(), chosen)
            self._hooks.enter_context(after_importing(["torch"], start))
            self._hooks.enter_context(_stacks_end_above(sys._getframe()))
            chosen.run()
        except BaseException as error:
            if os.getpid() != self._process:  # a child that the program forked
                raise
            failure = "" if isinstance(error, SystemExit) and not error.code else self._failure(error)
        self.end(failure)

    def end(self, failure: str = "") -> NoReturn:
        """The program is not unwound, so its `finally` blocks and `atexit` functions never run."""
        status = 1
        try:
            if os.getpid() == self._process:
                result = self._task.finish() if self._task and not failure else None
                loaded = (object.__getattribute__(module, "__dict__") for module in _modules())
                files = filter(self._is_the_users, (names.get("__file__") for names in loaded))
                outcome = Outcome(result, failure, tuple(map(os.path.realpath, files)))
                self._folder.outcome.write_bytes(pickle.dumps(outcome))
                with suppress(ValueError):  # only the main thread may, and only there does the handler raise
                    signal.signal(
                        getattr(signal, "SIGCHLD", signal.SIGTERM), signal.SIG_DFL
                    )  # a DataLoader's
                kill_descendants()
            status = 0
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
        finally:
            os._exit(status)

    def _end_with_the_parent(self, lifeline: int) -> None:
        """The parent never writes to this pipe. It closes if the parent is killed."""
        os.read(lifeline, 1)
        try:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            shutil.rmtree(self._folder.path, ignore_errors=True)
        finally:
            os._exit(1)


def _stacks_end_above(outside: FrameType) -> AbstractContextManager[None]:
    """Anomaly detection formats the stack for each operator. labkit's frames would make it seem slower."""

    def walk(real: Any, frame: FrameType | None) -> Any:
        return itertools.takewhile(lambda entry: entry[0].f_back is not outside, real(frame))

    return wrapped({"traceback": {"walk_stack": walk}})


def _modules() -> list[Any]:
    """Without stand-ins, some of which import what they stand for at the slightest question."""
    return [module for module in list(sys.modules.values()) if issubclass(type(module), type(sys))]


def _last_line(path: Path) -> str:
    sys.stderr.flush()
    return "".join(path.read_text(errors="replace").strip().splitlines()[-1:])[:300].rstrip(".")


def start_up() -> None:
    global _run
    folder = Folder(Path(os.environ[FOLDER_VARIABLE]))
    order = pickle.loads(folder.order.read_bytes())
    sandbox.enter(folder, order)
    _run = _Run(folder, order)


def main() -> NoReturn:
    if _run is None:
        sys.exit("This Python did not import `sitecustomize`, so the trial has no sandbox and was not run.")
    _run.main()
