"""The CPU, and the meta device, whose tensors have shapes and no data."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import torch

from labkit.core.devices.base import Device

CACHE_FOLDER = Path("/sys/devices/system/cpu/cpu0/cache")


class Cpu(Device):
    is_accelerator = False
    reports_allocations = reports_kernel_times = True
    compiler_cure = {
        "darwin": "Run `xcode-select --install` and `brew install libomp`.",
        "win32": "Install the MSVC build tools, and start from their developer prompt.",
    }.get(sys.platform, "Install g++ and the Python headers, or point CXX at a compiler.")

    def count(self) -> int:
        return 1

    def synchronize(self) -> None:
        """Nothing is queued on a CPU."""

    def bytes_in_use(self) -> int:
        return psutil.Process().memory_info().rss

    def release_cached_memory(self) -> None:
        """glibc keeps freed blocks for reuse, and a container counts them as used."""
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)

    def name(self) -> str:
        info = Path("/proc/cpuinfo")
        named = re.search(r"^model name\s*:\s*(.+)$", info.read_text(), re.M) if info.exists() else None
        return named[1].strip() if named else platform.processor() or platform.machine()

    def instruction_set(self) -> str:
        """The SIMD level that ATen's kernels dispatch to."""
        return torch.backends.cpu.get_cpu_capability()

    def caches(self) -> dict[str, int]:
        return _macos_caches() if sys.platform == "darwin" else _linux_caches()

    def matrix_library(self) -> str:
        named = re.search(r"BLAS_INFO=(\w+)", torch.__config__.show())
        libraries = {"mkl": "MKL", "open": "OpenBLAS", "accelerate": "Accelerate"}
        return libraries.get(named[1] if named else "", "BLAS")

    def product_precision(self) -> str:
        return str(getattr(getattr(torch.backends.mkldnn, "matmul", None), "fp32_precision", ""))

    def may_compile(self) -> bool:
        usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
        return shutil.which(os.environ.get("CXX", usual)) is not None


class Meta(Cpu):
    has_data = False

    def free_memory(self) -> int:
        return sys.maxsize


def _linux_caches() -> dict[str, int]:
    found = {}
    for folder in sorted(CACHE_FOLDER.glob("index*")):
        try:
            kind, level, size = ((folder / name).read_text().strip() for name in ("type", "level", "size"))
        except OSError:
            continue
        if kind != "Instruction" and (parts := re.fullmatch(r"(\d+)([KM]?)", size)):
            found[f"L{level}"] = int(parts[1]) * {"": 1, "K": 2**10, "M": 2**20}[parts[2]]
    return found


def _macos_caches() -> dict[str, int]:
    listing = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, text=True, timeout=10).stdout
    sizes = re.findall(r"^hw\.l(\d)d?cachesize: (\d+)", listing, re.MULTILINE)
    return {f"L{level}": int(size) for level, size in sizes if int(size)}
