"""The search's decisions, on a bench whose times are a formula, and the arithmetic of a race."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from labkit.edits.patches import FileEdit
from labkit.recording.data import Marker
from labkit.timing import Speedup
from labkit.timing.statistics import mean_speedup
from labkit.trials.order import Command
from labkit.tuning.programs.bench import RunFailed, Version
from labkit.tuning.programs.evidence import Evidence
from labkit.tuning.programs.judging import Verdict
from labkit.tuning.programs.result import Race
from labkit.tuning.programs.search import Search
from labkit.tuning.programs.stopwatch import Tick, Times, Window, times_of
from labkit.tuning.programs.surveying import Candidate, Surveyed
from labkit.tuning.remedies.base import Traits


class FormulaBench:
    """Each edit adds its name to the file, as a comment."""

    def __init__(self, seconds):
        self.seconds, self.end, self.last_run_s = seconds, math.inf, 0.0
        self.plain, self.files = Version(Command("a.py")), {"a.py": b"pass\n"}

    def witness(self, label, version, end=math.inf):
        names = set(version.sources.get("a.py", b"").decode().split()) - {"#", "pass"}
        if "crash" in names:
            raise RunFailed("failed with KeyError.")
        peak = 2**29 if "lean" in names else 2**30
        return Evidence(Times(9, self.seconds(names), 0, 1), peak_bytes=peak, random_state="wrong" in names)

    def referee(self, version, evidence):
        return self

    def of(self, evidence, most_error):
        return Verdict("differs", "the loss is off") if evidence.random_state else Verdict("agrees")


def searched(seconds, **traits):
    bench = FormulaBench(seconds)
    menu = [
        Candidate(name, (FileEdit("a.py", 0, 0, f"# {name}\n", 1),), "", own) for name, own in traits.items()
    ]
    search = Search(bench, Surveyed(bench.witness("", bench.plain), menu, "cpu", False), None, False)
    search.run()
    return {hunk.name: round(hunk.gain, 2) for hunk in search.kept.values()}, search


def claiming(claim, **more):
    return Traits(frozenset({claim}), **more)


def test_only_edits_that_agree_and_gain_are_kept():
    times = {"good": 0.5, "wrong": 0.1, "tiny": 0.99, "slow": 2, "lossy": 0.1, "crash": 1}
    traits = dict.fromkeys(times, Traits()) | {"lossy": Traits(lossy=True)}
    kept, search = searched(lambda names: math.prod(times[name] for name in names), **traits)
    statuses = {trial.name: trial.status for trial in search.trials}
    assert kept == {"good": 2} and [statuses[n] for n in ("wrong", "lossy", "crash")] == [
        "differs",
        "skipped",
        "failed",
    ]


def test_an_edit_that_pays_only_after_a_larger_one_is_tried_again():
    def seconds(names):
        return (0 if "large" in names else 99) + (0.5 if "small" in names else 1)

    assert searched(seconds, small=Traits(), large=Traits())[0] == {"large": 100, "small": 2}


def test_a_better_value_replaces_the_first_and_has_the_gain_of_both():
    traits = {"two": claiming("workers"), "four": claiming("workers", is_a_step_further=True)}
    assert searched(lambda names: 1 if "four" in names else 2 if names else 4, **traits)[0] == {"four": 4}
    assert searched(lambda names: 1, **traits)[1].trials[1].reason == "a smaller number was not kept"


@pytest.mark.parametrize("second", [claiming("threads"), claiming("persistence", needs="workers")])
def test_two_edits_that_pay_only_together_are_one_hunk(second):
    assert searched(lambda names: 1 if len(names) == 2 else 2, a=claiming("workers"), b=second)[0] == {
        "a + b": 2
    }


def test_one_unlucky_run_on_a_noisy_machine_does_not_lose_an_edit():
    times = {"": iter([1.0, 1.3] * 9), "idle": iter([0.9, 1.6] * 2), "good": iter([1.3, 0.7, 0.8, 0.7])}
    kept, search = searched(
        lambda names: next(times["".join(names)], 2.0) if len(names) < 2 else 2.0,
        idle=Traits(),
        good=Traits(),
    )
    assert list(kept) == ["good"] and max(len(runs) for choice, runs in search.runs.items() if choice) == 4


def test_a_cure_for_memory_is_kept_without_a_gain_in_time():
    (hunk,) = searched(lambda names: 1, lean=Traits(saves_memory=True))[1].kept.values()
    assert hunk.effect == "512 MiB less memory"


@pytest.mark.parametrize(("steps", "stays"), [(99, False), (102, True), (10**6, True)])
def test_compiling_stays_only_if_the_program_lasts_until_it_has_repaid_its_own_start_up(steps, stays):
    _, search = searched(lambda names: 0.04 / 2 ** len(names), cure=Traits(), compiler=Traits(compiles=True))
    search.bench.length = lambda version, most: steps if steps < most else None
    race = Race(Speedup(4, 3.9, 4.1), 0.04, 3, (4, 11), extra_start=1)  # both edits repay it at step 34
    assert search.drop_compiling_unless_repaid(race, None) != stays
    assert [each.name for each in search.best] == ["cure", "compiler"][: 1 + stays]
    assert search.trials[1].status == ("timed" if stays else "not repaid")


def test_a_rare_compilation_is_start_up_and_a_regular_pause_is_part_of_a_step():
    seconds = [1, 1, 1, 1, 5, 1, 1, 1, 31, 1, 1]
    ticks = [Tick(n, 10 + sum(seconds[:n]), int(n >= 9)) for n in range(1, 12)]
    times = times_of(ticks, Window(Marker.OPTIMIZER, 3, 11), started=0)
    assert times.step_seconds == 12 / 8 and times.other_seconds == 10 + sum(seconds) - 11 * 1.5
    assert Race(Speedup(2, 1.9, 2.1), 0.1, 3, (4, 11), extra_start=5).repaid_after == 100


@pytest.mark.parametrize("pairs", [3, 8])
def test_the_interval_of_a_few_pairs_holds_the_truth_19_times_in_20(pairs):
    noise = np.exp(np.random.default_rng(0).normal(0, 0.1, (2000, 2, pairs)))
    races = [mean_speedup(*runs) for runs in noise]
    assert 0.93 < np.mean([race.low <= 1 <= race.high for race in races]) < 0.97
    assert np.mean([race.verdict == "faster" for race in races]) < 0.03


def test_once_workers_draw_the_random_numbers_more_workers_count_as_other_numbers_too():
    class Drawing(FormulaBench):
        def witness(self, label, version, end=math.inf):
            evidence = super().witness(label, version)
            evidence.random_state = bool(version.sources)  # the same with any number of workers
            return evidence

        def referee(self, version, evidence):
            differs = Verdict("differs", "other data")
            return SimpleNamespace(plain=evidence, strictly=lambda *_: differs, of=lambda *_: differs)

    bench = Drawing(lambda names: 1 if "four" in names else 2 if names else 4)
    traits = claiming("workers", may_change_random_numbers=True)
    menu = [Candidate(n, (FileEdit("a.py", 0, 0, f"# {n}\n", 1),), "", traits) for n in ("two", "four")]
    search = Search(bench, Surveyed(bench.witness("", bench.plain), menu, "cpu", False), None, True)
    search.run()
    assert [(hunk.name, hunk.changes_random_numbers) for hunk in search.kept.values()] == [("four", True)]
