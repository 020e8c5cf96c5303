"""A reveal speaks of its own question and its own measurement, and scores only a sound one."""

import math
from dataclasses import replace

import pytest
import torch

from labkit import compare, xray
from labkit.course import Ranges, measurement, measuring, predict, reveal, timing
from labkit.machine import load
from labkit.machine.load import Reading, cores_left
from labkit.timing import Comparison, Speedup, scaled
from labkit.timing.results import Timing

CLEAR, WIDE = Speedup(3, 2.5, 3.5), Speedup(1.0, 0.68, 2.35)


@pytest.fixture
def cores(monkeypatch):
    """What other programs leave at each try. After the list ends, the machine is idle."""
    left = []
    monkeypatch.setattr(load, "cores_left_since", lambda before: left.pop(0) if left else math.inf)
    monkeypatch.setattr(measurement.time, "sleep", lambda seconds: None)
    return left


def ask(id="gain", question="How much?"):
    return predict(question, Ranges({"little": 2, "much": 10}), id=id)


def measure(*results, id="gain"):
    """Returns the time budget that each try had for one second."""
    budgets = []
    for _ in timing(id):
        gain = results[len(budgets)]  # noqa: F841
        budgets.append(scaled(1))
    return budgets


def card(shown, id="gain"):
    reveal(id)(lambda gain: (gain, "the evidence"))
    return shown[-1]["text/html"]


def test_each_reveal_reads_its_own_measurement_although_the_variable_is_reused(shown, cores):
    first, second = ask("first"), ask("second")
    first.choose("much")
    measure(CLEAR, id="first")
    measure(Speedup(1, 1, 1), id="second")
    assert "As you predicted" in card(shown, "first") and "Measured" in card(shown, "second")
    assert (first.answer, second.answer) == ("much", "little")


def test_a_guess_after_the_measurement_does_not_count_and_one_before_cannot_change(shown, cores):
    late, early = ask("late"), ask("early")
    early.choose("little")
    measure(CLEAR, id="late")
    measure(CLEAR, id="early")
    late.choose("much")
    early.choose("much")
    assert "guessed afterwards" in card(shown, "late") and "As you predicted" not in shown[-1]["text/html"]
    assert early.guess == "little" and "A surprise" in card(shown, "early")


def test_asking_again_keeps_the_guess_and_the_measurement(shown, cores):
    ask().choose("much")
    measure(CLEAR)
    assert ask().buttons[1].button_style == "primary" and "As you predicted" in card(shown)


def test_an_inconclusive_result_is_not_scored_and_the_next_measurement_is_longer(shown, cores):
    prediction = ask()
    (usual,) = measure(WIDE)
    for _ in range(2):
        assert "Inconclusive" in card(shown) and "on this machine" not in shown[-1]["text/html"]
    assert prediction.answer is None and measure(WIDE) == [pytest.approx(3 * usual)]
    card(shown)
    assert measure(CLEAR) == [pytest.approx(9 * usual)] and scaled(1) == usual
    assert "on this machine" in card(shown) and measure(CLEAR) == [usual]


def test_a_race_that_reached_its_precision_needs_a_finer_one_and_not_more_time(shown, cores):
    ask()
    for _ in timing("gain"):
        gain, race = WIDE, Comparison({"a": Timing((1.0,) * 9, 1, 1, False)}, "", "cpu", 1, False, False, 0.1)  # noqa: F841
    assert "halve <code>precision</code>" in card(shown)


def test_measuring_again_withdraws_the_earlier_card(shown, cores):
    ask()
    measure(CLEAR)
    card(shown)
    measure(WIDE)
    assert "You measured again" in shown[-1]["text/plain"]


def test_a_disturbed_measurement_is_retried(shown, cores):
    prediction = ask()
    cores.append(0.1)
    assert len(measure(Speedup(1, 1, 1), CLEAR)) == 2
    card(shown)
    assert prediction.answer == "much"


def test_one_that_stays_disturbed_is_flagged_and_not_scored(shown, cores):
    prediction = ask()
    cores.extend([0.1] * 3)
    assert len(measure(CLEAR, CLEAR, CLEAR)) == 3
    assert "Not scored: disturbed" in card(shown) and prediction.answer is None


def test_a_result_above_the_roof_gets_new_ceilings_and_then_a_flag(shown, cores, monkeypatch):
    refreshed = []
    monkeypatch.setattr(measurement, "ceilings", lambda *args, refresh: refreshed.append(refresh))
    too_fast = replace(xray(torch.add, torch.ones(9), torch.ones(9), budget_s=0.01), samples=(1e-15,))
    ask()
    for _ in timing("gain"):
        gain, rays = CLEAR, {"add": too_fast}  # noqa: F841
    assert refreshed == [True, True] and "Not scored: impossible" in card(shown)
    measure(Speedup(689, 600, 700))
    assert "Not scored: impossible" in card(shown)


def test_a_measurement_that_was_stopped_leaves_no_earlier_answer_behind(shown, cores):
    ask()
    measure(CLEAR)
    with pytest.raises(KeyboardInterrupt):
        for _ in timing("gain"):
            raise KeyboardInterrupt
    assert "Not scored: stopped" in card(shown)
    for _ in timing("gain"):
        gain, race = CLEAR, replace(compare({"a": int}, budget_s=0.01), interrupted=True)  # noqa: F841
    assert "Not scored: stopped" in card(shown)


def test_a_reveal_before_its_question_or_measurement_says_what_to_run(shown):
    assert "has not been run" in card(shown)
    ask()
    assert "Not scored: not measured" in card(shown)


def test_an_edit_makes_a_new_question_and_undoing_it_brings_the_guess_back(shown, cores):
    target = [0.2]
    prediction = ask(question=lambda: f"To {target[0]}?")
    prediction.choose("much")
    measure(CLEAR)
    target[0] = 0.5
    assert "To 0.5?" in card(shown) and prediction.answer is None and prediction.guess is None
    target[0] = 0.2
    measure(CLEAR)
    assert "As you predicted" in card(shown)


def test_an_exact_measurement_names_an_option_and_a_timed_one_may_not(shown, cores):
    prediction = predict("How many?", ["one", "two"], id="gain")
    with measuring("gain"):
        gain = 1  # noqa: F841
    card(shown)
    assert prediction.answer == "two"
    with pytest.raises(NameError, match="does not assign `other`"):
        reveal("gain")(lambda other: (0, ""))
    measure(1)
    with pytest.raises(TypeError, match="needs a rule"):
        card(shown)


def test_cores_left_are_those_used_or_idle_and_unknown_where_the_system_does_not_count():
    start = Reading(wall=0, own=0, idle=0, counted=0)
    assert cores_left(start, Reading(wall=2, own=1, idle=2, counted=2)) == 1.5
    assert cores_left(start, Reading(wall=2, own=1, idle=0, counted=0)) is None
    assert cores_left(start, Reading(wall=0.01, own=0, idle=0, counted=0.01)) is None
