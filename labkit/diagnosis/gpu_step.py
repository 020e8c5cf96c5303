"""The GPU in a live run. An inspected step's trace gets the same analysis as one from a file."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from labkit.core.frames import Location
from labkit.diagnosis.evidence import Evidence
from labkit.diagnosis.gpu.account import Account
from labkit.diagnosis.gpu.findings import findings_of
from labkit.diagnosis.gpu_times import stretch_at
from labkit.diagnosis.lanes import Lane
from labkit.diagnosis.result import WORTH_TELLING, Finding
from labkit.diagnosis.traces.timeline import lanes_between
from labkit.recording.data import Inspected
from labkit.recording.sources import Sources


class GpuStep:
    def __init__(self, inspected: Inspected, evidence: Evidence, sources: Sources) -> None:
        assert inspected.trace is not None
        self._inspected, self._evidence, self._sources = inspected, evidence, sources
        self._account = Account(inspected.trace, self._locate)
        self.gpu = self._account.gpu

    def _locate(self, time_ns: int) -> Location | None:
        stretch = stretch_at(self._inspected, time_ns)
        place = self._evidence.spot_of(stretch).place if stretch else None
        return self._sources.locate(place.line) if place and place.lines else None

    def busy_in(self, step_seconds: float) -> float:
        """The GPU's share of an ordinary step. Inspecting slows the host down, and not the kernels."""
        assert self.gpu is not None
        return min(self.gpu.computing * self.gpu.traced_seconds / self._inspected.steps / step_seconds, 1)

    def findings(self, step_seconds: float) -> Iterator[Finding]:
        """Their shares are scaled down to the time that the GPU loses in a step that is not inspected."""
        assert self.gpu is not None
        scale = min((1 - self.busy_in(step_seconds)) / (1 - self.gpu.computing or 1), 1)
        for finding in findings_of(self._account):
            if (share := scale * (finding.share or 0)) >= WORTH_TELLING:
                yield replace(finding, share=share)

    def period(self, origin: float) -> tuple[float, float]:
        """When the step ran, in seconds from `origin` on the samples' clock."""
        offset = self._inspected.clock_offset - origin
        return self._account.start / 1e9 + offset, self._account.end / 1e9 + offset

    def lanes(self, origin: float) -> Iterator[Lane]:
        start = self.period(origin)[0]
        for lane in lanes_between(self._account, self._account.start, self._account.end):
            if lane.kind == "gpu":
                yield replace(lane, bars=tuple(replace(bar, start=bar.start + start) for bar in lane.bars))
