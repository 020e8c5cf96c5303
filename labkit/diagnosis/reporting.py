"""The diagnosis of a recording. It reads no clock and no file, and runs nothing."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from labkit.core.frames import Line
from labkit.diagnosis.accounting import account_of
from labkit.diagnosis.costs import Cost, Program, share_out
from labkit.diagnosis.evidence import Evidence
from labkit.diagnosis.findings.case import Case, grouped, seconds_of
from labkit.diagnosis.findings.growth import growth_in
from labkit.diagnosis.findings.lessons import lesson_on
from labkit.diagnosis.findings.ranking import find
from labkit.diagnosis.gpu_step import GpuStep
from labkit.diagnosis.lanes import Lane, few_steps
from labkit.diagnosis.others import Others
from labkit.diagnosis.places import Place, Places
from labkit.diagnosis.result import PHASES, Counts, DiagnosedRun, Held, LineCost, Memory, ModuleCost
from labkit.diagnosis.sampled_lanes import Lanes
from labkit.diagnosis.stages import Stages
from labkit.diagnosis.trend import growth_of_the_process, slowdown_of
from labkit.graphs.attribution import folded_names
from labkit.memory.result import KINDS, Kind
from labkit.recording.data import Live, Marker, Operator, Recording
from labkit.recording.frames import NOWHERE
from labkit.recording.seconds import Seconds
from labkit.recording.sources import Sources
from labkit.units import format_seconds, format_share, plural

MOST_ROWS = 200
SHORT_S = 0.1

AtThePeak = list[tuple[Live, Place | None]]  # each block, with the place that allocated it


def did_torch_work(recording: Recording) -> bool:
    """When in doubt, it did: operators can run between two inspections."""
    saw_one = any(isinstance(event, Operator) for done in recording.inspections for event in done.log)
    if saw_one or recording.beats.keys() - {Marker.LOOP} or recording.met_another_profiler:
        return True
    sources = Sources(recording.sources.get)
    return not recording.profiled_everything and any(sources.mentions(f, "torch") for f in recording.sources)


class Diagnosis:
    def __init__(self, recording: Recording) -> None:
        self.recording, self._sources = recording, Sources(recording.sources.get)
        self._places = places = Places(recording.ownership, self._sources)
        self._stages = stages = Stages(recording, places)
        self._evidence = Evidence(recording.inspections, places)
        self._program = Program(
            self._sources,
            trains=Marker.BACKWARD in recording.beats,
            has_model=bool(recording.beats.keys() - {Marker.LOOP}),
            step_seconds=stages.step_seconds(),
        )
        others = Others(recording, places, stages.start, stages.end)
        self._costs = share_out(others.loops_time(stages.steady), others, self._evidence, self._program)
        self._phases = {cost.place: cost.phase for cost in self._costs if cost.phase != "backward"}
        self._lanes = Lanes(recording, places, self._sources, self._phases)
        traced = (
            GpuStep(done, self._evidence, self._sources) for done in recording.inspections if done.trace
        )
        self._gpu_step = next((step for step in traced if step.gpu), None)

    @functools.cached_property
    def lanes(self) -> list[Lane]:
        """Of the whole run. The GPU's lanes cover the inspected step alone."""
        on_gpu = self._gpu_step.lanes(self.recording.started) if self._gpu_step else ()
        return [*self._lanes.of_the_whole_run(self._stages), *on_gpu]

    def _case(self) -> Case:
        recording, program, peak = self.recording, self._program, self._evidence.peak
        busiest = (
            line.filename for place in grouped(self._costs, lambda c: c.place) for line in place.lines[::-1]
        )
        files = list(dict.fromkeys([*busiest, *recording.sources]))
        ran = {line for spot in self._evidence.seconds for line in spot.place.lines}
        return Case(
            self._costs,
            recording,
            self._sources,
            files,
            trains=program.trains,
            has_model=program.has_model,
            on_gpu=peak.device != "cpu",
            step_seconds=program.step_seconds,
            peak_bytes=peak.nbytes,
            framework=self._places.framework,
            slowdown=slowdown_of(self._stages),
            growth=growth_in(recording.holdings, self._sources, files, ran),
            process_growth=growth_of_the_process(self._stages),
        )

    def report(self, name: str) -> DiagnosedRun:
        recording, stages, costs, case = self.recording, self._stages, self._costs, self._case()
        on_gpu = self._gpu_step
        shown = on_gpu.period(recording.started) if on_gpu else self._lanes.early_steps(stages)
        counted, first = stages.counted, self._evidence.first_step
        account = account_of(costs, self._evidence, recording.machine.roofs, case.step_seconds)
        live = [
            (item, self._places(item.stack).place if item.stack else None)
            for item in self._evidence.peak.live
        ]
        tasks = grouped(costs, lambda cost: cost.place.task)
        return DiagnosedRun(
            name=name,
            machine=recording.machine.summary,
            steps=stages.beats[-1].step if counted else None,
            step_marker=str(stages.marker) if counted else "",
            step_seconds=case.step_seconds if counted else None,
            samples=len(stages.steady),
            stages=stages.listed(recording.earlier_imports, self._sources),
            phases={phase: seconds_of(cost for cost in costs if cost.phase == phase) for phase in PHASES},
            modules=_modules(costs, live, recording.module_classes),
            lines=_lines(costs, live, self._sources),
            memory=Memory(self._evidence.peak.device, *_memory(live, self._sources), case.growth),
            findings=find(case, on_gpu.findings(case.step_seconds) if on_gpu and case.step_seconds else ()),
            timeline=stages.timeline(self._phases),
            counts=Counts(*first, account.flops if account else 0) if first else None,
            error=recording.ending.error,
            notes=(*_notes(recording, stages, case, self._evidence.whole), *_gpu_notes(on_gpu, case)),
            disturbed=recording.disturbed,
            lanes=few_steps(self.lanes, shown),
            gpu=on_gpu.gpu if on_gpu else None,
            account=account,
            tasks={task: seconds_of(own) for task, own in tasks.items() if task},
        )


