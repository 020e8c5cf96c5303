"""Which line of Python a thread was in, by the trace's own frames. No source file is read."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

from labkit.core.frames import Location
from labkit.diagnosis.gpu.track import Track
from labkit.recording.trace import HostSpan

LONG_NS = 1_000_000  # Python and the launch of a kernel take far less than this

_FRAME = re.compile(r"(.+)\((\d{1,9})\): (.*)")
_SEARCH_PATH = re.compile(r".*/(site-packages|dist-packages|lib/python[\d.]+)/")
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "PIL", "tqdm", "triton", "IPython", "ipykernel"}


class Frame(NamedTuple):
    line: Location | None = None  # the innermost outside torch and the standard library
    long_call: str = ""  # the innermost call, of any code, that took `LONG_NS` or more


def _line_in(frame: str) -> Location | None:
    """The profiler cuts the search path off a file's name, so a library is known by its first folder."""
    if not (parts := _FRAME.fullmatch(frame)):
        return None
    filename = parts[1].replace("\\", "/")
    package = _SEARCH_PATH.sub("", filename).partition("/")[0].removesuffix(".py")
    if package in _LIBRARIES or filename.startswith(("<string", "<frozen", "<eval_with_key")):
        return None
    return Location(filename, int(parts[2]), parts[3])


class Lines(dict[str, Location | None]):
    """The line that a frame such as "train.py(12): step" names, or the first such line in a stack."""

    def __missing__(self, stack: str) -> Location | None:
        line = self[stack] = next(filter(None, map(_line_in, stack.split(";"))), None)
        return line

    def track(self, frames: Iterable[HostSpan]) -> Track[Frame]:
        def enter(outer: Frame, span: HostSpan) -> Frame:
            line = self[span.name]
            if span.end - span.start >= LONG_NS:
                return Frame(line or outer.line, span.name)
            return Frame(line, outer.long_call) if line else outer

        return Track.of_nested(frames, Frame(), enter)
