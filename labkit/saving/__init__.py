"""`save` and `load`: any instrument's result as a file.

`files` is the format and its errors, `encoding` turns a result into JSON's types and back, `cells` names the
notebook cells that it cites, `destination` says which files may be replaced, and `perfetto` exports a
timeline.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from labkit.saving.files import UnreadableResult, load, save

__all__ = ["UnreadableResult", "load", "save"]


def __getattr__(name: str) -> Any:
    """Loaded on first use, since `destination` must work before torch is imported."""
    if name not in __all__:
        raise AttributeError(f"module 'labkit.saving' has no attribute {name!r}")
    return getattr(import_module("labkit.saving.files"), name)
