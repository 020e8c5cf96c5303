"""Which choices to try, in which order and for how long, and the race that confirms the winner."""

from __future__ import annotations

import functools
import math
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace

from labkit.core import clock
from labkit.core.frames import is_labkit, is_users, locate
from labkit.core.interrupts import OutOfTime, deadline
from labkit.core.schedulers import finished_scheduler
from labkit.timing import Comparison, Speedup
from labkit.timing.statistics import FEWEST_ROUNDS
from labkit.tuning.bench import Bench
from labkit.tuning.checking import STEPS, Judge, rounds_to_tf32
from labkit.tuning.choices import AS_IT_IS, Choice
from labkit.tuning.remedies import Remedy
from labkit.tuning.result import LIKELY_GAIN, OUT_OF_TIME, Trial
from labkit.units import first_line

RACE_S, ENOUGH_ROUNDS = 2.0, 15  # a race takes the longer of the two, if the budget allows
HOPELESS = 0.9  # a remedy that is surely slower than this is left out of combinations
HOPELESS_TOGETHER = 0.75  # the same for the one trial of everything with the compiler


def _failure(error: Exception) -> str:
    """The plain step has run, so an error is the remedy's doing, and a result. One of labkit's own is not."""
    stack = list(traceback.walk_tb(error.__traceback__))
    if is_labkit(stack[-1][0].f_code.co_filename) and not isinstance(error, RuntimeError | MemoryError):
        raise error
    lines = [locate(frame.f_code.co_filename, lineno) for frame, lineno in stack if is_users(frame)]
    cause = getattr(error, "inner_exception", error)  # the compiler wraps its errors
    return f"{type(cause).__name__}: {first_line(cause)}" + (f", at {lines[-1]}" if lines else "")


