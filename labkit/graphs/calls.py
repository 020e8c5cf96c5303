"""Calling the user's function several times, to warm a compiler up."""

import contextlib
import io
from collections.abc import Iterator

from labkit.core.call import Call
from labkit.core.repeats import Repeats, repeating


@contextlib.contextmanager
def repeating_quietly(call: Call, *others: Call) -> Iterator[Repeats]:
    """Drops what the calls print, since it would come several times."""
    with repeating(call, *others) as repeats, contextlib.redirect_stdout(io.StringIO()):
        yield repeats