def _lines(costs: list[Cost], at_the_peak: AtThePeak, sources: Sources) -> tuple[LineCost, ...]:
    total, live = seconds_of(costs), Counter[Line]()
    for item, place in at_the_peak:
        live[place.line if place else NOWHERE] += item.block.nbytes
    rows: list[LineCost] = []
    for line, own in grouped(costs, lambda cost: cost.line).items():
        if (seconds := seconds_of(own)) and line != NOWHERE and len(rows) < MOST_ROWS:
            forward = [cost for cost in own if cost.phase != "backward"]
            known = 2 * seconds_of(cost for cost in forward if cost.inspected) >= seconds_of(forward)
            outside = seconds_of(cost for cost in forward if not cost.operator) if known else None
            operators = sum(cost.calls for cost in own if cost.operator)
            backward = seconds_of(cost for cost in own if cost.phase == "backward")
            rows.append(
                LineCost(
                    sources.locate(line), seconds, seconds / total, backward, outside, operators, live[line]
                )
            )
    return tuple(rows)


def _modules(costs: list[Cost], at_the_peak: AtThePeak, classes: Mapping[str, str]) -> tuple[ModuleCost, ...]:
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
    for item, place in at_the_peak:
        add(place.module if place else "", live=item.block.nbytes)
    total = seconds_of(costs)
    rows = [
        ModuleCost(*key, sizes[key], s["all"], s["all"] / total, s["own"], s["backward"], int(s["live"]))
        for key, s in sums.items()
        if s["all"]
    ]
    return tuple(sorted(rows, key=lambda row: (-row.seconds, row.name))[:MOST_ROWS])


def _memory(at_the_peak: AtThePeak, sources: Sources) -> tuple[dict[Kind, int], tuple[Held, ...]]:
    by_kind = dict.fromkeys(KINDS, 0)
    by_origin: Counter[tuple[Kind, Line | None, str]] = Counter()
    for (block, kind, _), place in at_the_peak:
        by_kind[kind] += block.nbytes
        variable = re.match(r"(\w+)\S* \w+\[", block.name)  # "model", in "model.0.weight float32[4, 4]"
        older = f"held by {variable[1]}" if variable else "from before the step"
        by_origin[(kind, place.line, "") if place and place.lines else (kind, None, older)] += block.nbytes
    rows = [
        Held(kind, n, line and sources.locate(line), name)
        for (kind, line, name), n in by_origin.most_common(MOST_ROWS)
    ]
    return by_kind, tuple(rows)


def _gpu_notes(step: GpuStep | None, case: Case) -> Iterator[str]:
    if step and case.step_seconds:
        yield (
            "The GPU's figures are from an inspected step, in which the host is slower. In the other steps "
            f"the GPU computes for about {format_share(step.busy_in(case.step_seconds))} of the time."
        )


def _notes(recording: Recording, stages: Stages, case: Case, is_whole: bool) -> Iterator[str]:
    ending, last = recording.ending, max(recording.beats, default=None)
    if ending.waited_for_training:
        yield (
            f"The program looks as if it trains, so it was let run past model call {ending.limit:,}. But no "
            "training came, so this report is about its model calls."
        )
    elif ending.was_stopped and last is not None:
        yield f"The program was stopped after {plural(recording.beats[last][-1].step, 'step')}, as asked."
    elif ending.limit is not None and (last is None or recording.beats[last][-1].step < ending.limit):
        yield f"The program ended by itself before step {ending.limit:,}."
    if case.slowdown:
        first, later = map(format_seconds, case.slowdown[:2])
        yield f"The steps get slower, from {first} in the first third to {later} in the last."
    if recording.met_another_profiler:
        yield (
            "The program starts torch's profiler itself, and only one can run. From then on no step was "
            "inspected, so operators and memory may be missing. Switch that profiler off for the full report."
        )
    elif not recording.inspections:
        yield "The program ended before a step could be inspected, so operators and memory are missing."
    elif not is_whole:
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
        cure = f"Try a fused optimizer (lesson {lesson}), or larger batches."
        yield f"The optimizer takes {format_share(share)}. {cure}"
