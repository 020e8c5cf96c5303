"""`diagnose`, as a call and as a `with` block."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, overload

from labkit.core.call import Call, require_callable
from labkit.core.frames import locate
from labkit.core.interrupts import guarded
from labkit.core.settings import no_collections
from labkit.diagnosis.errors import NoTorchWork
from labkit.diagnosis.reporting import Diagnosis, did_torch_work
from labkit.diagnosis.result import DiagnosedRun
from labkit.diagnosis.traces.reporting import diagnose_traces
from labkit.recording.frames import Ownership
from labkit.recording.limit import Limit
from labkit.recording.session import Session
from labkit.units import first_line


def _in_words(error: BaseException) -> str:
    kind = type(error).__name__
    return f"{kind}: {first_line(error)}" if str(error).strip() else kind


class Diagnosing:
    """Watches the code in its `with` block. Afterwards `result` is there, even if the block failed."""

    def __init__(self, name: str = "", roots: dict[str, Any] | None = None) -> None:
        self._name, self._roots = name, roots or {}
        self._session: Session | None = None
        self._result: DiagnosedRun | None = None
        self.diagnosis: Diagnosis | None = None

    @property
    def result(self) -> DiagnosedRun:
        if self._result is None:
            raise RuntimeError("There is no result yet. Read `.result` after the `with` block has ended.")
        return self._result

    def start(
        self,
        frame: FrameType,
        outside: FrameType | None,
        ownership: Ownership,
        limit: Limit | None = None,
        is_importing: bool = False,
    ) -> None:
        """The arguments are those of `Session` and its `start`."""
        session = Session(outside, ownership, self._roots, limit)
        try:
            session.start(frame, is_importing)
        except BaseException:  # an interrupt is raised when all has been set up
            session.stop()
            raise
        self._session, self._result = session, None

    @guarded
    def finish(self, error: BaseException | None, earlier_imports: float = 0) -> DiagnosedRun:
        session, self._session = self._session, None
        assert session is not None
        session.stop()
        if isinstance(error, SystemExit) and not error.code:
            error = None
        with no_collections():
            recording = session.recording(_in_words(error) if error else "", earlier_imports)
            if error is None and not did_torch_work(recording):
                raise NoTorchWork(self._name, "ran no torch operator on this thread")
            self.diagnosis = Diagnosis(recording)
            self._result = self.diagnosis.report(self._name)
        return self._result

    def __enter__(self) -> Diagnosing:
        frame = sys._getframe(1)
        self._name = self._name or f"The block at {locate(frame.f_code.co_filename, frame.f_lineno).place}"
        self.start(frame, frame.f_back, Ownership((frame.f_code.co_filename,)))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.finish(error)


@overload
def diagnose() -> Diagnosing: ...
@overload
def diagnose(trace: str | os.PathLike[str], /, *ranks: str | os.PathLike[str]) -> DiagnosedRun: ...
@overload
def diagnose(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> DiagnosedRun: ...
def diagnose(*args: Any, **kwargs: Any) -> Diagnosing | DiagnosedRun:
    """Run `fn(*args, **kwargs)` once, side effects included, and find the lines that make it slow.

    With no arguments it watches a block: `with diagnose() as run: ...`, and then `run.result`.
    With paths it reads the traces that `torch.profiler` wrote, one for each rank.
    An error in `fn` is raised as usual. It carries the report so far, as a note and as `error.diagnosis`.
    """
    if not args and not kwargs:
        return Diagnosing()
    if not kwargs and all(isinstance(path, str | os.PathLike) for path in args):
        return diagnose_traces(map(Path, args))
    require_callable(args[0] if args else None, "diagnose")
    return _diagnose_call(Call(args[0], args[1:], kwargs), sys._getframe(1))


@guarded
def _diagnose_call(call: Call, caller: FrameType) -> DiagnosedRun:
    watching = Diagnosing(call.name, {**call.named_arguments(), "": call.fn})
    watching.start(caller, caller.f_back, Ownership((caller.f_code.co_filename,)))
    try:
        call.run()
    except BaseException as error:
        vars(error)["diagnosis"] = so_far = watching.finish(error)
        error.add_note(f"\nThe diagnosis so far, which is also this error's `.diagnosis`:\n{so_far}")
        raise
    return watching.finish(None)