class Search:
    """Climbs from the plain step. A choice that beats the best one so far takes its place."""

    def __init__(self, bench: Bench, end: float, most_error: float, report: Callable[[str], None]) -> None:
        self.bench, self.end, self.most_error, self.report = bench, end, most_error, report
        self.trials: dict[Choice, Trial] = {}
        self.best, self._budget_s = Choice(), end - clock.now()
        self.disturbed = ""  # that of the first race that was disturbed
        self.plain = bench.observe(Choice())
        self.step_s = min(self.plain.seconds)
        self.baseline = Trial((), "timed", seconds=self.step_s, speedup=Speedup(1, 1, 1))
        self._sample_s = self.step_s * sum(bench.calls_in_a_sample(self.step_s))

    def obstacle(self) -> str:
        """Why no remedy could be checked on this step, or "" if they can be."""
        again = self.judge.of(self.bench.observe(Choice()).values)
        if again.status != "agrees":
            return (
                f"Two runs of the step from the same state disagree: {again.reason}. "
                "Pass a step that takes its batch as an argument, and that returns no time or date."
            )
        return "" if again.errors else "The step gives nothing to compare. Let it return its output."

    @functools.cached_property
    def judge(self) -> Judge:
        return Judge(self.bench.start, self.plain.values, self.bench.observe(Choice(), nudged=True).values)

    @functools.cached_property
    def _steady_judge(self) -> Judge:
        plain, nudged = (self.bench.observe(Choice(), steady=True, nudged=n).values for n in (False, True))
        return Judge(self.bench.start, plain, nudged)

    @property
    def limits(self) -> dict[str, float]:
        judges = [self.judge, *filter(None, [vars(self).get("_steady_judge")])]
        return {aspect: max(judge.limits[aspect] for judge in judges) for aspect in self.judge.limits}

    @property
    def seconds_of_a_trial(self) -> float:
        """At the least: its check, its count of memory and the shortest race."""
        return (STEPS + 1) * self.step_s + 2 * FEWEST_ROUNDS * self._sample_s

    def _race_s(self, entrants: int) -> float:
        return max(clock.scaled(RACE_S), clock.scaled(ENOUGH_ROUNDS) * entrants * self._sample_s)

    def _time_left(self) -> float:
        """For trials. The rest is kept for the confirming race."""
        wanted = min(2.5 * self._race_s(2), 0.2 * self._budget_s)
        return self.end - clock.now() - max(3 * FEWEST_ROUNDS * self._sample_s, wanted)

    def run(self, remedies: list[Remedy]) -> None:
        self.baseline = replace(self.baseline, peak_bytes=self.bench.peak_bytes(Choice()))
        for slow in (False, True):
            for remedy in remedies:
                if remedy.slow_to_start == slow:
                    self._attempt(Choice((remedy,)))
            self._climb()

    def _neighbours(self) -> Iterator[Choice]:
        """The best choice with one remedy added or dropped, the most promising first."""
        timed = {c.remedies: trial.speedup for c, trial in self.trials.items() if trial.speedup}
        alone = {remedies[0]: gain for remedies, gain in timed.items() if len(remedies) == 1}
        compiles = any(remedy.slow_to_start for remedy in self.best.remedies)
        for remedy, gain in sorted(alone.items(), key=lambda entry: -entry[1].estimate):
            if remedy in self.best.remedies:  # the compiler may do its work too
                worth_a_trial = gain.verdict != "faster" or (compiles and remedy.seen_by_the_compiler)
            else:
                worth_a_trial = gain.high > HOPELESS and not remedy.only_shown
            choice = self.best.toggled(remedy)
            if worth_a_trial and choice.remedies and choice not in self.trials:
                yield choice
        # Under the compiler, remedies can pay together that gain nothing alone, such as a layout and a mode.
        choice = self.best
        for remedy, gain in sorted(alone.items(), key=lambda entry: entry[1].estimate):
            fits = remedy not in choice.remedies and not any(
                remedy.claims & r.claims for r in self.best.remedies
            )
            if (
                fits
                and remedy.seen_by_the_compiler
                and not remedy.only_shown
                and gain.high > HOPELESS_TOGETHER
            ):
                choice = choice.toggled(remedy)
        if choice not in self.trials and any(remedy.slow_to_start for remedy in choice.remedies):
            yield choice

    def _climb(self) -> None:
        while self._time_left() > self.seconds_of_a_trial and (choice := next(self._neighbours(), None)):
            self._attempt(choice)

    def _attempt(self, choice: Choice) -> None:
        """An interrupt leaves the trial as it is entered here."""
        self.trials[choice] = Trial(choice.names, "skipped", "interrupted")
        try:
            if self._time_left() < self.seconds_of_a_trial:
                raise OutOfTime
            with deadline(self._time_left()):
                trial = self._try(choice)
        except OutOfTime:
            trial = Trial(choice.names, "skipped", OUT_OF_TIME)
        except Exception as error:
            if finished_scheduler(error):  # which is no fault of this remedy's
                raise
            trial = Trial(choice.names, "failed", _failure(error))
        hints = filter(None, (remedy.hint(trial.reason) for remedy in choice.remedies))
        self.trials[choice] = replace(trial, reason=". ".join([trial.reason, *hints]).rstrip("."))

    def _try(self, choice: Choice) -> Trial:
        self.report(choice.name)
        observed = self.bench.observe(choice)
        if observed.compiles_again and not self.plain.compiles_again:
            return Trial(choice.names, "failed", "it compiles again in every step. `compiled_graph` says why")
        counts = observed.graphs_compiled, observed.graphs_replayed
        if len(choice.remedies) == 1 and (idle := choice.remedies[0].why_idle(*counts)):
            return Trial(choice.names, "failed", idle)
        step, most_error = self.bench.step, self.most_error if choice.lossy else None
        found = self.judge.of(observed.values, most_error)
        if steady := found.status != "agrees" and (step.draws or rounds_to_tf32(step)):
            found = self._steady_judge.of(self.bench.observe(choice, steady=True).values, most_error)
        checked = Trial(
            choice.names,
            "not checked" if found.status == "not checked" else "differs",
            found.reason,
            errors=found.errors,
            lossy=choice.lossy,
            without_dropout=steady and step.draws,
            without_tf32=steady and rounds_to_tf32(step),
        )
        if found.status != "agrees":
            return checked
        peak, may_win = self.bench.peak_bytes(choice), choice.may_win
        race = self._race([self.best] * may_win + [choice], self._time_left() / 4, choice.name)
        gain = race.speedup(choice.name, over=self.best.name if may_win else None)
        is_simpler = len(choice.remedies) < len(self.best.remedies) and gain.verdict == "same"
        is_better = gain.verdict == "faster" or gain.estimate > LIKELY_GAIN or is_simpler
        # The best so far may have a bad race, and to beat it then is no gain over the plain step.
        over_plain = race.speedup(choice.name)
        if may_win and is_better and (over_plain.verdict == "faster" or over_plain.estimate > 1):
            self.best = choice
        # A combination finds the compiler's work done, but in a new process it would not.
        parts = [self.trials[Choice((r,))].first_call or 0.0 for r in choice.remedies]
        first = race.seconds(choice.name) + sum(observed.seconds) - STEPS * min(observed.seconds)
        saved = race.seconds(AS_IT_IS) * (1 - 1 / over_plain.estimate)
        timed = replace(checked, status="timed", seconds=race.seconds(choice.name), peak_bytes=peak)
        first_call = max(first, *parts)
        repaid = math.ceil(max(first_call - race.seconds(AS_IT_IS), saved) / saved) if saved > 0 else None
        return replace(timed, speedup=over_plain, first_call=first_call, repaid_after=repaid)

    def _race(self, choices: list[Choice], most_s: float, label: str, length: int = 1) -> Comparison:
        entrants = list(dict.fromkeys([Choice(), *choices]))
        seconds = min(length * self._race_s(len(entrants)), most_s)
        race = self.bench.race(entrants, self.step_s, seconds, lambda: self.report(label))
        self.disturbed = self.disturbed or race.disturbed
        return race

    def confirm(self) -> Comparison | None:
        """The best of many trials is partly the luckiest. A fresh race has no such bias."""
        if not self.best.remedies:
            return None
        return self._race([self.best], 0.8 * (self.end - clock.now()), "confirming", length=2)
