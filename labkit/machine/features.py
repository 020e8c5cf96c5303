"""Probes that try each optional part of torch, once for each device."""

from __future__ import annotations

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.core.devices import CPU, about
from labkit.core.interrupts import guarded, run_interruptibly
from labkit.core.settings import preserved_state
from labkit.internals.base import Unavailable
from labkit.internals.compiler import has_cpp_compiler, toolchain_errors
from labkit.machine.cpp import compiler_command
from labkit.units import first_line


@dataclass(frozen=True)
class Feature:
    name: str
    works: bool
    reason: str = ""
    cure: str = ""

    def __bool__(self) -> bool:
        return self.works

    def __str__(self) -> str:
        return "yes" if self.works else f"no: {self.reason}. {self.cure}"


def _pointwise(x: Tensor) -> Tensor:
    return x * x + x


@functools.cache
@guarded
def probe_compile(device: torch.device) -> Feature:
    name, cure = "torch.compile", about(device).compiler_cure
    with preserved_state(), torch.no_grad():
        warnings.simplefilter("ignore")
        try:
            if device.type == "cpu" and not has_cpp_compiler():
                return Feature(name, False, "no C++ compiler was found", cure)
            failures = toolchain_errors()
        except Unavailable as error:
            return Feature(name, False, first_line(error))
        try:
            run_interruptibly(torch.compile(_pointwise, dynamic=False), torch.ones(64, device=device))
        except failures as error:
            return Feature(name, False, first_line(error), cure)
    return Feature(name, True)


@functools.cache
def probe_cpp() -> Feature:
    try:
        compiler_command()
    except Unavailable as error:
        return Feature("Building C++", False, str(error), "Install g++ or clang++. On Windows, use WSL.")
    return Feature("Building C++", True)


def _script() -> object:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated, which the lessons say themselves
        return torch.jit.script(_pointwise) if hasattr(torch.jit, "script") else None


@functools.cache
@guarded
def _optimized_graph(device: torch.device) -> str | RuntimeError:
    """What TorchScript makes of a pointwise chain on the device, or how it fails."""

    def optimize() -> str:
        scripted, x = _script(), torch.ones(64, device=device)
        assert callable(scripted)
        for _ in range(4):
            scripted(x)
        return str(torch.jit.last_executed_optimized_graph())

    # The last executed graph is kept for each thread, so another thread leaves the user's alone.
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(optimize).result()
        except RuntimeError as error:
            return error


@functools.cache
def probe_torchscript(device: torch.device = CPU) -> Feature:
    # With PYTORCH_JIT=0, scripting hands the function back unchanged.
    if _script() in (None, _pointwise):
        cure = "Unset PYTORCH_JIT, or use a torch release that has TorchScript."
        return Feature("TorchScript", False, "TorchScript is switched off or missing", cure)
    # On CUDA a scripted function is fused as it warms up, so it cannot run if NVRTC cannot compile.
    if isinstance(error := _optimized_graph(device), RuntimeError):
        return Feature("TorchScript", False, first_line(error), "Use torch.compile instead.")
    return Feature("TorchScript", True)


def probe_fusion(device: torch.device) -> Feature:
    name = "TorchScript fusion"
    if not (scripting := probe_torchscript(device)):
        return Feature(name, False, scripting.reason, scripting.cure)
    if "TensorExprGroup" in str(_optimized_graph(device)):
        return Feature(name, True)
    why = "this build of torch has no LLVM code generator" if device == CPU else f"{device} has no fuser"
    return Feature(name, False, why, "Use torch.compile, or a CUDA device.")


def probe_bfloat16(device: torch.device) -> Feature:
    if about(device).emulates_bfloat16():
        return Feature("bfloat16", False, "this GPU only emulates it", "Use float16.")
    try:
        torch.ones(2, device=device, dtype=torch.bfloat16)
    except (TypeError, RuntimeError) as error:
        return Feature("bfloat16", False, first_line(error), "Use float16.")
    return Feature("bfloat16", True)
