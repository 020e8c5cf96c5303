"""Runs a program with and without edits, each time in a new process, and races two versions."""

from __future__ import annotations

import math
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from labkit.core import clock
from labkit.core.devices import about
from labkit.machine.load import threads_to_feed, watching_load
from labkit.timing.statistics import mean_speedup
from labkit.trials.launching import run_trial
from labkit.trials.order import Command, Task
from labkit.tuning.checking import STEPS
from labkit.tuning.programs.evidence import Evidence
from labkit.tuning.programs.judging import Referee
from labkit.tuning.programs.result import Race
from labkit.tuning.programs.scouting import Scout, Scouted
from labkit.tuning.programs.stopwatch import Stopwatch, Times, Window
from labkit.tuning.programs.witness import Witness
from labkit.units import plural

TIMED_S = 2.0  # of the plain program's steps, in each run
FEWEST_STEPS, USUAL_WARM_UP, FEWEST_TIMED, MOST_STEPS = 2 * STEPS, 6, 12, 3000
FEWEST_PAIRS, MOST_PAIRS, PRECISION = 3, 8, 0.05
RACE_S = 70.0  # after this long, a race starts no further pair of runs


class RunFailed(Exception):
    """Its message follows the program's name, as in "failed at train.py:3 with KeyError: 'x'"."""


class CannotTune(Exception):
    """Its message is a whole sentence, with the cure."""


class Version(NamedTuple):
    """A program, and the content that it has in place of some of its files'."""

    command: Command
    sources: Mapping[str, bytes] = {}


