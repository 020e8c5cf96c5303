"""`side_by_side`: two diagnoses in one table."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from labkit.core.frames import Location
from labkit.core.results import Result, with_text_only_of
from labkit.diagnosis.result import PHASE_NAMES, DiagnosedRun, Finding, Phase
from labkit.machine.load import distrust
from labkit.units import format_bytes, format_seconds, format_share, text_table

BEYOND_NOISE = 1.2  # two runs of one program can differ by this much


class Row(NamedTuple):
    name: str
    before: str
    after: str
    change: str


def _exact(name: str, before: int, after: int, in_bytes: bool = False) -> Row:
    show = format_bytes if in_bytes else "{:,}".format
    change = f"{after - before:+,}{' B' * in_bytes}" if after != before else "the same"
    return Row(name, show(before), show(after), change)


def _change(before: float, after: float, error: float) -> str:
    ratio = max(before / after, after / before)
    way = "shorter" if after < before else "longer"
    if math.log(ratio) < 3 * error:
        return "too few samples to tell"
    if ratio < BEYOND_NOISE:
        return f"{abs(after / before - 1):.0%} {way}, too little to tell from noise"
    return f"about {ratio:.2g}× {way}"


def _timed(name: str, before: float | None, after: float | None, error: float = 0.0) -> Row:
    """`error` is the relative standard error of the ratio of the two times."""
    first, second = (format_seconds(seconds) if seconds else "none" for seconds in (before, after))
    return Row(name, first, second, _change(before, after, error) if before and after else "")


def _sampling_error(run: DiagnosedRun, phase: Phase) -> float:
    """The relative standard error of a phase's share. It is about a third if nine samples fell into it."""
    if run.is_trace:
        return 0.0
    share = run.shares[phase]
    return math.sqrt((1 - share) / (share * run.samples)) if share and run.samples else math.inf


@dataclass(frozen=True, repr=False)
class SideBySide(Result):
    before: DiagnosedRun
    after: DiagnosedRun

    @property
    def disturbed(self) -> str:
        return self.before.disturbed or self.after.disturbed

    @property
    def exact(self) -> list[Row]:
        """Counts and bytes, which do not depend on how busy the machine was."""
        a, b = self.before, self.after
        rows = []
        if a.counts and b.counts:
            rows.append(_exact("operators in a step", a.counts.operators, b.counts.operators))
            if a.counts.flops and b.counts.flops:
                rows.append(_exact("FLOPs in a step", a.counts.flops, b.counts.flops))
            if all(run.counts and (run.counts.allocations or not run.is_trace) for run in (a, b)):
                rows += [
                    _exact("allocations in a step", a.counts.allocations, b.counts.allocations),
                    _exact("allocated in a step", a.counts.allocated_bytes, b.counts.allocated_bytes, True),
                ]
        if a.is_trace or b.is_trace:  # which does not say what is live
            return rows
        rows.append(_exact("memory at the peak", a.memory.peak_bytes, b.memory.peak_bytes, True))
        kinds = [kind for kind, nbytes in a.memory.by_kind.items() if nbytes or b.memory.by_kind[kind]]
        rows += [
            _exact(f"of that, {kind}", a.memory.by_kind[kind], b.memory.by_kind[kind], True) for kind in kinds
        ]
        first, second = (round(sum(growth.bytes_per_step for growth in run.memory.growth)) for run in (a, b))
        return [*rows, _exact("growth in a step", first, second, True)]

    @property
    def timed(self) -> list[Row]:
        a, b = self.before, self.after
        rows = [_timed("a step", a.step_seconds, b.step_seconds)]
        for phase, name in PHASE_NAMES.items():
            before, after = (run.shares[phase] * (run.step_seconds or 0) for run in (a, b))
            error = math.hypot(_sampling_error(a, phase), _sampling_error(b, phase))
            rows += [_timed(f"of that, {name}", before, after, error)] * bool(before or after)
        if a.gpu and b.gpu:
            shares = [{"busy": gpu.busy, **gpu.idle_shares} for gpu in (a.gpu, b.gpu)]
            for key in shares[0]:
                before, after = (100 * own.get(key, 0) for own in shares)
                name = "GPU busy" if key == "busy" else f"GPU idle: {key}"
                rows.append(
                    Row(name, f"{before:.0f}%", f"{after:.0f}%", f"{round(after) - round(before):+} points")
                )
        return rows

    @property
    def findings(self) -> list[Row]:
        """Matched by their kind and their line's text, since an edit moves line numbers."""

        def stake(finding: Finding | None) -> str:
            return (
                "" if finding is None else "memory" if finding.share is None else format_share(finding.share)
            )

        a, b = (
            {(f.kind, f.location.text if f.has_line else f.call): f for f in run.findings}
            for run in (self.before, self.after)
        )
        rows = []
        for key, finding in (a | b).items():
            change = "gone" if key not in b else "new" if key not in a else "still there"
            rows.append(Row(f"{finding.place}: {finding.kind}", stake(a.get(key)), stake(b.get(key)), change))
        return rows

    @property
    def lines(self) -> list[Location]:
        """Those that the findings name, before and after."""
        found = [f.location for run in (self.before, self.after) for f in run.findings if f.has_line]
        return list({str(location): location for location in found}.values())

    def as_shown(self) -> Self:
        runs = (replace(run, error="", lanes=()) for run in (self.before, self.after))
        return type(self)(*(with_text_only_of((f.location for f in run.findings), run) for run in runs))

    @property
    def caution(self) -> str:
        machines = dict.fromkeys([self.before.machine, self.after.machine])
        where = (
            f", on different machines or settings ({' against '.join(machines)})" if len(machines) > 1 else ""
        )
        return (
            f"The times come from different runs{where}, so a small change may be noise. "
            "To settle one, race the two versions with `compare`."
        )

    @property
    def sections(self) -> dict[str, list[Row]]:
        tables = {
            "Counts and bytes (exact)": self.exact,
            "Times (different runs)": self.timed,
            "Findings": self.findings,
        }
        return {title: rows for title, rows in tables.items() if rows}

    def __repr__(self) -> str:
        tables = [
            text_table([title, "before", "after", "change"], rows) for title, rows in self.sections.items()
        ]
        head, lines = (
            f"Before: {self.before.name}. After: {self.after.name}.",
            "\n".join(map(str, self.lines)),
        )
        return "\n\n".join(filter(None, [head, distrust(self.disturbed), *tables, lines, self.caution]))


def side_by_side(before: DiagnosedRun, after: DiagnosedRun) -> SideBySide:
    """Set two results of `diagnose` side by side, such as two that `load` has read."""
    for result in (before, after):
        if not isinstance(result, DiagnosedRun):
            raise TypeError(
                f"side_by_side takes two results of diagnose, and got a {type(result).__name__}. "
                'For saved ones, write side_by_side(load("before.json"), load("after.json")).'
            )
    return SideBySide(before, after)
