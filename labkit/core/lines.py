"""Following the user's lines as they run.

A trace function sees them without changing which operators run, as a dispatch or function mode would.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from labkit.core.frames import Line, is_users
from labkit.core.interrupts import run_interruptibly
from labkit.internals.dynamo import hide_from_dynamo, starts_compiling


def run_traced(tracer: Callable[..., Any], job: Callable[[], Any]) -> Any:
    hide_from_dynamo(tracer.__code__)
    before = sys.gettrace()  # a debugger's or a coverage tool's
    sys.settrace(tracer)
    try:
        return run_interruptibly(job)
    finally:
        sys.settrace(before)


def follow_lines(job: Callable[[], Any], on_event: Callable[[str, Line | None, Any], None]) -> Any:
    """Run `job`, and call `on_event(event, line, value)` with the line that runs from that moment on.

    The event is "line" when a line starts, "return" when a followed function returns `value`, and "call"
    when any other function starts, whose code is then the `value`. With no user code on the stack, as for
    `nn.LSTM(...)` alone, the lines of torch's own `forward` methods stand in. Imports and the compiler's own
    work are passed over.
    """
    stack: list[tuple[FrameType, bool]] = []
    passing_over = False

    def current() -> Line | None:
        return Line(stack[-1][0].f_code.co_filename, stack[-1][0].f_lineno or 0) if stack else None

    def follow(frame: FrameType, event: str, value: Any) -> Any:
        if event == "return":
            stack.pop()
        if event != "exception":
            on_event(event, current(), value)
        return follow

    def await_return(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal passing_over
        passing_over = event != "return"
        return await_return

    def enter(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal passing_over
        if passing_over:
            return None
        code = frame.f_code
        if starts_compiling(code) or code.co_name == "_find_and_load":
            passing_over = True
            return await_return
        users = is_users(frame)
        if users or (code.co_name == "forward" and not (stack and stack[-1][1])):
            stack.append((frame, users))
            return follow
        on_event("call", current(), code)
        return None

    hide_from_dynamo(follow.__code__)
    hide_from_dynamo(await_return.__code__)
    return run_traced(enter, job)
