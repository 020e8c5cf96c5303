"""`tune_program` and `compare_programs`: the order of the runs, and the result that is made of them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from labkit.core import clock
from labkit.core.interrupts import OutOfTime, guarded
from labkit.diagnosis import program
from labkit.diagnosis.traces.paths import require_script
from labkit.edits.patches import Patch
from labkit.machine.load import threads_to_feed, watching_load
from labkit.recording.data import Marker
from labkit.timing.progress import advance, progress_bar
from labkit.trials.order import Command
from labkit.tuning.programs.bench import FEWEST_STEPS, Bench, CannotTune, RunFailed, Version
from labkit.tuning.programs.result import ProgramComparison, ProgramTuning, Race
from labkit.tuning.programs.scouting import Scouted
from labkit.tuning.programs.search import Search
from labkit.tuning.programs.surveying import Surveyed, Surveyor
from labkit.units import format_seconds, listed

USUAL_RUNS = 22  # for the bar, which cannot know how many there will be


@dataclass(frozen=True)
class Options:
    budget_s: float
    steps: int | None = None  # in each run. By default, about two seconds' worth
    most_error: float | None = None  # of a lossy remedy. None leaves those out
    other_randomness: bool = False
    without: Collection[str] = ()
    write: bool = False
    progress: bool = True

    def __post_init__(self) -> None:
        if self.steps is not None and self.steps < FEWEST_STEPS:
            raise ValueError(f"A trial needs {FEWEST_STEPS} steps or more, and was given {self.steps}.")


def require_program(command: Command) -> None:
    """What can be refused before any process starts."""
    if not command.is_module:
        require_script(Path(command.target))
        program.with_own_folders(program.script(command.target, ()), command.own_folders)


@contextmanager
def _bench(command: Command, options: Options, title: str) -> Iterator[Bench]:
    """A failed run of the plain program, or a budget that ends before a result, becomes `CannotTune`."""
    started = clock.now()
    with progress_bar(title, options.progress) as bar:

        def report(label: str) -> None:
            spent = clock.now() - started
            expected = min(
                options.budget_s, max(USUAL_RUNS * bench.last_run_s or options.budget_s, 1.1 * spent)
            )
            bar.set_description_str(f"{title}: {label}", refresh=False)
            advance(bar, max(spent / expected, bar.n))

        bench = Bench(command, options.budget_s, report)
        try:
            yield bench
        except RunFailed as failure:
            raise CannotTune(f"{command.name} {failure}") from None
        except OutOfTime:
            run = f"A run takes {format_seconds(bench.last_run_s)}, and it takes a dozen or more."
            raise CannotTune(
                f"The budget of {format_seconds(options.budget_s)} ran out. "
                f"{run if bench.last_run_s else f'{command.name} had not yet taken its first steps.'} "
                "Give it a larger budget, or the program a smaller data set."
            ) from None


def _refusals(bench: Bench) -> list[str]:
    return [f"The program was refused something, and went on without it. {each}" for each in bench.refusals]


class _Tuner:
    """`result` is whole at every moment, for an interrupt."""

    def __init__(self, command: Command, options: Options) -> None:
        self._options, self.result = options, ProgramTuning(command.name)
        self.search: Search | None = None

    def run(self, bench: Bench) -> None:
        options = self._options
        scouted = bench.scout(options.steps)
        self.result = replace(self.result, findings=scouted.diagnosis.findings)
        surveyor = Surveyor(bench.window, scouted.diagnosis, list(bench.files), options.without)
        surveyed: Surveyed = bench.run("the plain program", surveyor, bench.plain)
        self.result = replace(self.result, device=surveyed.device)
        self.search = search = Search(bench, surveyed, options.most_error, options.other_randomness)
        again = bench.witness("the plain program again", bench.plain)
        if obstacle := bench.why_it_does_not_repeat(search.referee, again, surveyed.device):
            raise CannotTune(obstacle)
        search.runs[()].append(again)
        with watching_load(threads_to_feed(surveyed.device) or again.times.threads) as load:
            search.run()
        self.result = replace(self.result, disturbed=load.cause)
        notes = _refusals(bench)
        if race := self._confirm(search, scouted, notes):
            self.result = replace(self.result, race=race, disturbed=race.disturbed or load.cause)
        if search.kept:
            self._choose(search, notes)
        self.result = replace(self.result, notes=tuple(notes))

    def _confirm(self, search: Search, scouted: Scouted, notes: list[str]) -> Race | None:
        """The best of many trials is partly the luckiest. Fresh runs have no such bias."""
        if not search.kept:
            return None
        race = search.bench.race(search.version(search.best), self.result.device)
        if search.drop_compiling_unless_repaid(race, scouted.steps if scouted.has_ended else None):
            return self._confirm(search, scouted, notes)
        if race.speedup.verdict != "faster":
            saving = [group for group, hunk in search.kept.items() if hunk.saved_bytes]
            search.keep_only(saving if race.speedup.verdict != "slower" else [])
        elif any(each.traits.compiles for each in search.best):
            cold = search.runs[search.best][0].times.other_seconds - search.runs[()][0].times.other_seconds
            if cold > 2 * race.extra_start:
                notes.append(
                    f"While the compiler's cache is empty, start-up takes {format_seconds(cold)} more."
                )
        return race

    def _choose(self, search: Search, notes: list[str]) -> None:
        patch, cured = search.patch(search.best), {kind for each in search.best for kind in each.traits.cures}
        hunks, race = tuple(search.kept.values()), self.result.race
        # A race that was won is the better measure of a lone edit. After any other, edits were cut.
        if len(hunks) == 1 and race and race.speedup.verdict == "faster":
            hunks = (replace(hunks[0], gain=race.speedup.estimate),)
        self.result = replace(
            self.result,
            diff=patch.diff,
            hunks=hunks,
            errors=search.verdicts[search.best].errors,
            steps_with_the_same_data=search.verdicts[search.best].steps_with_the_same_data,
            findings=tuple(finding for finding in self.result.findings if finding.kind not in cured),
        )
        if patch.folder != Path.cwd().resolve():
            notes.append(f"The diff's paths start in the folder `{patch.folder.name}`, and not in this one.")
        if self._options.write:
            notes.append(self._write(patch))

    def _write(self, patch: Patch) -> str:
        if why_not := patch.why_not_to_write():
            return f"Nothing was written, since {why_not}."
        patch.write()
        self.result = replace(self.result, was_written=True)
        return f"Wrote the edits to {listed([Path(filename).name for filename in patch.sources])}."


@guarded
def tune_program(command: Command, options: Options) -> ProgramTuning:
    """If the program cannot be tuned, the result has an `obstacle`. An interrupt keeps the trials so far."""
    require_program(command)
    tuner, started = _Tuner(command, options), clock.now()
    try:
        with _bench(command, options, "Tuning") as bench:
            tuner.run(bench)
    except CannotTune as obstacle:
        tuner.result = replace(tuner.result, obstacle=str(obstacle))
    except KeyboardInterrupt:
        tuner.result = replace(tuner.result, interrupted=True)
    trials = tuple(tuner.search.trials) if tuner.search else ()
    return replace(tuner.result, trials=trials, seconds=clock.now() - started)


@guarded
def compare_programs(old: Command, new: Command, options: Options) -> ProgramComparison:
    """Raises `CannotTune` if either cannot be run."""
    for command in (old, new):
        require_program(command)
    names = (old.name, new.name) if old.name != new.name else (old.target, new.target)
    with _bench(old, options, "Comparing") as bench:
        scouted = bench.scout(options.steps)
        device = scouted.diagnosis.memory.device.partition(",")[0]
        referee = bench.referee(bench.plain, bench.witness(names[0], bench.plain))
        unrepeatable = bench.why_it_does_not_repeat(referee, bench.witness(names[0], bench.plain), device)
        try:
            evidence = bench.witness(names[1], Version(new))
        except RunFailed as failure:
            raise CannotTune(f"{names[1]} {failure}") from None
        verdict = None if unrepeatable else referee.of(evidence)
        race = bench.race(Version(new), device)
    result = ProgramComparison(
        *names,
        device,
        race,
        None,
        unrepeatable,
        trains=scouted.marker > Marker.MODEL,
        notes=tuple(_refusals(bench)),
    )
    if verdict is None:
        return result
    if verdict.status == "not checked":
        return replace(result, reason=f"{verdict.reason[0].upper()}{verdict.reason[1:]}.")
    return replace(
        result,
        alike=verdict.status == "agrees",
        reason=verdict.reason,
        errors=verdict.errors,
        steps_with_the_same_data=verdict.steps_with_the_same_data,
    )
