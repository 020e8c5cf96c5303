"""The switches of the process that a call may flip, and guards that flip them back."""

from __future__ import annotations

import gc
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from labkit.core.devices import about, accelerator_kinds, accelerators_in_use
from labkit.core.values import identical


class Setting(NamedTuple):
    """Some state, as a way to read it and a way to write back what was read."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


SWITCHES = (
    Setting(torch.get_num_threads, torch.set_num_threads),
    Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    Setting(torch.get_default_dtype, torch.set_default_dtype),
    Setting(gc.isenabled, lambda on: gc.enable() if on else gc.disable()),
)


def random_generators() -> list[Setting]:
    """The global generators of Python, NumPy, torch and each accelerator that has been started."""
    started = [torch.device(kind) for kind in accelerator_kinds() if about(kind).started()]
    return [
        Setting(random.getstate, random.setstate),
        Setting(np.random.get_state, np.random.set_state),
        Setting(torch.get_rng_state, torch.set_rng_state),
        *(Setting(d.random_state, d.set_random_state) for d in map(about, started + accelerators_in_use())),
    ]


@contextmanager
def _preserved(settings: Iterable[Setting]) -> Iterator[None]:
    before = [(setting, setting.read()) for setting in settings]
    try:
        yield
    finally:
        for setting, value in before:
            if not identical(setting.read(), value):
                setting.write(value)


@contextmanager
def preserved_rng() -> Iterator[None]:
    with _preserved(random_generators()):
        yield


@contextmanager
def preserved_state() -> Iterator[None]:
    """Restore the `SWITCHES`, the global random generators and the warning filters."""
    with _preserved([*SWITCHES, *random_generators()]), warnings.catch_warnings():
        yield


@contextmanager
def kept(table: dict[Any, Any], /, *keys: Any) -> Iterator[None]:
    """Afterwards these keys are as they were, or absent again. For attributes, pass an object's `vars`."""
    before = {key: table[key] for key in keys if key in table}
    try:
        yield
    finally:
        for key in set(keys) - before.keys():
            table.pop(key, None)
        table.update(before)


@contextmanager
def assigned(table: dict[Any, Any], /, **values: Any) -> Iterator[None]:
    with kept(table, *values):
        table.update(values)
        yield


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(count)
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def no_collections() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
