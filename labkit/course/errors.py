"""Errors that a lesson causes on purpose."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from labkit.core.frames import is_library, locate
from labkit.course.output import show
from labkit.views.base import render


def error_html(error: BaseException, kicker: str, excuse: str = "") -> str:
    """With an `excuse`, that is what shows, and the error is folded under it."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not is_library(f.filename)]
    return render(
        "error.html",
        kicker=kicker,
        excuse=excuse,
        kind=type(error).__name__,
        message=str(error).strip(),
        lines=[locate(frame.filename, frame.lineno or 0) for frame in frames[-3:]],
        traceback="".join(traceback.format_exception(error)),
    )


@contextmanager
def expect_error(kind: type[Exception] = RuntimeError, match: str = "") -> Iterator[None]:
    """Show the error that the block raises, and go on. Any other error, or none, fails the cell."""
    try:
        yield
    except kind as error:
        if not re.search(match, str(error)):
            raise
        own = error.__traceback__  # the first entry is the `yield` above
        error.__traceback__ = own and own.tb_next
        show(error_html(error, "The error we expected"), f"{type(error).__name__}: {error}")
    else:
        matching = f" matching {match!r}" if match else ""
        raise AssertionError(
            f"This cell expects a {kind.__name__}{matching}, and nothing was raised. "
            "If you have fixed the code, remove the `with expect_error` line."
        )
