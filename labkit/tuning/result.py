"""What `tune` returns."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal

from labkit.core.results import Result
from labkit.machine.load import distrust
from labkit.timing import Speedup
from labkit.tuning.checking import GRADIENTS, OUTPUTS, STEPS, WEIGHTS
from labkit.tuning.choices import AS_IT_IS
from labkit.units import format_bytes, format_seconds, format_share, listed, plural, text_table

OUT_OF_TIME = "the budget ran out"
LIKELY_GAIN = 1.05  # enough for the search to go on with, even if the interval is wide. The last race decides


@dataclass(frozen=True)
class Trial:
    """One remedy, or several together. Only one that agrees with the plain step is timed."""

    remedies: tuple[str, ...]
    status: Literal["timed", "differs", "not checked", "failed", "skipped"]
    reason: str = ""  # why it was not timed
    speedup: Speedup | None = None  # over the plain step, in the same race
    seconds: float | None = None
    peak_bytes: int | None = None  # the high-water mark of one step, weights and optimizer included
    first_call: float | None = None  # the first step's time, with all compiling and tuning
    repaid_after: int | None = None  # steps, after which the time saved has paid for that first call
    errors: dict[str, float] = field(default_factory=dict)  # relative, of each thing that was compared
    lossy: bool = False
    without_dropout: bool = False  # it draws other random numbers, and so was compared with dropout off
    code: str = ""
    without_tf32: bool = False  # it was compared with all of float32's digits in the convolutions

    @property
    def name(self) -> str:
        return " + ".join(self.remedies) or AS_IT_IS

    @property
    def verdict(self) -> str:
        return self.speedup.verdict if self.speedup else self.status

    @property
    def loss(self) -> str:
        """The measured error of a lossy trial, in words."""
        shown = [a for a in (OUTPUTS, GRADIENTS) if self.lossy and a in self.errors]
        return listed([f"{aspect} off by {format_share(self.errors[aspect])}" for aspect in shown])

    @property
    def start(self) -> str:
        """What the first call costs, if that takes more than a few steps to repay."""
        if self.first_call is None or self.seconds is None or self.first_call < max(3 * self.seconds, 0.25):
            return ""
        repaid = self.repaid_after and self.verdict == "faster"
        return f"first call {format_seconds(self.first_call)}" + (
            f", repaid after {plural(self.repaid_after or 0, 'step')}" if repaid else ""
        )


@dataclass(frozen=True, repr=False)
class Tuning(Result):
    name: str
    device: str
    baseline: Trial
    trials: tuple[Trial, ...]
    leader: tuple[str, ...]  # the remedies that won the search
    confirmation: Speedup | None  # of the leader, in a race of its own
    limits: dict[str, float]  # the relative errors that the check allowed
    seconds: float  # that tuning took
    interrupted: bool = False
    obstacle: str = ""  # why nothing could be tried
    notes: tuple[str, ...] = ()
    work: str = ""  # what one call of the step does, and so what was timed
    disturbed: str = ""  # why the times are not to be trusted, if other programs took cores meanwhile

    @property
    def chosen(self) -> tuple[str, ...]:
        """The remedies to keep. There are none unless a fresh race showed that they are faster."""
        return self.leader if self.confirmation and self.confirmation.verdict == "faster" else ()

    @property
    def speedup(self) -> Speedup:
        return self.confirmation if self.chosen and self.confirmation else Speedup(1, 1, 1)

    @property
    def code(self) -> str:
        """The lines to paste where `tune` was called."""
        return self.trial(*self.chosen).code

    def trial(self, *remedies: str) -> Trial:
        for trial in (self.baseline, *self.trials):
            if set(trial.remedies) == set(remedies):
                return trial
        raise KeyError(f"{remedies} was not tried. Choose from {[trial.remedies for trial in self.trials]}.")

    def applied(self) -> AbstractContextManager[Callable[..., Any]]:
        """Inside, the chosen remedies are on. Steps taken there count. It yields the function to call."""
        if (apply := vars(self).get("_apply")) is None:  # `tune` sets it. It is no field, and is not saved
            raise RuntimeError("A loaded result does not hold your model. Paste its `.code` instead.")
        return apply()

    @property
    def timed(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == "timed"]

    @property
    def rejected(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status in ("differs", "not checked", "failed")]

    @property
    def skipped(self) -> dict[str, list[str]]:
        """The names of the skipped trials, by reason."""
        found: dict[str, list[str]] = {}
        for trial in self.trials:
            if trial.status == "skipped":
                found.setdefault(trial.reason, []).append(trial.name)
        return found

    @property
    def summary(self) -> str:
        return self._conclusion + f" Timed: {self.work}." * bool(self.work and self.timed)

    @property
    def _conclusion(self) -> str:
        leader = " + ".join(self.leader)
        if self.obstacle:
            return f"The step was not checked, so nothing was tried. {self.obstacle}"
        if self.chosen:
            trial = self.trial(*self.chosen)
            costs = "".join(f", {cost}" for cost in (trial.start, trial.loss) if cost)
            return f"Keep {leader}: {self.speedup} in a fresh race{costs}."
        if self.interrupted:
            ahead = self._largest_gain if leader else None
            return f"Interrupted. {ahead.name} was ahead, but is not confirmed." if ahead else "Interrupted."
        if (race := self.confirmation) and race.verdict == "unresolved" and race.estimate > LIKELY_GAIN:
            return (
                f"{leader} looks faster, but a fresh race was too noisy to confirm it: {race}. "
                "Close other programs, and tune again."
            )
        if noisy := [trial.name for trial in self.trials if trial.status == "not checked"]:
            return f"Nothing is chosen. The step is too noisy to judge {listed(noisy)}: not checked."
        late = self.skipped.get(OUT_OF_TIME)
        if late and not self.timed:
            return "The budget ran out before any remedy was timed."
        nothing = "Nothing that fitted into the budget helps here" if late else "Nothing helps here"
        if not leader:
            return f"{nothing}."
        if any(trial.verdict == "faster" and trial.remedies != self.leader for trial in self.timed):
            nothing = "Nothing is chosen"
        return f"{nothing}: {leader} won the search, but a fresh race gave {self.confirmation}."

    @property
    def _largest_gain(self) -> Trial | None:
        """The row of the table with the largest speedup as it is shown. A tie goes to the leader."""
        gains = [
            (round(t.speedup.estimate, 2), t.remedies == self.leader, t) for t in self.timed if t.speedup
        ]
        return max(gains, key=lambda gain: gain[:2])[2] if gains else None

    @property
    def check(self) -> str:
        """What was compared, in words."""
        exact = [trial for trial in self.timed if not trial.lossy]
        aspects = dict.fromkeys(aspect for trial in exact for aspect in trial.errors)
        if not aspects:
            return ""
        words = {WEIGHTS: f"the weights' updates over {STEPS} steps"}
        within = [f"{words.get(a, a)} within {format_share(self.limits[a])}" for a in aspects]
        text = f"Checked against the plain step before timing, each tensor on its own: {listed(within)}."
        if steady := [t.name for t in self.timed if t.without_dropout and len(t.remedies) == 1]:
            text += (
                f" With {listed(steady)} the step draws other random numbers, "
                "so that check ran with dropout off and eager mode's generator."
            )
        if precise := [t.name for t in self.timed if t.without_tf32 and len(t.remedies) == 1]:
            text += f" TF32 rounds too coarsely to judge {listed(precise)}, so that check ran without it."
        return text

    @property
    def passed_over(self) -> str:
        """Why the winner of the search is not the trial with the largest speedup, or "" if it is."""
        largest = self._largest_gain
        if not self.confirmation or largest is None or largest.remedies == self.leader:
            return ""
        return (
            f"The row of {largest.name} has a larger speedup, but each row comes from a different race. "
            "To choose, `tune` races each candidate directly against the best one so far."
        )

    def memory_of(self, trial: Trial) -> str:
        """Its peak, and how that compares with the plain step's where it differs."""
        if trial.peak_bytes is None:
            return ""
        change = trial.peak_bytes / self.baseline.peak_bytes - 1 if self.baseline.peak_bytes else 0
        return format_bytes(trial.peak_bytes) + f" ({change:+.0%})" * (abs(change) >= 0.05)

    def __repr__(self) -> str:
        def row(trial: Trial) -> list[object]:
            plain = ["", f"{format_seconds(trial.seconds or 0)} a step"]
            against = [trial.speedup, trial.verdict] if trial.remedies else plain
            remark = ", ".join(filter(None, [trial.start, trial.loss]))
            return [trial.name, *against, self.memory_of(trial), remark]

        header = ["trial", "speedup (95%)", "verdict", "peak memory", ""]
        table = text_table(header, map(row, [self.baseline, *self.timed])) if self.timed else ""
        others = [f"{trial.name} {trial.status}: {trial.reason}." for trial in self.rejected]
        others += [f"Skipped {listed(names)}: {reason}." for reason, names in self.skipped.items()]
        parts = [
            f"tune({self.name}) on {self.device}. {self.summary}",
            distrust(self.disturbed),
            textwrap.indent(self.code, "    "),
            table,
            "\n".join(filter(None, [self.passed_over, *others, self.check, *self.notes])),
        ]
        return "\n\n".join(filter(None, parts))
