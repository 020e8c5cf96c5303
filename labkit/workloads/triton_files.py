"""Running a file of Triton kernels: on a GPU, or in Triton's interpreter, which gives values and no times."""

from __future__ import annotations

import importlib.util
import linecache
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from labkit.machine import Feature, host
from labkit.machine.processes import run_python

_INTERPRET = """
import runpy, sys, torch
functions, calls = runpy.run_path(sys.argv[1]), torch.load(sys.argv[2])
torch.save({name: functions[name](*args) for name, args in calls.items()}, sys.argv[2])
"""


def triton_installed() -> Feature:
    if importlib.util.find_spec("triton"):
        return Feature("Triton", True)
    return Feature("Triton", False, "it is not installed", "On Linux, `pip install triton` gets it.")


def triton_on_the_gpu() -> Feature:
    name, device = "Triton on a GPU", host().device
    if not (installed := triton_installed()):
        return installed
    if device.type != "cuda":
        return Feature(name, False, "it needs a CUDA device")
    if torch.cuda.get_device_capability(device) < (8, 0):
        return Feature(name, False, "Triton supports cards from Ampere on, such as the A100, L4 and RTX 30")
    return Feature(name, True)


def interpreted(file: str | Path, calls: Mapping[str, Sequence[Tensor]]) -> dict[str, Tensor]:
    """The result of each named function. It takes a new process, since Triton chooses as it is imported."""
    with tempfile.TemporaryDirectory() as folder:
        torch.save(dict(calls), path := Path(folder) / "tensors.pt")
        run_python(_INTERPRET, env={"TRITON_INTERPRET": "1"}, args=[str(file), str(path)])
        return dict(torch.load(path))


def imported(file: str | Path) -> ModuleType:
    """The file as it is now, whatever was imported from it before."""
    module = ModuleType(Path(file).stem)
    linecache.checkcache(str(file))  # Triton reads a kernel's source
    exec(compile(Path(file).read_bytes(), str(file), "exec"), vars(module))
    return module
