"""`host()`: the card that describes this machine."""

from __future__ import annotations

import os
import platform
import re
from dataclasses import dataclass

import torch

from labkit.core import limits
from labkit.core.devices import about, accelerator_kinds
from labkit.core.results import Result, printable
from labkit.machine import features
from labkit.machine.features import Feature
from labkit.units import format_bytes, plural, text_table


@dataclass(frozen=True, repr=False)
class Host(Result):
    """Features are tried when first read, since the first `torch.compile` can take half a minute."""

    device: torch.device
    device_name: str
    cpu: str
    cores: int
    threads: int
    memory_bytes: int
    device_memory_bytes: int
    simd: str
    versions: dict[str, str]

    @property
    def compile(self) -> Feature:
        return features.probe_compile(self.device)

    @property
    def cpp(self) -> Feature:
        return features.probe_cpp()

    @property
    def torchscript(self) -> Feature:
        return features.probe_torchscript(self.device)

    @property
    def fusion(self) -> Feature:
        return features.probe_fusion(self.device)

    @property
    def bfloat16(self) -> Feature:
        return features.probe_bfloat16(self.device)

    @property
    def features(self) -> tuple[Feature, ...]:
        return self.compile, self.torchscript, self.fusion, self.bfloat16, self.cpp

    @property
    def summary(self) -> str:
        gpu = "" if self.device.type == "cpu" else f"{self.device_name}, "
        return (
            f"{gpu}{self.cpu}, {plural(self.threads, 'thread')}, {self.simd}, torch {self.versions['torch']}"
        )

    @property
    def unused_gpu(self) -> str:
        """If there is a GPU and the device is the CPU, why that is or how to choose the GPU."""
        if about(self.device).is_accelerator:
            return ""
        for kind in map(about, accelerator_kinds()):
            if kind.count():
                how = f"Not used. To use it, set LABKIT_DEVICE={kind.device.type} before Python starts."
                return kind.why_unusable() or how
            if why := kind.why_absent():
                return why
        return ""

    def facts(self) -> dict[str, str]:
        gpu = f" ({self.device_name}, {format_bytes(self.device_memory_bytes)})"
        return {
            "Device": str(self.device) + ("" if self.device.type == "cpu" else gpu),
            **({"GPU": unused} if (unused := self.unused_gpu) else {}),
            "CPU": f"{self.cpu}, {self.simd}",
            "Cores": f"{self.cores} usable, {plural(self.threads, 'thread')} in lessons",
            "Memory": format_bytes(self.memory_bytes),
            "Versions": ", ".join(f"{name} {version}" for name, version in self.versions.items()),
        }

    def report(self) -> str:
        rows = [*self.facts().items(), *((feature.name, feature) for feature in self.features)]
        return printable(text_table(["This machine", ""], rows))

    def __repr__(self) -> str:
        return f"{self.device}: {self.summary}, {format_bytes(self.memory_bytes)} of memory"


def _choose_device(wanted: str | torch.device | None) -> torch.device:
    present = [kind for kind in accelerator_kinds() if about(kind).count()] + ["cpu"]
    if not (asked := str(wanted or os.environ.get("LABKIT_DEVICE") or "").strip().lower()):
        # The lessons need more than other accelerators report.
        return torch.device("cuda" if "cuda" in present and not about("cuda").why_unusable() else "cpu")
    parts = re.fullmatch(r"([a-z]+)(?::(\d+))?", asked)
    if parts and parts[1] in present:
        if int(parts[2] or 0) < about(parts[1]).count():
            if why := about(device := torch.device("cpu" if parts[1] == "cpu" else asked)).why_unusable():
                raise ValueError(f"{why} Until then, choose the device cpu.")
            return device
        raise ValueError(
            f"There is no device {asked!r} on this machine. Choose {parts[1]!r} or a lower index."
        )
    why = ""
    if "cuda" in asked:
        why = f" {about('cuda').why_absent() or 'This build of torch has no CUDA support.'}"
    cure = f"Choose from {', '.join(present)}" + ("." if wanted else ", or unset LABKIT_DEVICE.")
    raise ValueError(f"There is no device {asked!r} on this machine.{why} {cure}")


def host(device: str | torch.device | None = None) -> Host:
    """Describe this machine. The device is `device`, else LABKIT_DEVICE, else CUDA's, else the CPU."""
    chosen, cpu, cores = about(_choose_device(device)), about("cpu"), limits.usable_cores()
    return Host(
        device=chosen.device,
        device_name=chosen.name(),
        cpu=cpu.name(),
        cores=cores,
        threads=min(cores, torch.get_num_threads()),
        memory_bytes=cpu.total_memory(),
        device_memory_bytes=chosen.total_memory(),
        simd=cpu.instruction_set(),
        versions={"Python": platform.python_version(), "torch": str(torch.__version__), **chosen.versions()},
    )
