"""One class for each kind of device: `cpu`, `cuda`, `mps`, and `base` for any other accelerator."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from labkit.core.devices.base import Device
from labkit.core.devices.cpu import Cpu, Meta
from labkit.core.devices.cuda import Cuda
from labkit.core.devices.mps import Mps
from labkit.units import format_bytes

CPU = torch.device("cpu")
KINDS: dict[str, type[Device]] = {"cpu": Cpu, "meta": Meta, "cuda": Cuda, "mps": Mps}


def about(device: torch.device | str) -> Device:
    device = torch.device(device)
    return KINDS.get(device.type, Device)(device)


@functools.cache
def accelerator_kinds() -> tuple[str, ...]:
    """The kinds of accelerator that this build of torch may be able to use."""
    built_for = torch.accelerator.current_accelerator()
    return tuple(dict.fromkeys(["cuda", "mps", *([built_for.type] if built_for else [])]))


def accelerators_in_use() -> list[torch.device]:
    return [device for kind in accelerator_kinds() for device in about(kind).in_use()]


def accelerators_of(tensors: Iterable[Tensor]) -> list[torch.device]:
    return [device for device in dict.fromkeys(t.device for t in tensors) if about(device).is_accelerator]


class AllocationWatch:
    """Tells which accelerators a call used, even if none of its tensors there can be found."""

    def __init__(self) -> None:
        self._before = {device: about(device).allocations() for device in accelerators_in_use()}

    def used(self) -> list[torch.device]:
        return [d for d in accelerators_in_use() if about(d).allocations() != self._before.get(d)]


def synchronize(device: torch.device) -> None:
    """Wait until the device has finished what was queued on it."""
    about(device).synchronize()


def free_memory(device: torch.device) -> int:
    return about(device).free_memory()


def require_memory(nbytes: float, what: str, device: torch.device | str = "cpu") -> None:
    """Refuse before allocating: past a container's limit the process is killed, with no error to catch."""
    if nbytes > (free := about(device).free_memory()):
        raise MemoryError(
            f"{what} needs about {format_bytes(nbytes)}, and {device} has {format_bytes(free)} free. "
            "Choose a smaller size, or shut down other notebooks' kernels."
        )


def out_of_memory(error: BaseException | None) -> BaseException | None:
    """The error, or the one that caused it, that says that some device ran out of memory."""
    while error is not None:
        # The allocators of the CPU and of MPS raise a plain RuntimeError.
        said = any(words in str(error) for words in ("can't allocate memory", "MPS backend out of memory"))
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or said:
            return error
        error = error.__cause__
    return None
