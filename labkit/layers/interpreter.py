"""Watching the interpreter: which line is running, and how many bytecodes it executes."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import nn

from labkit.core.frames import Line, is_labkit
from labkit.core.lines import follow_lines, run_traced
from labkit.internals.kernels import recording_switch
from labkit.internals.profiler import MARK, named_range

MOST_BYTECODES = 500_000
MOST_STEPS = 250_000


class LineMarker:
    """Puts a mark in the profile whenever another line starts to run.

    Operators are recorded during the first `most_visits` visits of each line. After `MOST_STEPS` the lines
    are no longer followed, and the remaining operators are recorded without one.
    """

    def __init__(self, most_visits: float) -> None:
        self.most_visits = most_visits
        self.visits: Counter[Line] = Counter()
        self.lines: dict[str, Line | None] = {}

    def run(self, job: Callable[[], Any]) -> Any:
        marker, switch = named_range(), recording_switch()
        visits, lines, most = self.visits, self.lines, self.most_visits
        visits.clear()
        recording, steps = True, 0

        def on_event(event: str, line: Line | None, _: Any) -> None:
            nonlocal recording, steps
            if event == "call" or line is None:
                return
            steps += 1
            if steps > MOST_STEPS:
                sys.settrace(None)
                line = None
            elif event == "line":
                visits[line] += 1
            if recording != (line is None or visits[line] <= most):
                recording = not recording
                switch(recording)
            if recording:
                name = f"{MARK}{line}"
                lines[name] = line
                with marker(name):
                    pass

        try:
            return follow_lines(job, on_event)
        finally:
            switch(True)

    def weight(self, line: Line | None) -> float:
        """How many visits each recorded visit of the line stands for."""
        return 1.0 if line is None else max(1.0, self.visits[line] / self.most_visits)


def count_bytecodes(job: Callable[[], Any]) -> tuple[int, int]:
    """Run the call, and return the bytecodes and the Python calls in it, up to `MOST_BYTECODES`."""
    bytecodes = calls = 0

    def count(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal bytecodes, calls
        if event == "opcode":
            bytecodes += 1
            if bytecodes >= MOST_BYTECODES:
                sys.settrace(None)
        elif event == "call":
            if is_labkit(frame.f_code.co_filename):
                return None
            calls += 1
            frame.f_trace = count  # Python 3.13 sends opcodes only to a frame that has its tracer already
            frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return count

    here = sys._getframe()
    here.f_trace_opcodes = True  # Python 3.12 sends none unless some frame asked before `settrace`
    run_traced(count, job)
    return bytecodes, calls


def disassemble(fn: Any) -> str:
    """The bytecode of the function itself, or nothing if it is not written in Python."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    code = getattr(inspect.unwrap(fn.forward if isinstance(fn, nn.Module) else fn), "__code__", None)
    return dis.Bytecode(code).dis() if inspect.iscode(code) else ""
