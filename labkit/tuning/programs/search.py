"""Which of a program's edits to try together, and which to keep.

Each run costs the program's whole start-up, so an edit is tried on top of those kept so far, and again only
if its gain is unclear.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections import defaultdict
from dataclasses import replace

from labkit.core import clock
from labkit.core.interrupts import OutOfTime
from labkit.edits.patches import Patch
from labkit.timing.statistics import spread_of_repeats
from labkit.tuning.programs.bench import FEWEST_PAIRS, Bench, RunFailed, Version
from labkit.tuning.programs.evidence import Evidence
from labkit.tuning.programs.judging import Verdict
from labkit.tuning.programs.result import Hunk, ProgramTrial, Race
from labkit.tuning.programs.surveying import Candidate, Surveyed
from labkit.tuning.result import OUT_OF_TIME
from labkit.units import format_ratio, format_seconds, plural

WORTH_A_HUNK = 1.04
UNCLEAR = (0.98, 1.2)  # a gain in this range is measured a second time
MOST_RUNS = 4  # of an edit whose gain is within the machine's noise of being worth a hunk
HOPELESS = 0.85  # an edit that is slower than this is not tried again
MUCH_FASTER = 1.3  # once other edits have gained this much, one that did not pay may pay now
COMPILED_RUN = 3  # a guess at how many plain runs one with a warm compile cache is worth
LOOK_AHEAD_S = 20.0  # for which a program is run on, to see whether it ends before compiling is repaid
MUCH_MEMORY = 2**24  # bytes, and a twentieth of the peak
# Workers and an operator's threads compete for the cores. The compiler may need a layout.
PAY_TOGETHER = ({"workers", "threads"}, {"layout", "compiler"})

Group = tuple[Candidate, ...]  # edits that are kept or dropped together. Most groups have one


def clash(a: Candidate, b: Candidate) -> bool:
    pairs = itertools.product(a.edits, b.edits)
    return bool(a.traits.claims & b.traits.claims) or any(x.clashes_with(y) for x, y in pairs)


def _names(group: Group) -> tuple[str, ...]:
    return tuple(candidate.name for candidate in group)


class Search:
    def __init__(
        self, bench: Bench, surveyed: Surveyed, most_error: float | None, other_randomness: bool
    ) -> None:
        self.bench, self._most_error, self._other_randomness = bench, most_error, other_randomness
        self._menu, self._draws = surveyed.candidates, surveyed.draws
        self.referee = bench.referee(bench.plain, surveyed.evidence)
        self.kept: dict[Group, Hunk] = {}
        self.trials: list[ProgramTrial] = []
        self.runs: dict[Group, list[Evidence]] = defaultdict(list, {(): [surveyed.evidence]})
        self.verdicts: dict[Group, Verdict] = {}
        self._plain_run_s, self._halfway = bench.last_run_s, (clock.now() + bench.end) / 2
        self._left_out: dict[Group, tuple[float, float]] = {}  # its gain, and a step's time without it then

    def _together(self, groups: list[Group]) -> Group:
        return tuple(sorted(itertools.chain(*groups), key=self._menu.index))

    @property
    def best(self) -> Group:
        return self._together(list(self.kept))

    def patch(self, choice: Group) -> Patch:
        return Patch(self.bench.files, (edit for candidate in choice for edit in candidate.edits))

    def version(self, choice: Group) -> Version:
        return Version(self.bench.plain.command, self.patch(choice).sources)

    def _seconds(self, choice: Group) -> float:
        return statistics.geometric_mean(run.times.step_seconds for run in self.runs[choice])

    def _witness(self, choice: Group, label: str) -> Evidence:
        """Time is kept back for the last race. Only the compiler may take much longer than the plain run."""
        usual, compiles = self._plain_run_s, any(each.traits.compiles for each in choice)
        end = self.bench.end - (FEWEST_PAIRS + 0.5) * usual * (1 + (COMPILED_RUN if compiles else 1))
        if clock.now() + usual > end:
            raise OutOfTime
        patience = math.inf if compiles else clock.now() + 5 * usual + 30
        try:
            evidence = self.bench.witness(label, self.version(choice), min(end, patience))
        except OutOfTime:
            if patience < end:
                raise RunFailed("took several times as long as the plain one, and was stopped.") from None
            raise
        self.runs[choice].append(evidence)
        return evidence

    def _is_unclear(self, choice: Group) -> bool:
        """Whether another pair of runs could change the decision, and there is time for it."""
        gain, runs = self._seconds(self.best) / self._seconds(choice), len(self.runs[choice])
        if runs == 1 and UNCLEAR[0] < gain < UNCLEAR[1]:
            return True
        times = [[run.times.step_seconds for run in repeats] for repeats in self.runs.values()]
        error = spread_of_repeats(times) * math.sqrt(1 / runs + 1 / len(self.runs[self.best]))
        return (
            abs(math.log(gain / WORTH_A_HUNK)) < 2 * error
            and runs < MOST_RUNS
            and clock.now() < self._halfway
        )

    def _gain(self, choice: Group, label: str) -> float:
        """Over the best so far."""
        while self._is_unclear(choice):
            for each in (self.best, choice):
                self._witness(each, label)
        return self._seconds(self.best) / self._seconds(choice)

    def _check(self, group: Group, choice: Group, trial: ProgramTrial) -> ProgramTrial:
        evidence = self._witness(choice, trial.name)
        if any(each.traits.compiles for each in group) and not evidence.times.graphs_compiled:
            return replace(trial, status="failed", reason="it captured no graph")
        most_error = self._most_error if any(each.traits.lossy for each in choice) else None
        may_draw_others = any(each.traits.may_change_random_numbers for each in group)
        # Once workers draw the numbers, another count of them draws others, with no sign in this process.
        workers_draw = any(hunk.changes_random_numbers for hunk in self.kept.values())
        if may_draw_others and (workers_draw or evidence.random_state != self.referee.plain.random_state):
            verdict = self.referee.strictly(evidence, most_error)
            if verdict.status != "agrees":
                self.verdicts[choice] = Verdict("not checked")
                return replace(trial, status="other random numbers", reason=verdict.reason)
        self.verdicts[choice] = verdict = self.referee.of(evidence, most_error)
        hint = ". The model draws random numbers, which this edit may hand to other elements"
        reason = verdict.reason + hint * (self._draws and verdict.status == "differs" and not most_error)
        return replace(trial, status="timed" if verdict.status == "agrees" else verdict.status, reason=reason)

    def _saved_bytes(self, group: Group, choice: Group) -> int:
        before, after = (max(run.peak_bytes for run in self.runs[each]) for each in (self.best, choice))
        is_much = before - after > max(MUCH_MEMORY, before / 20)
        return before - after if is_much and any(each.traits.saves_memory for each in group) else 0

    def _try(self, group: Group, trial: ProgramTrial) -> ProgramTrial:
        replaced = [kept for kept in self.kept if any(clash(a, b) for a in kept for b in group)]
        choice = self._together([*(kept for kept in self.kept if kept not in replaced), group])
        trial = self._check(group, choice, trial)
        if trial.status == "other random numbers" and not self._other_randomness:
            gain = self._seconds(self.best) / self._seconds(choice)
            advice = ". Such an edit needs `--other-randomness`" * (gain > WORTH_A_HUNK)
            return replace(trial, gain=gain, reason=trial.reason + advice)
        if trial.status not in ("timed", "other random numbers"):
            return trial
        gain, saved_bytes = self._gain(choice, trial.name), self._saved_bytes(group, choice)
        if gain < (HOPELESS if saved_bytes else WORTH_A_HUNK):
            self._left_out[group] = gain, self._seconds(self.best)
            return replace(trial, gain=gain)
        if trial.status == "other random numbers":  # later edits are held against this one
            self.referee = self.bench.referee(self.version(choice), self.runs[choice][0])
        places = dict.fromkeys(edit.place for each in group for edit in each.edits)
        in_all = gain * math.prod(self.kept.pop(kept).gain for kept in replaced)
        self.kept[group] = Hunk(trial.name, tuple(places), in_all, saved_bytes, trial.status != "timed")
        return replace(trial, gain=gain)

    def _attempt(self, group: Group) -> None:
        """An interrupt leaves the trial as it is entered here."""
        trial = ProgramTrial(_names(group), "skipped", "interrupted", on_top_of=_names(self.best))
        self.trials = [*(each for each in self.trials if each.remedies != trial.remedies), trial]
        self._left_out.pop(group, None)
        if reason := self._why_not(group):
            self.trials[-1] = replace(trial, reason=reason)
            return
        try:
            self.trials[-1] = self._try(group, trial)
        except OutOfTime:
            self.trials[-1] = replace(trial, reason=OUT_OF_TIME)
        except RunFailed as failure:
            self.trials[-1] = replace(trial, status="failed", reason=f"the program {failure}".rstrip("."))

    def _why_not(self, group: Group) -> str:
        traits = group[0].traits
        if traits.lossy and self._most_error is None:
            return "needs `--lossy`"
        if group[0].obstacle:
            return group[0].obstacle
        if traits.is_a_step_further and not any(clash(group[0], kept) for kept in self.best):
            return "a smaller number was not kept"
        if sum(each.traits.saves_at_most for each in group) < (1 - 1 / WORTH_A_HUNK) * self._seconds(
            self.best
        ):
            self._left_out[group] = 1.0, self._seconds(self.best)
            return "that part of a step takes too little time"
        return ""

    def _with_what_it_needs(self, candidate: Candidate) -> Group:
        """Such as the workers that are to persist, in the number that has been kept or else the first."""
        offered = [each for each in self._menu if each.edits and not clash(each, candidate)]
        needed = [each for each in (*self.best, *offered) if candidate.traits.needs in each.traits.claims]
        return (*needed[:1], candidate) if candidate.edits else (candidate,)

    def run(self) -> None:
        for candidate in (candidate for candidate in self._menu if candidate.applies):
            group = self._with_what_it_needs(candidate)
            if candidate.traits.needs and len(group) == 1 and not candidate.obstacle:
                group = (candidate._replace(obstacle=f"there are no {candidate.traits.needs}"),)
            self._attempt(group)
        for group, (gain, seconds) in list(self._left_out.items()):
            has_rival = any(clash(a, b) for a in group for b in self.best)
            if gain > HOPELESS and seconds > MUCH_FASTER * self._seconds(self.best) and not has_rival:
                self._attempt(group)
        timed = {trial.remedies for trial in self.trials if trial.gain}
        hopeful = [
            g[0]
            for g, (gain, _) in self._left_out.items()
            if len(g) == 1 and gain > HOPELESS and _names(g) in timed
        ]
        for claims in PAY_TOGETHER:
            pairs = (pair for pair in itertools.combinations(hopeful, 2) if not clash(*pair))
            if pair := next((p for p in pairs if p[0].traits.claims | p[1].traits.claims == claims), None):
                self._attempt(pair)

    def drop_compiling_unless_repaid(self, race: Race, all_steps: int | None) -> bool:
        """`all_steps` is the program's length, if it is known. Returns whether compiling was dropped."""
        compiling = [group for group in self.kept if any(each.traits.compiles for each in group)]
        others = [group for group in self.kept if group not in compiling]
        gain = math.prod(self.kept[group].gain for group in compiling)
        if gain <= 1 or not race.extra_start:
            return False
        repaid = math.ceil(race.extra_start / (race.seconds * (gain - 1)))
        if all_steps is None:
            spare = min(LOOK_AHEAD_S, (self.bench.end - clock.now()) / 4)
            most = min(repaid, math.ceil(spare / (race.seconds * gain)))
            all_steps = self.bench.length(self.version(self._together(others)), most)
        if all_steps is None or all_steps >= repaid:
            return False
        reason = (
            f"the program ends after {plural(all_steps, 'step')}, and a gain of about {format_ratio(gain)} "
            f"needs {repaid:,} to repay {format_seconds(race.extra_start)} of start-up"
        )
        self.trials = [
            replace(trial, status="not repaid", reason=reason)
            if trial.remedies in map(_names, compiling)
            else trial
            for trial in self.trials
        ]
        self.keep_only(others)
        return True

    def keep_only(self, groups: list[Group]) -> None:
        """Fewer edits are another program, which must pass the check itself."""
        self.kept = {group: self.kept[group] for group in groups}
        if self.best and self.best not in self.verdicts:
            evidence = self.bench.witness("checking", self.version(self.best))
            self.runs[self.best].append(evidence)
            self.verdicts[self.best] = self.referee.of(
                evidence, self._most_error if any(each.traits.lossy for each in self.best) else None
            )
            if self.verdicts[self.best].status != "agrees":
                self.kept = {}
