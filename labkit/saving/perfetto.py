"""The lanes of a whole run as a Chrome trace, which Perfetto opens."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from labkit.diagnosis.lanes import Lane
from labkit.files import replace_file
from labkit.saving.destination import require_replaceable


def _events(lanes: Iterable[Lane]) -> Iterator[dict[str, Any]]:
    for number, lane in enumerate(lanes, 1):
        track = {"pid": 1, "tid": number}
        yield {"ph": "M", "name": "thread_name", **track, "args": {"name": lane.name}}
        yield {"ph": "M", "name": "thread_sort_index", **track, "args": {"sort_index": number}}
        for bar in lane.bars:
            # Both ends are rounded, so that bars which touch do not come to overlap.
            start, end = round(bar.start * 1e9), round(bar.end * 1e9)
            times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
            yield {"ph": "X", "name": bar.label, "cat": f"labkit.{bar.activity}", **track, **times}


def save_for_perfetto(lanes: Iterable[Lane], path: str | os.PathLike[str]) -> Path:
    """One track for each lane. Like `save`, it replaces only an empty file or one that labkit wrote."""
    require_replaceable(path := Path(path).expanduser())
    events = ",\n".join(json.dumps(event, allow_nan=False) for event in _events(lanes))
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, f'{{"otherData": {{"writer": "labkit"}}, "traceEvents": [\n{events}\n]}}\n'.encode())
    return path
