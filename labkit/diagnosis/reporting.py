"""Puts the result together from a finished session."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from labkit.core.frames import Line
from labkit.diagnosis import source
from labkit.diagnosis.costs import Cost, share_out
from labkit.diagnosis.evidence import Peak
from labkit.diagnosis.findings import find
from labkit.diagnosis.findings.case import Case, grouped, seconds_of
from labkit.diagnosis.findings.growth import growth_in
from labkit.diagnosis.findings.lessons import lesson_on
from labkit.diagnosis.result import PHASES, DiagnosedRun, Growth, Held, LineCost, Memory, ModuleCost
from labkit.recording.seconds import Seconds
from labkit.diagnosis.stages import Stages
from labkit.recording.session import Session
from labkit.recording.stacks import NOWHERE
from labkit.recording.steps import Marker
from labkit.graphs.attribution import folded_names
from labkit.internals.dynamo import recompile_reasons
from labkit.machine import host
from labkit.memory.result import KINDS, Kind
from labkit.units import first_line, format_share, plural

MOST_ROWS = 200
SHORT_S = 0.1


def did_torch_work(session: Session) -> bool:
    """When in doubt, it did: operators can run between two inspections."""
    evidence = session.inspector.evidence
    if session.steps.leading is not Marker.LOOP or evidence.uses or session.inspector.met_another_profiler:
        return True
    return not session.inspector.saw_everything and any(source.mentions(f, "torch") for f in _files(session))


def _files(session: Session) -> list[str]:
    """The user's files that ran. Those that ran the costliest lines come first."""
    counts = Counter(sample.place for sample in session.samples.kept)
    places = [
        *(place for place, _ in counts.most_common()),
        *(s.place for s in session.inspector.evidence.seconds),
    ]
    return list(dict.fromkeys(line.filename for place in places for line in reversed(place.lines)))


def report(
    session: Session, name: str, error: BaseException | None, earlier_imports: float = 0
) -> DiagnosedRun:
    inspector, stages = session.inspector, Stages(session)
    evidence, markers = inspector.evidence, session.steps.series
    trains, has_model = Marker.BACKWARD in markers, session.steps.leading is not Marker.LOOP
    costs = share_out(stages.sampled(), session.workers.seconds, evidence, trains, has_model)
    files, step_seconds = (
        _files(session),
        stages.step_seconds() if stages.counted or not stages.series else None,
    )
    growth = growth_in(inspector.holdings, files, {line for s in evidence.seconds for line in s.place.lines})
    case = Case(
        costs,
        files,
        trains=trains,
        has_model=has_model,
        on_gpu=evidence.peak.device != "cpu",
        step_seconds=stages.step_seconds(),
        threads=session.threads,
        anomaly_mode=session.anomaly_mode,
        recompile_reasons=recompile_reasons()[session.recompiles_before :],
        unused_gradients=inspector.unused_gradients if Marker.OPTIMIZER in markers else {},
        calls_without_gradients=session.calls_without_gradients,
        dense_tables=inspector.dense_tables,
    )
    series = stages.series if stages.counted else None
    return DiagnosedRun(
        name=name,
        machine=replace(host(session.device), threads=session.threads).summary,
        steps=series.count if series else None,
        step_marker=str(series.marker) if series else "",
        step_seconds=step_seconds if series else None,
        samples=len(stages.steady),
        stages=stages.listed(earlier_imports),
        phases={phase: seconds_of(cost for cost in costs if cost.phase == phase) for phase in PHASES},
        modules=_modules(costs, evidence.peak, session.stacks.names.classes),
        lines=_lines(costs, evidence.peak),
        memory=_memory(evidence.peak, growth),
        findings=find(case, growth) if case.seconds or growth else (),
        timeline=stages.timeline({cost.place: cost.phase for cost in costs if cost.phase != "backward"}),
        counts=evidence.counts,
        error=_in_words(error) if error else "",
        notes=tuple(_notes(session, stages, case)),
        disturbed=session.load.cause,
    )


def _in_words(error: BaseException) -> str:
    kind = type(error).__name__
    return f"{kind}: {first_line(error)}" if str(error).strip() else kind


