"""Ties a measurement to its question, repeats it if it is not to be trusted, and reveals the answer."""

from __future__ import annotations

import dis
import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any

from labkit.core.interrupts import stop_requested
from labkit.course.cells.current import (
    as_it_ran,
    changes_behind_this_statement,
    distrust_this_statement,
    rest_on,
    running,
)
from labkit.course.cells.shipped import Change, changed_in_words
from labkit.course.output import note
from labkit.course.prediction import STOPPED, Measurement, Outcome, asked, hand_over
from labkit.layers import XRay, ceilings
from labkit.layers.result import ABOVE_THE_ROOF
from labkit.machine.load import hearing_of_load, watching_load
from labkit.timing import Comparison, Sweep, scaled

MOST_TRIES = 3
MOST_RETRY_S = 10  # after this long, a second try is the last
LONGER, LONGEST = 3, 27
UNFINISHED = Measurement(flaw="stopped")  # what a question has until its block ends


def _assigned(frame: FrameType) -> dict[str, Any]:
    """The variables that the frame's code assigns. In a notebook, that code is the one `with` or `for`."""
    code, stores = frame.f_code, ("STORE_NAME", "STORE_GLOBAL")
    names = {step.argval for step in dis.get_instructions(code) if step.opname in stores}
    names |= {*code.co_varnames, *code.co_cellvars}  # if the block stands in a function
    return {name: frame.f_locals[name] for name in names if name in frame.f_locals}


def _results(measurement: Measurement) -> Iterator[Any]:
    """Each value, and what the lists and dictionaries among them hold."""
    for value in measurement.values.values():
        held = value.values() if isinstance(value, dict) else value
        yield from held if isinstance(value, dict | list | tuple) else [value]


def _hand_over(ids: Sequence[str], measurement: Measurement) -> None:
    measurement = replace(measurement, changes=changes_behind_this_statement())
    for id in ids:
        hand_over(id, measurement)


def _finished(measurement: Measurement) -> Measurement:
    races = [result for result in _results(measurement) if isinstance(result, Comparison | Sweep)]
    stopped = stop_requested.is_set() or any(race.interrupted for race in races)
    return replace(measurement, flaw="stopped") if stopped else measurement


def _above_the_roof(measurement: Measurement) -> list[XRay]:
    rays = [result for result in _results(measurement) if isinstance(result, XRay)]
    return [ray for ray in rays if ray.hardware.share_of_roof(ray.seconds) > ABOVE_THE_ROOF]


def _judged(measurement: Measurement, disturbances: Sequence[str]) -> Measurement:
    if measurement.flaw:
        return measurement
    if disturbances:
        return replace(measurement, flaw="disturbed", cause=disturbances[-1])
    if _above_the_roof(measurement):
        cause = "A call came out faster than this machine's measured limit, which cannot be."
        return replace(measurement, flaw="impossible", cause=cause)
    return measurement


@contextmanager
def _stretched(factor: int) -> Iterator[None]:
    """Multiply every time budget. The environment also reaches experiments in other processes."""
    before = os.environ.get("LABKIT_BUDGET_SCALE", "")
    os.environ["LABKIT_BUDGET_SCALE"] = repr(scaled(factor))
    try:
        yield
    finally:
        os.environ["LABKIT_BUDGET_SCALE"] = before


def measuring(*ids: str) -> AbstractContextManager[None]:
    """`with measuring("id"):` holds an exact measurement, such as a count, for these predictions."""
    frame = sys._getframe(1)

    @contextmanager
    def block() -> Iterator[None]:
        _hand_over(ids, UNFINISHED)
        yield
        _hand_over(ids, _finished(Measurement(_assigned(frame))))

    return block()