def window_for(scouted: Scouted, steps: int | None) -> Window:
    warm_up = max(STEPS, min(USUAL_WARM_UP, scouted.steps // 3))
    enough = math.ceil(clock.scaled(TIMED_S) / (scouted.diagnosis.step_seconds or math.inf))
    wanted = steps or min(warm_up + max(enough, FEWEST_TIMED), MOST_STEPS)
    return Window(scouted.marker, warm_up, min(wanted, scouted.steps))


class Bench:
    """`report` is called with what is being run, several times a second."""

    def __init__(self, command: Command, budget_s: float, report: Callable[[str], None]) -> None:
        self.plain, self.report, self.end = Version(command), report, clock.now() + budget_s
        self.files: dict[str, bytes] = {}  # the user's, as the first run that loaded each had it
        self.refusals: dict[str, None] = {}
        self.last_run_s = 0.0
        self._sizes: dict[str, float] = {}
        self._began_ns = time.time_ns()

    def _require_unchanged(self, loaded: Iterable[str]) -> None:
        for filename in dict.fromkeys([*self.files, *loaded]):
            path = Path(filename)
            if (
                filename not in self.files
                and path.exists()
                and not self._began_ns < path.stat().st_mtime_ns <= time.time_ns()
            ):
                self.files[filename] = path.read_bytes()
            if not path.exists() or self.files.get(filename) != path.read_bytes():
                raise CannotTune(
                    f"{path.name} changed while the program was being tried, so the runs cannot be compared. "
                    "Start again, and leave the file alone until that has ended."
                )

    def run(self, label: str, task: Task, version: Version, end: float = math.inf) -> Any:
        command = version.command
        self._require_unchanged([] if command.is_module else [os.path.realpath(command.target)])
        # Reading a file costs a little more once a trial has private copies, so every version has them.
        sources = {**self.files, **version.sources}
        outcome = run_trial(command, task, sources, min(end, self.end), lambda: self.report(label))
        self._require_unchanged(outcome.files)
        self.last_run_s = outcome.seconds
        if outcome.failure:
            unsaid = [refusal for refusal in outcome.refusals if refusal not in outcome.failure]
            raise RunFailed(outcome.failure + "".join(f" Before that: {refusal}" for refusal in unsaid[-1:]))
        self.refusals |= dict.fromkeys(outcome.refusals)
        return outcome.result

    def scout(self, steps: int | None) -> Scouted:
        """The first run, which sets `window`."""
        name = self.plain.command.name
        task = (
            Scout(name, steps, 0)
            if steps
            else Scout(name, USUAL_WARM_UP + FEWEST_TIMED, 1.25 * clock.scaled(TIMED_S))
        )
        if (scouted := self.run("recording", task, self.plain)) is None:
            raise CannotTune(
                f"{name} never trains: it ran no optimizer step, backward pass or model in its own process. "
                "Name the script that does, with the arguments that make it train."
            )
        if scouted.steps < FEWEST_STEPS:
            raise CannotTune(
                f"{name} ends after {plural(scouted.steps, 'step')}, one for each {scouted.marker}, and a "
                f"trial needs {FEWEST_STEPS}. Give it arguments that make it train for longer."
            )
        self._require_unchanged(scouted.files)
        self.window = window_for(scouted, steps)
        return scouted

    def _require_all_steps(self, times: Times | None) -> None:
        if (steps := times.steps if times else 0) < self.window.last:
            raise RunFailed(
                f"ended after {plural(steps, 'step')}, one for each {self.window.marker}, where the first "
                f"run took {self.window.last:,} or more."
            )

    def witness(
        self, label: str, version: Version, end: float = math.inf, is_nudged: bool = False
    ) -> Evidence:
        evidence = self.run(label, Witness(self.window, self._sizes, is_nudged), version, end)
        self._require_all_steps(evidence and evidence.times)
        return evidence

    def referee(self, version: Version, evidence: Evidence) -> Referee:
        """One that holds runs against this one. Later runs get the same made-up gradients."""
        self._require_all_steps(evidence.times)
        self._sizes = evidence.sizes
        return Referee(evidence, lambda: self.witness("the effect of rounding", version, is_nudged=True))

    def why_it_does_not_repeat(self, referee: Referee, again: Evidence, device: str) -> str:
        """Or "" if it does. Some of a GPU's kernels add in another order each time."""
        verdict = referee.of(again) if about(device).is_accelerator else referee.strictly(again)
        if verdict.status == "agrees" and again.random_state == referee.plain.random_state:
            return ""
        return (
            f"{self.plain.command.name} does not repeat: in a second run from the same seeds, "
            f"{verdict.reason or 'it draws other random numbers'}. Give a fixed seed to every generator that "
            "it makes or seeds itself, as in `np.random.default_rng(0)` or `env.reset(seed=0)`."
        )

    def length(self, version: Version, most: int) -> int | None:
        """The steps that the program takes, if it ends before step `most`. None if it is not seen to."""
        if most <= self.window.last:
            return None
        try:
            times = self.run("counting the steps", Stopwatch(self.window._replace(last=most)), version)
        except RunFailed:  # a later part may need what a trial refuses, such as an upload
            return None
        return times.steps if times.steps < most else None

    def _time(self, label: str, version: Version) -> Times:
        self._require_all_steps(times := self.run(label, Stopwatch(self.window), version))
        return times

    def race(self, other: Version, device: str) -> Race:
        """Fresh runs in pairs, with the versions going first in turns. Only the steps are watched."""
        plain, others, began = list[Times](), list[Times](), clock.now()
        with watching_load(1) as load:
            for pairs in range(1, MOST_PAIRS + 1):
                for runs, version in [(plain, self.plain), (others, other)][:: 1 if pairs % 2 else -1]:
                    runs.append(self._time(f"racing, pair {pairs}", version))
                speedup = mean_speedup(*([run.step_seconds for run in runs] for runs in (plain, others)))
                spent = clock.now() - began
                is_late = spent > clock.scaled(RACE_S) or clock.now() + 1.1 * spent / pairs > self.end
                if pairs >= FEWEST_PAIRS and (speedup.within(PRECISION) or is_late):
                    break
            load.threads = threads_to_feed(device) or max(run.threads for run in plain + others)
        before = statistics.geometric_mean(run.step_seconds for run in plain)
        extras = [
            ours.other_seconds - theirs.other_seconds for ours, theirs in zip(others, plain, strict=True)
        ]
        # A difference counts only if it has the same sign in every pair.
        extra = statistics.median(extras) if min(extras) > 0 else 0.0
        timed = self.window.warm_up + 1, self.window.last
        return Race(speedup, before, pairs, timed, extra, load.cause)
