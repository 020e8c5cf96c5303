"""Errors that a lesson causes on purpose."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from labkit.course.cells.current import running
from labkit.course.output import error_html, note, show


@contextmanager
def expect_error(kind: type[Exception] = RuntimeError, match: str = "") -> Iterator[None]:
    """Show the error that the block raises, and go on.

    Any other error, or none, fails the cell. After an edit of the lesson's code it is only reported.
    """
    is_edited = bool(running().original and running().changes)
    try:
        yield
    except kind as error:
        is_expected = re.search(match, str(error))
        if not (is_expected or is_edited):
            raise
        own = error.__traceback__  # the first entry is the `yield` above
        error.__traceback__ = own and own.tb_next
        kicker = "The error we expected" if is_expected else "With your change, the error is another one"
        show(error_html(error, kicker), f"{type(error).__name__}: {error}")
    else:
        if is_edited:
            return note(f"With your change, this raises no {kind.__name__}.", "warn")
        matching = f" matching {match!r}" if match else ""
        raise AssertionError(
            f"This cell expects a {kind.__name__}{matching}, and nothing was raised. "
            "If you have fixed the code, remove the `with expect_error` line."
        )
