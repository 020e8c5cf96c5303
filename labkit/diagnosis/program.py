"""Runs a script or a module as `python` would, and watches it from the moment that it has imported torch.

A script may set OMP_NUM_THREADS or CUDA_VISIBLE_DEVICES first, so nothing here imports torch before it does.
"""

from __future__ import annotations

import builtins
import dataclasses
import functools
import importlib.util
import os
import runpy
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib.machinery import SourceFileLoader
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, NamedTuple

from labkit.core.file_guard import WouldChangeFile
from labkit.core.imports import after_importing
from labkit.diagnosis.cutting import Cutter
from labkit.diagnosis.errors import CannotDiagnose, NoTorchWork
from labkit.units import listed

if TYPE_CHECKING:
    from labkit.diagnosis.instrument import Diagnosing
    from labkit.diagnosis.lanes import Lane
    from labkit.diagnosis.result import DiagnosedRun
    from labkit.recording.frames import Ownership

Deliver = Callable[["DiagnosedRun", "Sequence[Lane]"], None]  # a result, and the lanes of the whole run

_LABKIT = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Program(NamedTuple):
    name: str
    own: str  # the file or folder that is the user's, even if it is installed
    run: Callable[[], object]
    own_folders: tuple[str, ...] = ()  # if there are any, no other code is the user's

    @property
    def ownership(self) -> Ownership:
        from labkit.recording.frames import Ownership

        return Ownership((self.own, *self.own_folders), is_complete=bool(self.own_folders))


def _look_first_in(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder


def with_own_folders(program: Program, folders: Sequence[str]) -> Program:
    for folder in folders:
        if not os.path.isdir(folder):
            raise CannotDiagnose(f"--own {folder} is no folder. Name the folder that holds your own code.")
    # Python may have found a file through a link, or through the folder that the link leads to.
    paths = (resolve(folder) for folder in folders for resolve in (os.path.abspath, os.path.realpath))
    return program._replace(own_folders=tuple(os.path.join(path, "") for path in paths))


def script(path: str, arguments: Sequence[str]) -> Program:
    if not os.path.isfile(path):
        what = "is a folder" if os.path.isdir(path) else "does not exist"
        raise CannotDiagnose(f"The script {path} {what}. Give the path of a Python file, or use -m MODULE.")
    if path.endswith(".ipynb"):
        raise CannotDiagnose(
            f"{path} is a notebook. In it, run `%load_ext labkit` and put `%%diagnose` above the loop."
        )
    filename = os.path.abspath(path)
    try:
        with open(filename, "rb") as file:
            code = compile(file.read(), filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        details = "".join(traceback.format_exception_only(error)).rstrip()
        raise CannotDiagnose(f"{path} has a syntax error, so nothing was run.\n{details}") from None

    def run() -> None:
        main = sys.modules["__main__"] = ModuleType("__main__")
        loader = SourceFileLoader("__main__", filename)
        vars(main).update(__file__=filename, __cached__=None, __loader__=loader, __builtins__=builtins)
        sys.argv[:] = [path, *arguments]
        _look_first_in(os.path.dirname(os.path.realpath(filename)))
        exec(code, vars(main))

    return Program(os.path.basename(path), filename, run)


def module(name: str, arguments: Sequence[str]) -> Program:
    _look_first_in(os.getcwd())
    package = name.partition(".")[0]
    if not package.isidentifier() or (spec := importlib.util.find_spec(package)) is None:
        raise CannotDiagnose(
            f"There is no module {name!r} here or among the installed ones. For a file, leave out -m."
        )

    def run() -> None:
        sys.argv[:] = ["-m", *arguments]
        runpy.run_module(name, run_name="__main__", alter_sys=True)

    folders = [os.path.join(folder, "") for folder in spec.submodule_search_locations or ()]
    return Program(name, next(iter(folders), spec.origin or ""), run)


class _Run:
    def __init__(self, program: Program, steps: int | None, deliver: Deliver) -> None:
        self._program, self._steps, self._deliver = program, steps, deliver
        self._watching: Diagnosing | None = None
        self._result: DiagnosedRun | None = None
        self._lanes: Sequence[Lane] = ()
        self._started, self._imports, self._is_cut = time.perf_counter(), 0.0, False
        self._cutter = Cutter(self._report) if steps else None

    def _start_watching(self, outside: FrameType, _: str) -> None:
        from labkit.diagnosis.instrument import Diagnosing
        from labkit.recording.limit import Limit

        self._watching, self._imports = Diagnosing(self._program.name), time.perf_counter() - self._started
        limit = Limit(self._steps, self._cut) if self._steps else None
        self._watching.start(sys._getframe(), outside, self._program.ownership, limit, is_importing=True)

    def _finish(self, error: BaseException | None) -> None:
        watching, self._watching = self._watching, None
        if watching is not None:
            with self._cutter.files.exempt() if self._cutter else nullcontext():
                self._result = watching.finish(error, self._imports)
            assert watching.diagnosis
            self._lanes = watching.diagnosis.lanes
        if self._is_cut and self._cutter and self._result and (spared := self._cutter.files.spared):
            names = listed([os.path.basename(path) for path in spared[:5]] + ["more"] * (len(spared) > 5))
            note = f"The program changed only copies of {names}. Yours are as they were."
            self._result = dataclasses.replace(self._result, notes=(*self._result.notes, note))

    def _cut(self, error: BaseException | None = None) -> None:
        """The report is made first, since the program may never come back from cleaning up."""
        assert self._cutter
        self._is_cut = True
        try:
            self._finish(error)
        finally:
            self._cutter.start_cleaning_up()

    def _report(self) -> None:
        if self._result is not None:
            self._deliver(self._result, self._lanes)

    def run(self) -> int:
        error, process = None, os.getpid()
        try:
            with after_importing(["torch"], functools.partial(self._start_watching, sys._getframe())):
                self._program.run()
        except BaseException as raised:
            if os.getpid() != process:  # a child that the program forked
                raise
            error = raised
        has_failed = error is not None and not isinstance(error, SystemExit)
        if self._cutter and (self._is_cut or has_failed):
            was_cut = self._is_cut
            if not was_cut:
                self._cut(error)
            status = _show(error)
            self._cutter.status = 0 if was_cut and isinstance(error, WouldChangeFile) else status
            self._cutter.end()
        try:
            self._finish(error)
        finally:
            status = _show(error)
        if self._result is None and not status:
            raise NoTorchWork(self._program.name, "never imported torch")
        (self._cutter.report if self._cutter else self._report)()
        return status


def run_watched(program: Program, steps: int | None, deliver: Deliver) -> int:
    """Hands the result to `deliver`, and returns the exit status. An error is printed as Python prints it.

    With `steps`, a program that reaches that step or fails ends the process, so this does not return.
    """
    return _Run(program, steps, deliver).run()


def _show(error: BaseException | None) -> int:
    """Returns the exit status."""
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    shown = traceback.TracebackException.from_exception(error)
    hidden = (_LABKIT, "<frozen runpy", "<frozen importlib")
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith(hidden)]
    sys.stdout.flush()
    print("".join(shown.format()), end="", file=sys.stderr)
    return 130 if isinstance(error, KeyboardInterrupt) else 1
