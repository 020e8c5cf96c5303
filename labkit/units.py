"""Quantities and tables as plain text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence


def three_digits(value: float) -> str:
    """Three significant digits, never in scientific notation."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.{max(0, 2 - math.floor(math.log10(abs(rounded))))}f}"


def time_unit(seconds: float) -> tuple[str, float]:
    """The unit that suits this time, and its length in seconds."""
    units = (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6))
    return next((unit for unit in units if abs(seconds) >= unit[1] * 0.9995), ("ns", 1e-9))


def format_seconds(seconds: float) -> str:
    unit, size = time_unit(seconds)
    return f"{three_digits(seconds / size)} {unit}"


def format_bytes(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= size:
            value = count / size
            return f"{value:,.0f} {unit}" if value == int(value) else f"{three_digits(value)} {unit}"
    return f"{count:,.0f} B"


def format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}×" if 0.1 <= ratio < 10 else f"{three_digits(ratio)}×"


def format_share(share: float) -> str:
    """A fraction as a percentage with two significant digits, so that a small error does not read as 0%."""
    return f"{100 * share:.2g}%" if share < 0.1 else f"{share:,.0%}"


def plural(count: int, noun: str, many: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else many or noun + 's'}"


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def first_line(error: BaseException) -> str:
    """Without a full stop, so that it fits into a sentence."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def listed(words: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def briefly(error: BaseException) -> str:
    """Its kind and its first sentence."""
    return f"{type(error).__name__}: {first_line(error).partition('. ')[0][:200]}"
