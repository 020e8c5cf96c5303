import runpy
import sys
import textwrap

import pytest
import torch

from labkit import diagnose
from labkit.core import clock
from labkit.core.settings import preserved_state
from labkit.recording import inspection, roofs, sampling
from labkit.recording.data import Sample

HEADER = "import copy, time, numpy as np, torch, torch.nn.functional as F; from torch import nn\n"


@pytest.fixture
def script(tmp_path):
    """Writes a program, whose first line holds the usual imports."""

    def write(source, name="train.py"):
        (tmp_path / name).write_text(HEADER + textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        return tmp_path / name

    return write


@pytest.fixture
def run(script):
    """Diagnoses a program, and returns the result and the program's variables."""

    def diagnosed(source, **variables):
        with preserved_state(), diagnose() as watching:
            torch.manual_seed(0)
            found = runpy.run_path(str(script(source)), variables, "__main__")
        return watching.result, found

    return diagnosed


@pytest.fixture
def spend(monkeypatch):
    """A fake clock that only `spend(seconds)` moves, and which takes one sample of its caller's stack."""
    time, samplers = [0.0], []
    monkeypatch.setattr(clock, "now", lambda: time[0])
    monkeypatch.setattr(inspection, "_NO_OPERATOR_S", -1)  # on this clock, operators take no time
    monkeypatch.setattr(sampling.Sampler, "start", lambda sampler: samplers.append(sampler))
    monkeypatch.setattr(roofs, "_flops_per_s", lambda *_: 1e11)  # nor can the machine be measured
    monkeypatch.setattr(roofs, "_ladder", lambda *_: ((2**20, 1e10),))
    monkeypatch.setattr(roofs, "_crowding", lambda *_: 1.0)

    def spend(seconds):
        time[0] += seconds / 2
        samplers[-1].samples.add(Sample(time[0], seconds, samplers[-1]._stacks.here(sys._getframe(1))))
        time[0] += seconds / 2

    # As a library's function, so that its own lines are not taken for the user's.
    spend.__code__ = spend.__code__.replace(co_filename="<frozen fake clock>")
    return spend
