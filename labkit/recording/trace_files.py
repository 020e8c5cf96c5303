"""The events of a trace file, and why a file cannot be read."""

from __future__ import annotations

import gzip
import json
import re
import zlib
from pathlib import Path
from typing import IO, Any

from labkit.recording.trace_events import Builder, as_text
from labkit.units import format_bytes

MOST_BYTES = 2 * 2**30  # of JSON, once it is unpacked
_GZIP, _CHUNK_BYTES = b"\x1f\x8b", 2**20
_LATEST_NS = 2**75
_BAD_GZIP = (EOFError, zlib.error, gzip.BadGzipFile)
_EXPORT = re.compile(rb'"otherData":\s*\{\s*"writer":\s*"labkit"')
_HOW_TO_RECORD = (
    'Record one with `torch.profiler.profile`, and save it with `export_chrome_trace("trace.json")`.'
)
_COPY_AGAIN = "Copy it again, or record it again and let the program finish writing it."


class UnreadableTrace(ValueError):
    """The file is damaged, is too large, or is no trace of torch's profiler."""


def _opened(path: Path) -> gzip.GzipFile | IO[bytes]:
    """The content says whether it is packed, since a browser may unpack a download and keep its name."""
    with path.open("rb") as file:
        is_packed = file.read(len(_GZIP)) == _GZIP
    return gzip.open(path) if is_packed else path.open("rb")


def what_trace(path: Path) -> str:
    """What kind of trace the file begins like, and what reads it. It is "" for any other file."""
    try:
        with _opened(path) as file:
            head = file.read(_CHUNK_BYTES).replace(b"\0", b"")  # which leaves the ASCII of UTF-16
    except _BAD_GZIP:
        return "a truncated or damaged gzip file. If it is a trace, copy it again for `labkit diagnose`"
    if _EXPORT.search(head):
        return "a timeline that labkit exported. Open it in Perfetto"
    is_trace = re.search(rb'"traceEvents"\s*:\s*\[|"ph"\s*:\s*"[A-Za-z]"', head)
    return f"a profiler's trace. Read it with `labkit diagnose {path}`" if is_trace else ""


def _content(path: Path) -> bytes:
    """A packed file is measured first and nothing of it is kept, so one that is too large takes no memory."""
    with _opened(path) as content:
        is_packed = isinstance(content, gzip.GzipFile)
        size = 0 if is_packed else path.stat().st_size
        while is_packed and size <= MOST_BYTES and (chunk := content.read(_CHUNK_BYTES)):
            size += len(chunk)
        if size > MOST_BYTES:
            raise UnreadableTrace(
                f"{path} {'unpacks to' if is_packed else 'holds'} more than {format_bytes(MOST_BYTES)}, "
                "which is the limit for a trace. Record fewer steps, as with "
                "`schedule=torch.profiler.schedule(wait=1, warmup=2, active=5, repeat=1)`, "
                "or leave out `with_stack`."
            )
        content.seek(0)
        return content.read(size)


def _parse(path: Path, builder: Builder) -> Any:
    """Each event goes to the builder as soon as it is parsed, so the whole document is never in memory."""
    add = builder.add

    def take(item: dict[str, Any]) -> Any:
        if "ph" not in item:
            return item
        if item["ph"] in ("X", "i") and "ts" in item:
            try:
                time, get = item["ts"], item.get
                # Microseconds since 1970 leave a float no digits for nanoseconds, hence the two parts.
                start = int(time) * 1000 + round(time % 1 * 1000)
                end = start + round(get("dur", 0) * 1e3)
                if abs(start) > _LATEST_NS or end > _LATEST_NS:
                    raise ValueError("no clock has such a time")
                pid = get("pid")  # the profiler from before Kineto has its category there
                add(get("cat", pid), get("name", ""), pid, get("tid"), start, end, get("args") or {})
            except (TypeError, ValueError, AttributeError, OverflowError) as error:
                raise UnreadableTrace(
                    f"{path} is damaged: the event {as_text(item.get('name')):.60} has a wrong "
                    f"value ({as_text(error):.100}). {_COPY_AGAIN}"
                ) from None
        return None

    try:
        # Kineto does not escape the control characters in a name, which `strict` would refuse.
        return json.loads(_content(path), object_hook=take, strict=False)
    except UnreadableTrace:
        raise
    except _BAD_GZIP as error:
        raise UnreadableTrace(
            f"{path} is a truncated or damaged gzip file ({error}). {_COPY_AGAIN}"
        ) from None
    except (ValueError, RecursionError) as error:
        if builder.is_empty:
            raise UnreadableTrace(
                f"{path} is empty or truncated, or is no JSON at all ({error}). If it should be a trace, "
                f"copy it again. {_HOW_TO_RECORD}"
            ) from None
        raise UnreadableTrace(f"{path} is a truncated or damaged trace ({error}). {_COPY_AGAIN}") from None


def read_events(path: Path, builder: Builder) -> dict[str, Any]:
    """Hand the file's events to `builder`, and return what the file says besides them."""
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no file {path}. Give the path of a trace that torch.profiler wrote."
        )
    document = _parse(path, builder)
    header = document if isinstance(document, dict) else {}
    if not builder.is_empty:
        return header
    if header.get("otherData") == {"writer": "labkit"}:
        raise UnreadableTrace(f"{path} is {what_trace(path)}.")
    if "traceEvents" in header:
        raise UnreadableTrace(
            f"{path} is a Chrome trace with no operator or kernel of torch's in it. Another tool wrote it, "
            f"or the profiler's schedule never became active. {_HOW_TO_RECORD}"
        )
    if header.keys() >= {"format", "kind", "result"}:
        raise UnreadableTrace(
            f"{path} is a result that labkit saved, and no trace. Use `labkit show {path}`."
        )
    raise UnreadableTrace(f"{path} is JSON, but no trace: it has no `traceEvents`. {_HOW_TO_RECORD}")
