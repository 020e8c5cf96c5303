"""Where a result may be saved. This needs no torch, so a command can ask before the program starts."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

_HEAD_BYTES = 2048
_SAVED = re.compile(
    r'\s*\{\s*"format":\s*\d+,\s*"kind":\s*"\w+",\s*"provenance":'
    r'|\s*\{\s*"otherData":\s*\{\s*"writer":\s*"labkit"'
    r"|\s*<!doctype html>.*?<title>labkit: ",
    re.DOTALL,
)


def _is_empty_or_saved(path: Path) -> bool:
    """Only the start is read, since the file may be a checkpoint of many gigabytes."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return not head or bool(_SAVED.match(head.decode(json.detect_encoding(head), "replace")))


def require_replaceable(path: Path) -> None:
    """Raise an OSError unless `path` is new, or holds a result or a timeline that labkit saved."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give a file name, such as {path / 'result.json'}.")
    if path.exists() and not (path.is_file() and _is_empty_or_saved(path)):
        raise FileExistsError(
            f"The result cannot be saved as {path}: that file is no result of labkit's, and would be lost. "
            "Choose another name, such as report.json."
        )
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise PermissionError(f"The result cannot be saved as {path}: you cannot write to {folder}.")