def timing(*ids: str) -> Iterator[None]:
    """`for _ in timing("id"):` holds the timed measurement that answers these predictions, if any.

    The loop runs once. It runs again if other programs disturbed it or a result is above the roof.
    """
    frame, start = sys._getframe(1), time.perf_counter()
    _hand_over(ids, UNFINISHED)
    stretch = max((prediction.next_stretch for prediction in map(asked, ids) if prediction), default=1)
    if stretch > 1:
        note(f"Measuring {stretch} times as long as usual, since the last result was inconclusive.")
    for tries in range(1, MOST_TRIES + 1):
        disturbances: list[str] = []
        with hearing_of_load(disturbances.append), watching_load(), _stretched(stretch):
            yield
        measurement = _judged(_finished(Measurement(_assigned(frame), True, stretch)), disturbances)
        if not measurement.cause:
            break
        if tries == MOST_TRIES or (tries > 1 and time.perf_counter() - start > MOST_RETRY_S):
            distrust_this_statement(measurement.cause, f"this result, the last of {tries} tries")
            break
        time.sleep(scaled(1))  # the usual culprit is the browser, drawing the output of the cell before
        for roof in {ray.hardware.ceilings for ray in _above_the_roof(measurement)}:
            ceilings(roof.device, roof.dtype, refresh=True)
    _hand_over(ids, measurement)


def _arguments(read: Callable[..., Any], measurement: Measurement, id: str) -> dict[str, Any]:
    wanted = inspect.signature(read).parameters
    if missing := [name for name in wanted if name not in measurement.values]:
        raise NameError(
            f"The measurement of {id!r} does not assign `{missing[0]}`. "
            "If you have renamed that variable, give it its old name and measure again."
        )
    return {name: measurement.values[name] for name in wanted}


def _way_on(measurement: Measurement) -> str:
    if any(isinstance(result, Comparison) and result.precise for result in _results(measurement)):
        return "To narrow it, halve `precision` in the measurement's cell. Then run both cells again."
    if measurement.timed and measurement.stretch < LONGEST:
        return (
            f"To narrow it, run the measurement's cell again: it will take up to {LONGER} times as long. "
            "Then run this cell."
        )
    return "On this machine the truth lies close to the border between them."


def _outcome(measurement: Measurement, possible: list[str], evidence: str) -> Outcome:
    if measurement.flaw or not possible:
        cause = measurement.cause or "That value cannot be right."
        advice = f"{cause} Close other programs and notebooks, and run the measurement's cell again."
        return Outcome(measurement.flaw or "impossible", (), evidence, advice)
    if len(possible) == 1:
        return Outcome("answered", possible, evidence)
    return Outcome(
        "inconclusive",
        possible,
        evidence,
        f"The measurement fits more than one option. {_way_on(measurement)}",
    )


def _edited(measurement: Measurement, changes: Sequence[Change], evidence: str) -> Outcome:
    advice = f"{changed_in_words(changes)} The question was about the original code, so this is not scored."
    warning = f" Do not trust its times. {measurement.cause}" if measurement.cause else ""
    return Outcome("edited", (), evidence, advice + warning, "\n".join(change.diff for change in changes))


def reveal(id: str) -> Callable[[Callable[..., tuple[Any, str]]], None]:
    """Decorates a function that reads the measurement of prediction `id`, and shows the outcome at once.

    Its parameters name variables that the measurement assigned, and get the values that they had then.
    It returns the value for the prediction's rule, and one sentence of evidence.
    """

    def show(read: Callable[..., tuple[Any, str]]) -> None:
        if (prediction := asked(id)) is None:
            return note("The prediction above has not been run. Run its cell, and go on from there.", "warn")
        prediction.follow_edits()
        if (measurement := prediction.measurement) is None:
            advice = "Run the measurement's cell first. If that was left out on this machine, just go on."
            return prediction.show_outcome(Outcome("not measured", advice=advice))
        if measurement.flaw == "stopped":
            return prediction.show_outcome(STOPPED)
        if since := prediction.other_experiment(
            [c for c in running().changes if c not in measurement.changes]
        ):
            advice = f"{changed_in_words(since)} Run the measurement's cell again, and then this one."
            return prediction.show_outcome(Outcome("not measured", advice=advice))
        rest_on(measurement.changes)
        value, evidence = read(**_arguments(read, measurement, id))
        evidence = as_it_ran(evidence)
        if changes := prediction.other_experiment(measurement.changes):
            return prediction.show_outcome(_edited(measurement, changes, evidence))
        outcome = _outcome(measurement, prediction.rule.possible(value, measurement.timed), evidence)
        longer = outcome.status == "inconclusive" and measurement.timed
        prediction.next_stretch = min(LONGER * measurement.stretch, LONGEST) if longer else 1
        return prediction.show_outcome(outcome, prediction.rule.figures(value))

    return show
