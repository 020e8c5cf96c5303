"""Reading a text file, and replacing a file without ever leaving half of one."""

import json
import os
import shutil
from pathlib import Path


def replace_file(path: Path, content: bytes) -> None:
    """Write `path` in one step, so that a full disk or an interrupt leaves the earlier file intact."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_text(path: Path) -> str:
    """UTF-8 or, as PowerShell's `>` writes, UTF-16, with or without a byte-order mark."""
    content = path.read_bytes()
    return content.decode(json.detect_encoding(content))
