"""A compiled C++ function, called with tensors and numbers."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from labkit.core.trees import dtype_name
from labkit.kernels import child
from labkit.kernels.trial import KernelError, try_apart
from labkit.units import plural

LIBRARY = "kernels.so"
_TYPES = {
    "b": ("int8_t", torch.int8),
    "i": ("int", torch.int32),
    "q": ("int64_t", torch.int64),
    "f": ("float", torch.float32),
    "d": ("double", torch.float64),
}
# Not in the kernel, where an instrument that puts a call's objects back would empty it before each run.
_TRIED: set[tuple[object, ...]] = set()


def _misfit(letter: str, value: Any) -> str | None:
    """What the argument must be, if it is not that."""
    dtype = _TYPES[letter.lower()][1]
    if letter.islower():
        if dtype.is_floating_point:
            return None if isinstance(value, int | float) else f"a number, and is a {type(value).__name__}"
        limits = torch.iinfo(dtype)
        fits = isinstance(value, int) and limits.min <= value <= limits.max
        return None if fits else f"an `int` of Python's that fits {limits.bits} bits, and is {value!r:.40}"
    if not isinstance(value, Tensor):
        return f"a tensor, and is a {type(value).__name__}"
    if value.dtype != dtype:
        return f"{dtype_name(dtype)}, and is {dtype_name(value.dtype)}. Pass `x.to({dtype})`"
    if not value.is_cpu:
        return f"on the CPU, and is on {value.device}. Pass `x.cpu()`"
    return None if value.is_contiguous() else "contiguous, since C++ sees no strides. Pass `x.contiguous()`"


class Kernel:
    """A pointer takes a contiguous tensor. Each new set of sizes is first tried in another process.

    That trial may take `limit_s` seconds.
    """

    def __init__(self, name: str, folder: TemporaryDirectory[str]) -> None:
        self.__name__, self.limit_s = name, 10.0
        self._folder = folder  # which is deleted with the last of its kernels
        self._path = Path(folder.name) / LIBRARY
        self._letters = try_apart(self._path, name, None, self.limit_s)
        if unknown := [n for n, letter in enumerate(self._letters, 1) if letter.lower() not in _TYPES]:
            kinds = ", ".join(text for text, _ in _TYPES.values())
            raise KernelError(
                f"Parameter {unknown[0]} of `{name}` must be one of {kinds}, or a pointer to one."
            )
        library = ctypes.CDLL(str(self._path))
        self._function: Callable[..., None] = child.function_of(library, name)
        self._use_threads = library.labkit_use_threads

    def __call__(self, *args: Any) -> None:
        # This runs for each layer of a model, so all that the checks depend on goes into one key.
        values, key = list(args), [self._folder.name, self.__name__, threads := torch.get_num_threads()]
        for n, arg in enumerate(args):
            if isinstance(arg, int):
                facts: Any = arg
            elif isinstance(arg, Tensor):
                values[n] = at = arg.data_ptr()
                facts = arg.dtype, arg.numel(), arg.is_cpu, arg.is_contiguous(), at % child.LINE
            else:
                facts = type(arg)
            key.append(facts)
        if tuple(key) not in _TRIED:
            self._check(args)
            try_apart(self._path, self.__name__, args, self.limit_s)
            _TRIED.add(tuple(key))
        self._use_threads(threads)
        self._function(*values)

    def _check(self, args: Sequence[Any]) -> None:
        if len(args) != len(self._letters):
            raise TypeError(
                f"`{self!r}` takes {plural(len(self._letters), 'argument')}, and got {len(args)}."
            )
        for n, (letter, arg) in enumerate(zip(self._letters, args, strict=True), 1):
            if must := _misfit(letter, arg):
                raise TypeError(f"Argument {n} of `{self!r}` must be {must}.")

    def __repr__(self) -> str:
        kinds = (_TYPES[letter.lower()][0] + "*" * letter.isupper() for letter in self._letters)
        return f"{self.__name__}({', '.join(kinds)})"
