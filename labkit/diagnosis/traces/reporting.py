"""Puts the result together from the traces of a job's ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from labkit.core.settings import no_collections
from labkit.diagnosis.errors import CannotDiagnose
from labkit.diagnosis.gpu.account import Account
from labkit.diagnosis.gpu.findings import findings_of
from labkit.diagnosis.gpu.host import Host
from labkit.diagnosis.lanes import Lane
from labkit.diagnosis.result import PHASES, DiagnosedRun, Memory, Phase, Span
from labkit.diagnosis.traces.costs import counts_of, lines_of, operators_of
from labkit.diagnosis.traces.paths import trace_files
from labkit.diagnosis.traces.ranks import Member, collectives_of, compared, straggler_finding
from labkit.diagnosis.traces.timeline import lanes_between, lanes_of_a_few_steps
from labkit.memory.result import KINDS
from labkit.recording.trace import read_trace
from labkit.recording.trace_events import as_text
from labkit.units import plural

MOST_SPANS = 60


def diagnose_traces(
    paths: Iterable[Path], take_lanes: Callable[[Iterable[Lane]], object] | None = None
) -> DiagnosedRun:
    """One trace is in memory at a time. `take_lanes` is handed the whole lanes of each."""
    files, members, size = trace_files(paths), dict[int, Member](), None
    guessed = False
    for number, path in enumerate(files):
        with no_collections():  # they would walk millions of events, and find nothing to free
            account = Account(read_trace(path))
            trace = account.trace
            rank, size = number if trace.rank is None else trace.rank, trace.world_size
            guessed |= trace.rank is None
            if rank in members:
                raise CannotDiagnose(
                    f"{members[rank].run.name} and {path.name} are both of rank {rank}. Give one trace for "
                    "each rank. To compare two runs, diagnose each with --out, and give both results to "
                    "`labkit show`."
                )
            members[rank] = Member(rank, report(account, as_text(path.name)), collectives_of(account))
            if take_lanes:
                prefix = f"rank {rank}: " if len(files) > 1 else ""
                lanes = lanes_between(account, account.start, account.end)
                take_lanes([replace(lane, name=prefix + lane.name) for lane in lanes])
            del account, trace
    ordered = [members[rank] for rank in sorted(members)]
    return ordered[0].run if len(ordered) == 1 else _of_ranks(ordered, size, guessed)


def _of_ranks(members: Sequence[Member], size: int | None, guessed: bool) -> DiagnosedRun:
    """The report is the straggler's, since that rank sets the pace. Without one it is the first rank's."""
    shown, ranks = members[0], compared(members)
    late = replace(shown.run, ranks=ranks).straggler
    finding = straggler_finding(late, members) if late else None
    if late and finding:
        (shown,) = (member for member in members if member.rank == late.rank)
    notes = [f"All but the table of ranks is of rank {shown.rank}."]
    if guessed:
        notes.append("Not every trace names its rank, so those are numbered in the order given.")
    if size and size > len(members):
        notes.append(
            f"These are {len(members):,} of the job's {size:,} ranks. One of the others may be later still."
        )
    if not ranks[0].collectives:
        notes.append("The traces have no collective in common, so they cannot show which rank is waited for.")
    return replace(
        shown.run,
        name=f"{shown.run.name} and {plural(len(members) - 1, 'other rank')}",
        ranks=ranks,
        findings=(finding, *shown.run.findings) if finding else shown.run.findings,
        notes=(*notes, *shown.run.notes),
    )


def report(account: Account, name: str) -> DiagnosedRun:
    host, gpu, steps = account.host, account.gpu, account.host.steps
    start, end = (steps[0].start, steps[-1].end) if steps else host.extent
    marker = "ProfilerStep" if account.trace.steps else "optimizer step"
    return DiagnosedRun(
        name=name,
        machine=(gpu.name or "a GPU that the trace does not name") if gpu else "a CPU",
        steps=len(steps) or None,
        step_marker=marker if steps else "",
        step_seconds=sum(step.end - step.start for step in steps) / len(steps) / 1e9 if steps else None,
        samples=0,
        stages=(),
        phases=_phases(host, start, end),
        modules=(),
        lines=lines_of(host, start, end),
        memory=Memory("", dict.fromkeys(KINDS, 0), (), ()),
        findings=findings_of(account),
        timeline=tuple(_timeline(host)),
        counts=counts_of(host, start, end),
        notes=tuple(_notes(account)),
        gpu=gpu,
        lanes=lanes_of_a_few_steps(account),
        operators=operators_of(host, start, end),
        is_trace=True,
    )


def _phases(host: Host, start: int, end: int, steps: int = 1) -> dict[Phase, float]:
    seconds = dict.fromkeys(PHASES, 0.0)
    for left, right, phase in host.phases.during(start, end):
        seconds[phase] += (right - left) / 1e9 / steps
    return seconds


def _timeline(host: Host) -> Iterator[Span]:
    size = math.ceil(len(host.steps) / MOST_SPANS) or 1
    for first in range(0, len(host.steps), size):
        steps = host.steps[first : first + size]
        yield Span(first + 1, len(steps), _phases(host, steps[0].start, steps[-1].end, len(steps)), True)


def _notes(account: Account) -> Iterator[str]:
    host, events = account.host, account.trace.device_events
    if account.kernels:
        yield "Phases, lines and operators are the host's time. A kernel runs later than its operator."
    elif any(
        "Launch" in span.name
        for spans in account.trace.threads.values()
        for span in spans
        if span.kind == "runtime"
    ):
        yield "Kernels were launched, and the trace has none. The profiler could not record the GPU."
    if (devices := len({event.device for event in events})) > 1:
        yield f"The trace has {devices} devices. They count as one, which is busy when any of them is."
    if not host.steps:
        yield "The trace has no steps. Give the profiler a `schedule`, and call its `step()` in the loop."
    if not host.has_lines:
        yield "The trace names no line of yours. Record it with `with_stack=True`."
    elif not any(span.stack for span in host.operators):
        yield (
            "A line stands for its whole function, since the profiler records calls. That also slows Python."
        )
