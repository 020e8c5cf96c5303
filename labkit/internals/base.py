"""What happens when a torch release moves a private name."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Unavailable(RuntimeError):
    """A feature needs something that this installation lacks."""


@contextmanager
def private(feature: str) -> Iterator[None]:
    """Wrap the lookup of private names, and never the user's code, whose errors must pass unchanged."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise Unavailable(
            f"{feature} does not work on torch {torch.__version__}, which has moved a private name "
            f"({error}). Update labkit, or install a torch release that it is tested with (2.10 to 2.14)."
        ) from error


@contextmanager
def replaced(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Inside, `owner.name` is `wrap(what it was)`."""
    with private("Watching a call"):
        original = getattr(owner, name)
    is_inherited = isinstance(owner, type) and name not in vars(owner)
    try:
        setattr(owner, name, wrap(original))
        yield
    finally:
        setattr(owner, name, original)
        if is_inherited:
            delattr(owner, name)
