"""A Counter whose counts are floats."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

K = TypeVar("K")


class Seconds(dict[K, float]):
    def __missing__(self, key: K) -> float:
        return 0.0

    def total(self) -> float:
        return sum(self.values())

    def add(self, other: Mapping[K, float]) -> None:
        for key, seconds in other.items():
            self[key] += seconds
