"""What the options' values may be."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    pass


def seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds, such as 3 or 0.5")


def steps(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of steps, such as 50")
    return int(text)


def port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def path(text: str) -> Path:
    return Path(text).expanduser()


def percentage(text: str) -> float:
    """Without its sign, 5 could mean 5% or five times."""
    try:
        if text.endswith("%") and 0 <= float(text[:-1]) < math.inf or float(text) == 0:
            return float(text.removesuffix("%")) / 100
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage with its sign, such as 5%")
