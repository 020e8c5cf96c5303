"""Does an edited program see the same data, and compute the same, as the plain one?"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from labkit.tuning.checking import BUFFERS, OUTPUTS, STEPS, WEIGHTS, Judge, Observation, without_nudge
from labkit.tuning.programs.evidence import Evidence, Glimpse, Where
from labkit.tuning.programs.result import LATER_LOSSES
from labkit.tuning.programs.witness import LAST_POSITION
from labkit.units import format_share

LATER_LIMIT = 0.02  # after the first steps each program follows its own gradients, and rounding adds up
STILL_STEADY = 1e-3  # once a nudge has moved the loss by more, later steps prove nothing


class Verdict(NamedTuple):
    status: Literal["agrees", "differs", "not checked"]
    reason: str = ""
    errors: dict[str, float] = {}
    steps_with_the_same_data: int = 0


def _is_same(got: Glimpse, want: Glimpse, within: float) -> bool:
    if got.shape != want.shape:  # as when a cache is switched on
        return got.newest is not None and want.newest is not None and np.array_equal(got.newest, want.newest)
    if np.array_equal(got.elements, want.elements, equal_nan=True):
        return True
    if want.elements.dtype.kind in "biu":
        return False
    return bool(np.linalg.norm(got.elements - want.elements) <= within * np.linalg.norm(want.elements))


def other_data(got: Evidence, want: Evidence, within: float = 1e-5) -> list[Where]:
    """Arguments that only one side passes, such as a cache, are left out."""
    shared = (where for where in want.data if where in got.data)
    return [where for where in shared if not _is_same(got.data[where], want.data[where], within)]


def _loss_errors(got: Evidence, want: Evidence) -> dict[int, float]:
    """Against the usual size of the losses, since a single one may be near zero."""
    finite = {step: loss for step, loss in want.losses.items() if math.isfinite(loss)}
    usual = float(np.mean(np.abs(list(finite.values())))) if finite else 0.0
    gaps = {step: abs(got.losses.get(step, math.nan) - loss) for step, loss in finite.items() if step > STEPS}
    errors = {step: gap / (max(usual, abs(finite[step])) or 1) for step, gap in gaps.items()}
    return {step: math.inf if math.isnan(error) else error for step, error in errors.items()}


def _comparable(got: Observation, want: Observation) -> tuple[Observation, Observation]:
    """Without the buffers and further outputs that one side lacks, and the positions that a cache skips."""

    def is_kept(aspect: str, label: str) -> bool:
        ours, theirs = got[aspect].get(label), want[aspect].get(label)
        if ours is None or theirs is None:
            return aspect != BUFFERS and not (
                label.startswith("output") and not label.startswith("output 1 ")
            )
        return ours.form == theirs.form or label + LAST_POSITION not in want[aspect]

    def kept(side: Observation) -> Observation:
        return {aspect: {k: v for k, v in own.items() if is_kept(aspect, k)} for aspect, own in side.items()}

    return kept(got), kept(want)


class Referee:
    """Holds runs against `plain`. `run_nudged` runs that program with its weights moved by a rounding error.

    That run is made only if one is needed. It shows how much rounding alone changes, and which of a model's
    arguments are no data but computed from the weights.
    """

    def __init__(self, plain: Evidence, run_nudged: Callable[[], Evidence]) -> None:
        self.plain, self._run_nudged = plain, run_nudged

    @cached_property
    def _nudged(self) -> Evidence:
        nudged = self._run_nudged()
        ends = nudged.first_steps[WEIGHTS]
        nudged.first_steps[WEIGHTS] = without_nudge(ends, nudged.start, self.plain.start)
        return nudged

    def strictly(self, got: Evidence, most_error: float | None = None) -> Verdict:
        """With no allowance for what rounding does to this program."""
        return self._judge(got, self.plain, most_error)

    def of(self, got: Evidence, most_error: float | None = None) -> Verdict:
        """A lossy edit is held to `most_error`."""
        if (strictly := self.strictly(got, most_error)).status == "agrees":
            return strictly
        return self._judge(got, self._nudged, most_error)

    def _judge(self, got: Evidence, nudged: Evidence, most_error: float | None) -> Verdict:
        plain = self.plain
        drift = _loss_errors(nudged, plain)
        computed = other_data(nudged, plain, within=0)
        # A program that acts on its own outputs, as in reinforcement learning, takes another path in the end.
        strays = [step for step, error in drift.items() if error > STILL_STEADY]
        labels = {where for where in computed if plain.data[where].elements.dtype.kind in "biu"}
        horizon = min([*strays, *(where.step for where in labels)], default=math.inf)
        made_here = {where[1:] for where in computed if where not in labels}
        changed = {w.step for w in other_data(got, plain) if w[1:] not in made_here}
        changed = {step for step in changed if step < horizon}
        if len(changed) > (most_error or 0) * plain.times.steps:
            return Verdict("differs", f"the model is given other data from step {min(changed)} on")
        ours, theirs = _comparable(got.first_steps, plain.first_steps)
        noise = {
            aspect: {k: nudged.first_steps[aspect].get(k, v) for k, v in own.items()}
            for aspect, own in theirs.items()
        }
        status, reason, errors = Judge({WEIGHTS: plain.start}, theirs, noise).of(ours, most_error)
        if status != "agrees":
            return Verdict(status, reason, errors)
        if not (errors.keys() & {OUTPUTS, WEIGHTS}):
            return Verdict("not checked", "the program gives no loss, update or output to compare")
        for step, rates in plain.rates.items():
            if step < horizon and got.rates.get(step) != rates:
                return Verdict("differs", f"the learning rate is another in step {step}", errors)
        later = {step: error for step, error in _loss_errors(got, plain).items() if step < horizon}
        if beyond := [step for step, error in later.items() if error > max(LATER_LIMIT, most_error or 0)]:
            off = format_share(later[beyond[0]]) if math.isfinite(later[beyond[0]]) else "any amount"
            return Verdict("differs", f"the loss of step {beyond[0]} is off by {off}", errors)
        errors |= {LATER_LOSSES: max(later.values())} if later else {}
        compared = (where.step for where in plain.data if where in got.data and where[1:] not in made_here)
        first_other = min(changed, default=horizon)
        return Verdict(
            "agrees", "", errors, max((step for step in compared if step < first_other), default=0)
        )
