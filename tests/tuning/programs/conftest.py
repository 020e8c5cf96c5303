"""Runs programs in the test's own process, which saves each run the seconds that torch takes to import."""

import copy
import math
import random
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

from labkit.core.settings import using_threads
from labkit.recording.frames import Ownership
from labkit.trials.order import Command, Outcome
from labkit.tuning.programs import bench as benches
from labkit.tuning.programs.search import Search
from labkit.tuning.programs.surveying import Surveyor


class Ended(BaseException):
    pass


def run_here(command, task, sources, end, waiting):
    filename, task, results = str(Path(command.target).resolve()), copy.copy(task), []

    def finish():
        results.append(task.finish())
        raise Ended

    code = compile(sources.get(filename) or Path(filename).read_bytes(), filename, "exec")
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    with using_threads(torch.get_num_threads()):
        task.start(sys._getframe(), Ownership((filename,), is_complete=True), finish)
        try:
            exec(code, {"__name__": "__main__"})
            finish()
        except Ended:
            return Outcome(results[0], files=(filename,), seconds=0.01)
        except Exception as error:
            task.finish()
            return Outcome(failure=f"failed with {error!r}.")
        finally:
            torch.set_anomaly_enabled(False)
            if hasattr(task, "hooks"):
                task.hooks.close()


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(benches, "run_trial", run_here)

    def write(text, name="train.py"):
        (tmp_path / name).write_text(textwrap.dedent(text))
        return Command(name)

    return write


class Surveyed:
    """A program's candidates, each of which can be tried by its name."""

    def __init__(self, command, findings):
        self.bench = bench = benches.Bench(command, math.inf, lambda label: None)
        diagnosis = findings(bench.scout(12).diagnosis)
        surveyed = bench.run("", Surveyor(bench.window, diagnosis, list(bench.files), ()), bench.plain)
        self.search = Search(bench, surveyed, 0.1, False)
        self.candidates = {candidate.name: candidate for candidate in surveyed.candidates}

    def lines(self, *names):
        """Those that the edits remove and add, once the edited program has been found to agree."""
        choice = tuple(self.candidates[name] for name in names)
        assert [candidate.obstacle for candidate in choice] == [""] * len(choice)
        evidence = self.bench.witness("", self.search.version(choice))
        verdict = self.search.referee.of(evidence, 0.1 if any(c.traits.lossy for c in choice) else None)
        assert verdict.status == "agrees", verdict.reason
        return [line for line in self.search.patch(choice).diff.splitlines()[2:] if line[0] in "+-"]


@pytest.fixture
def surveyed(script):
    return lambda text, findings=lambda diagnosis: diagnosis: Surveyed(script(text), findings)