def _lines(costs: list[Cost], peak: Peak) -> tuple[LineCost, ...]:
    total, live = seconds_of(costs), Counter[Line]()
    for item in peak.live:
        live[item.place.line if item.place else NOWHERE] += item.block.nbytes
    rows: list[LineCost] = []
    for line, own in grouped(costs, lambda cost: cost.line).items():
        if (seconds := seconds_of(own)) and line != NOWHERE and len(rows) < MOST_ROWS:
            forward = [cost for cost in own if cost.phase != "backward"]
            known = 2 * seconds_of(cost for cost in forward if cost.inspected) >= seconds_of(forward)
            outside = seconds_of(cost for cost in forward if not cost.operator) if known else None
            operators = sum(cost.calls for cost in own if cost.operator)
            backward = seconds_of(cost for cost in own if cost.phase == "backward")
            rows.append(
                LineCost(line.location, seconds, seconds / total, backward, outside, operators, live[line])
            )
    return tuple(rows)


def _modules(costs: list[Cost], peak: Peak, classes: dict[str, str]) -> tuple[ModuleCost, ...]:
    """Numbered modules are folded together if they are of one class, as the layers of a ModuleList are."""
    names = {*classes, *(cost.place.module for cost in costs)} - {""}
    folded = folded_names(names)
    members: dict[tuple[str, str], set[str]] = defaultdict(set)
    for name in names:
        members[re.sub(r"\.\d+$", ".*", folded[name]), classes.get(name, name)].add(name)
    keys = {
        name: key if len(group) > 1 else (name, key[1]) for key, group in members.items() for name in group
    }
    sizes, sums = Counter(keys.values()), defaultdict[tuple[str, str], Seconds[str]](Seconds)

    def add(module: str, **amounts: float) -> None:
        parts = module.split(".")
        for outer in (".".join(parts[:end]) for end in range(1, len(parts) + 1)):
            if outer in keys:
                sums[keys[outer]].add(amounts)

    for module, own in grouped(costs, lambda cost: cost.place.module).items():
        if module:
            add(module, all=seconds_of(own), backward=seconds_of(c for c in own if c.phase == "backward"))
            sums[keys[module]]["own"] += seconds_of(own)
    for item in peak.live:
        add(item.place.module if item.place else "", live=item.block.nbytes)
    total = seconds_of(costs)
    rows = [
        ModuleCost(*key, sizes[key], s["all"], s["all"] / total, s["own"], s["backward"], int(s["live"]))
        for key, s in sums.items()
        if s["all"]
    ]
    return tuple(sorted(rows, key=lambda row: (-row.seconds, row.name))[:MOST_ROWS])


def _memory(peak: Peak, growth: tuple[Growth, ...]) -> Memory:
    by_kind = dict.fromkeys(KINDS, 0)
    by_origin: Counter[tuple[Kind, Line | None, str]] = Counter()
    for block, kind, place in peak.live:
        by_kind[kind] += block.nbytes
        variable = re.match(r"(\w+)\S* \w+\[", block.name)  # "model", in "model.0.weight float32[4, 4]"
        older = f"held by {variable[1]}" if variable else "from before the step"
        by_origin[(kind, place.line, "") if place and place.lines else (kind, None, older)] += block.nbytes
    rows = [
        Held(kind, n, line and line.location, name)
        for (kind, line, name), n in by_origin.most_common(MOST_ROWS)
    ]
    return Memory(peak.device, by_kind, tuple(rows), growth)


def _notes(session: Session, stages: Stages, case: Case) -> Iterator[str]:
    inspector = session.inspector
    if session.stopped:
        yield f"The program was stopped after {plural(session.steps.count, 'step')}, as asked."
    elif session.limit is not None and session.steps.count < session.limit:
        yield f"The program ended by itself before step {session.limit:,}."
    if inspector.met_another_profiler:
        yield (
            "The program starts torch's profiler itself, and only one can run. From then on no step was "
            "inspected, so operators and memory may be missing. Switch that profiler off for the full report."
        )
    elif not inspector.evidence.seconds:
        yield "The program ended before a step could be inspected, so operators and memory are missing."
    elif not inspector.evidence.whole:
        yield (
            "A step was too long to inspect to its end, or met the compiler. Counts and memory cover a "
            "part of it."
        )
    if not stages.has_steady_state:
        yield (
            "No repeated step was found, so the times include warm-up and the cost of watching. Run five "
            "steps or more."
        )
    elif stages.only_inspected:
        yield (
            "Nearly every step was inspected, which makes small operators look slower. Run ten steps or more."
        )
    elif case.seconds < SHORT_S:
        yield f"The shares rest on {plural(len(stages.steady), 'sample')}, so they are rough. Run more steps."
    if (share := case.share(case.where(lambda cost: cost.phase == "optimizer"))) > 0.3:
        lesson = lesson_on("optimizer loop")
        cure = f"Try `fused=True` (lesson {lesson}), or larger batches."
        yield f"The optimizer takes {format_share(share)}. {cure}"
