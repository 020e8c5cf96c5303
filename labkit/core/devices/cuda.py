"""NVIDIA's cards, and AMD's through ROCm, which torch also calls "cuda"."""

from __future__ import annotations

import importlib.util
import re
import shutil
import warnings
from collections.abc import Callable, Iterable

import torch

from labkit.core.devices.base import Device
from labkit.units import first_line

_CUDNN_ARITHMETIC = re.compile(r"convolution|_cudnn_rnn")
_PRODUCTS = re.compile(r"::(add|b|badd|addb)?mm$|Call CompiledFxGraph")


class Cuda(Device):
    reports_allocations = reports_kernel_times = replays_graphs = tunes_convolutions = True
    profiler_activity = "cuda"
    compiler_cure = "It needs Triton, a C compiler and a GPU that Triton supports."

    def why_absent(self) -> str:
        if not (torch.version.cuda or torch.version.hip):
            has_driver = shutil.which("nvidia-smi") is not None
            return "This build of torch has no CUDA support. Install one that has." if has_driver else ""
        try:
            torch.cuda.init()
        except RuntimeError as error:  # it names the cause, such as a driver that is too old for this build
            return f"CUDA {torch.version.cuda} does not start: {first_line(error)}."
        return ""

    def why_unusable(self) -> str:
        """Machine code (sm_80) also runs on later minor versions, and PTX (compute_80) on any later card."""
        built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
        with warnings.catch_warnings(action="ignore"):  # torch's own takes a dozen lines
            card = torch.cuda.get_device_capability(self.device)
        if not built or any(
            (int(major), int(minor)) <= card and (form == "compute" or int(major) == card[0])
            for form, major, minor in built
        ):
            return ""
        age = "an older" if card < min((int(major), int(minor)) for _, major, minor in built) else "a newer"
        return (
            f"This build of torch (CUDA {torch.version.cuda}) has no code for the {self.name()} "
            f"(sm_{card[0]}{card[1]}). To use the card, install torch for {age} CUDA from pytorch.org."
        )

    def own_seconds(self, work: Callable[[], object]) -> float:
        with torch.cuda.device(self.device):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            self.synchronize()
            start.record()
            work()
            end.record()
            end.synchronize()
        return start.elapsed_time(end) / 1e3

    def free_memory(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def total_memory(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    def set_up_libraries(self) -> None:
        """cuBLAS takes a workspace, 8 to 32 MiB, on each thread that uses it. Backward has its own thread."""
        with torch.inference_mode(False), torch.enable_grad():
            square = torch.ones(16, 16, device=self.device, requires_grad=True)
            torch.addmm(square[0], square @ square, square).sum().backward()

    def versions(self) -> dict[str, str]:
        return {"ROCm": torch.version.hip} if torch.version.hip else {"CUDA": str(torch.version.cuda)}

    def instruction_set(self) -> str:
        ((runtime, version),) = self.versions().items()
        major, minor = torch.cuda.get_device_capability(self.device)
        return f"{runtime} {version}, sm_{major}{minor}"

    def caches(self) -> dict[str, int]:
        return {"L2": torch.cuda.get_device_properties(self.device).L2_cache_size}

    def matrix_library(self) -> str:
        return "cuBLAS"

    def product_precision(self) -> str:
        return torch.backends.cuda.matmul.fp32_precision

    def has_tf32(self) -> bool:
        return torch.cuda.get_device_capability(self.device) >= (8, 0)

    def rounds_to_tf32(self, operators: Callable[[], Iterable[str]]) -> bool:
        """From Ampere on, cuDNN does so by default and matrix products on request."""
        if not self.has_tf32():
            return False
        kinds = [_CUDNN_ARITHMETIC] * (torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]
        kinds += [_PRODUCTS] * (self.product_precision() == "tf32")
        return bool(kinds) and any(kind.search(name) for name in operators() for kind in kinds)

    def emulates_bfloat16(self) -> bool:
        return not torch.cuda.is_bf16_supported(including_emulation=False)

    def may_compile(self) -> bool:
        return importlib.util.find_spec("triton") is not None
