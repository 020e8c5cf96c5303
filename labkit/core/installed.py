"""Which files belong to installed packages. It imports no torch, so a trial can ask at any time."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path

_LABKIT = os.path.dirname(os.path.dirname(__file__)) + os.sep
IN_SITE_PACKAGES = re.compile(r"[/\\](site|dist)-packages[/\\]")


@functools.lru_cache(maxsize=1024)
def _installed_in(folder: Path) -> frozenset[str]:
    """The names that pip has put into this folder, as `pip install --target` does outside site-packages."""
    records = (path.read_bytes().splitlines() for path in folder.glob("*.dist-info/RECORD"))
    return frozenset(os.fsdecode(re.split(b"[/,]", line)[0]) for lines in records for line in lines)


@functools.lru_cache(maxsize=4096)
def is_installed(filename: str) -> bool:
    """Whether this is an installed package, such as transformers, which the user did not write."""
    if filename.startswith(_LABKIT):
        return False
    if IN_SITE_PACKAGES.search(filename):
        return True
    path = Path(filename)
    return path.is_absolute() and any(p.name in _installed_in(p.parent) for p in (path, *path.parents))
