"""Stop, in a real kernel. Each variant sends the interrupt itself, so no test depends on a time."""

import os

import pytest

from labkit.course.cells.statements import variables_of
from tests.course.kernel import new_kernel
from tests.course.running import QUIET

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends itself SIGINT")

SET_UP = """
import itertools, signal, time
from labkit import compare, sweep
from labkit.course import *
begin("00")
def stop_at(call):
    calls = itertools.count(1)
    return lambda: signal.raise_signal(signal.SIGINT) if next(calls) == call else time.sleep(0.001)
"""


@pytest.fixture(scope="module")
def run():
    with new_kernel() as kernel:
        assert kernel.run(QUIET + SET_UP).status == "ok"
        yield lambda code: kernel.run(code)[:2]


def test_a_stopped_race_is_kept_and_labelled_and_fails_its_cell_so_that_run_all_ends(run):
    status, shown = run("race = compare({'a': stop_at(40)}, budget_s=1e6)\nrace")
    assert status == "error" and "interrupted" in shown and "Stopped." in shown
    status, shown = run("race.rounds > 0")
    assert status == "ok" and shown.startswith("True") and "may be incomplete" in shown


def test_one_stop_ends_a_loop_of_races(run):
    status, shown = run("for n in range(3):\n compare({'a': stop_at(40)}, budget_s=1e6)\n print('race', n)")
    assert status == "error" and "race 0" in shown and "race 1" not in shown


def test_cells_after_a_stopped_sweep_are_skipped_until_it_runs_again(run):
    run("by_size = sweep(lambda n: {'a': stop_at(3 if n == 2 else 0)}, [1, 2], budget_s=0.01)")
    for cell, needs in ("last = by_size.at(2)", "`by_size`"), ("last.rounds", "`last`"):
        status, shown = run(cell)
        assert status == "ok" and f"needs {needs}" in shown and "Error" not in shown
    assert run("1 / 0") == ("error", "ZeroDivisionError")
    run("by_size = sweep({'a': int}, [1, 2], budget_s=0.01)")
    assert run("last = by_size.at(2)") == ("ok", "") == run("last.rounds;")
    assert run("by_size.at(3)") == ("error", "KeyError")


def test_a_stop_before_any_result_breaks_no_later_cell_or_function(run):
    run("def later():\n return early")
    status, shown = run("early = compare({'a': stop_at(1)})")
    assert status == "error" and "KeyboardInterrupt" not in shown
    assert [run(cell)[0] for cell in ("early.rounds", "later()")] == ["ok", "ok"]


def test_a_released_notebooks_reveal_does_not_score_a_stopped_race(run):
    run("guess = predict('Which?', ['a', 'b'])")
    run("partial = compare({'a': stop_at(40)}, budget_s=1e6)")
    assert "Not scored: stopped" in run("guess.reveal(partial.fastest)")[1]


@pytest.mark.parametrize("value", ["[w for w in ws]", "{w for w in ws}", "{w: [v for v in w] for w in ws}"])
def test_the_variable_of_a_comprehension_is_not_the_cells(value):
    assert variables_of(f"found = {value}") == ({"found"}, {"ws"})
