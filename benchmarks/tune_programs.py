"""`labkit tune` on the scripts in benchmarks/programs.

python benchmarks/tune_programs.py [--without NAME] [--only SCRIPT …] [--idle-runs 20]

Targets: its choice has 90% of the gain of the best combination, its speedup is within 15% of the patched
script's own clock, a script that cannot be improved gets no diff in 19 of 20 runs, and it takes under three
minutes apart from compiling.
"""

import argparse
import itertools
import math
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from labkit import host, tune
from labkit.timing.statistics import mean_speedup
from labkit.trials.order import Command
from labkit.tuning.programs.bench import Bench
from labkit.tuning.programs.result import ProgramTuning
from labkit.tuning.programs.search import Search, clash
from labkit.tuning.programs.stopwatch import Stopwatch
from labkit.tuning.programs.surveying import Surveyor
from labkit.units import format_seconds

PROGRAMS = Path(__file__).with_name("programs")
IDLE = "nothing_to_gain.py"


def own_clock(script: str) -> float:
    printed = subprocess.run([sys.executable, script], check=True, capture_output=True, text=True).stdout
    return float(printed.rpartition("seconds a step:")[2])


def against_the_best(script: str, result: ProgramTuning, without: list[str]) -> str:
    """Times every combination of the remedies that passed the check. The fastest is partly the luckiest, so
    it then races the choice in fresh runs."""
    bench = Bench(Command(script), math.inf, lambda label: None)
    diagnosis = bench.scout(None).diagnosis
    surveyed = bench.run("", Surveyor(bench.window, diagnosis, list(bench.files), without), bench.plain)
    search = Search(bench, surveyed, None, False)
    passed = {name for trial in result.trials if trial.status == "timed" for name in trial.remedies}
    menu = [candidate for candidate in surveyed.candidates if candidate.name in passed]
    seconds = {
        choice: bench.run("", Stopwatch(bench.window), search.version(choice)).step_seconds
        for size in range(len(menu) + 1)
        for choice in itertools.combinations(menu, size)
        if not any(clash(*pair) for pair in itertools.combinations(choice, 2))
        and all(
            any(one.traits.needs in c.traits.claims for c in choice) for one in choice if one.traits.needs
        )
    }
    best, chosen = min(seconds, key=seconds.get), tuple(one for one in menu if one.name in result.chosen)
    if best == chosen:
        return f"it is the best of {len(seconds)}"
    bench.plain = search.version(best)
    race = bench.race(search.version(chosen), result.device)
    return (
        f"{race.speedup} of the best of {len(seconds)}, {' + '.join(one.name for one in best) or 'no edit'}"
    )


def measure(script: str, without: list[str]) -> None:
    result = tune(script, budget_s=900, without=without, progress=False)
    print(f"\n{result}\nTuned in {format_seconds(result.seconds)}", flush=True)
    print(f"Against exhaustive search: {against_the_best(script, result, without)}", flush=True)
    if result.diff:
        plain = shutil.copy(script, f"plain_{script}")
        subprocess.run(["patch", "--silent", "-p1"], input=result.diff.encode(), check=True)
        pairs = [(own_clock(plain), own_clock(script)) for _ in range(3)]
        gain = mean_speedup(*zip(*pairs, strict=True))
        print(
            f"By its own clock: {gain}. The claim is {result.speedup.estimate / gain.estimate - 1:+.0%} off"
        )


def idle(runs: int, without: list[str]) -> None:
    for _ in range(runs):
        result = tune(IDLE, budget_s=900, without=without, progress=False)
        print(f"{format_seconds(result.seconds)}: {result.summary}", flush=True)


if __name__ == "__main__":
    names = [path.name for path in sorted(PROGRAMS.glob("*.py")) if path.name != IDLE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without", action="append", default=[], metavar="NAME")
    parser.add_argument("--only", nargs="*", choices=names, default=names, metavar="SCRIPT")
    parser.add_argument("--idle-runs", type=int, default=20, metavar="N")
    arguments = parser.parse_args()
    print(host().summary)
    with tempfile.TemporaryDirectory() as folder, chdir(shutil.copytree(PROGRAMS, f"{folder}/programs")):
        for name in arguments.only:
            measure(name, arguments.without)
        idle(arguments.idle_runs, arguments.without)
