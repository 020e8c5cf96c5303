"""A real SIGINT at any moment ends the instrument, and leaves the user's state and the process whole."""

import gc
import os
import signal
import sys
import time

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

from labkit import xray
from labkit.core import interrupts, snapshot
from labkit.core.frames import is_labkit
from labkit.internals import autograd
from labkit.internals.profiler import profiler_is_running
from labkit.machine.processes import run_python
from tests.contract.training import EVERY, REPEATING, Trainer, assert_identical

MOMENTS = 6


def machinery():
    return [
        *(signal.getsignal(signal.SIGINT), sys.gettrace(), sys.stdout, os.fstat(2).st_ino, gc.isenabled()),
        *(torch.is_grad_enabled(), profiler_is_running(), autograd.active_modes(), autograd.top_hooks()),
        *(saved_tensors_hooks.__enter__, torch.autograd._engine_run_backward, Trainer.learn.__code__),
        torch.overrides._get_current_function_mode_stack(),
        *(vars(torch.nn.Module)["_compiled_call_impl"], sys.getswitchinterval()),
    ]


def run_interrupted(job, moment):
    """Send SIGINT as the labkit function number `moment` starts. Returns their count, and how it ended."""
    started, stopped = 0, False

    def on_event(frame, event, _):
        nonlocal started
        if event == "call" and is_labkit(frame.f_code.co_filename):
            started += 1
            if started == moment:
                signal.raise_signal(signal.SIGINT)

    interrupts.hide_from_dynamo(on_event.__code__)
    sys.setprofile(on_event)
    try:
        stopped = getattr(job(), "interrupted", False)
    except KeyboardInterrupt:
        stopped = True
    finally:
        sys.setprofile(None)
    return started, stopped


@pytest.mark.parametrize("name", [name for name in EVERY if name != "compare, sharing"])
def test_at_any_moment(name, monkeypatch, pytestconfig):
    monkeypatch.setenv(
        "LABKIT_BUDGET_SCALE", "1e-9"
    )  # the fewest rounds, so that each run makes the same calls
    trainer = Trainer()

    def job():
        return EVERY[name](trainer.learn if name != "compiled_graph" else trainer.parts["models"][0], *rows)

    rows = [trainer.data.rows] * (name == "compiled_graph")
    trainer.learn(), job()
    total, _ = run_interrupted(job, 0)
    moments = MOMENTS if pytestconfig.getoption("thorough") else MOMENTS // 2
    for moment in [*range(1, total, total // moments), total - 200, total - 3]:
        state, before = trainer.state(), machinery()
        started, stopped = run_interrupted(job, moment)
        assert stopped or started < moment, moment
        assert machinery() == before, moment
        if name in REPEATING:
            assert_identical(trainer.state(), state)


@pytest.mark.parametrize("name", REPEATING)
@pytest.mark.parametrize("by_signal", [True, False])
def test_while_the_state_is_put_back(name, by_signal, monkeypatch):
    trainer, refill, sent = Trainer(), snapshot._mapping, []
    before = trainer.state()

    def interrupted_half_way(mapping):
        def write(items):
            dict.clear(mapping) if type(mapping) is dict else None
            if by_signal:  # every time, as an impatient user would
                signal.raise_signal(signal.SIGINT)
            elif not sent:
                sent.append(True)
                raise KeyboardInterrupt
            refill(mapping).write(items)

        return refill(mapping)._replace(write=write)

    monkeypatch.setattr(snapshot, "_mapping", interrupted_half_way)
    with pytest.raises(KeyboardInterrupt):
        REPEATING[name](trainer.learn)
    assert_identical(trainer.state(), before)


def test_a_call_that_never_ends_can_be_stopped_after_an_import(tmp_path, monkeypatch):
    (tmp_path / "slow_import.py").write_text(
        "import signal\nsignal.raise_signal(signal.SIGINT)\nwhole = True"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def forever():
        import slow_import  # noqa: F401

        while True:
            time.sleep(0.001)

    with pytest.raises(KeyboardInterrupt):
        xray(forever)
    assert sys.modules.pop("slow_import").whole


DURING_THE_FIRST_IMPORT = """
import signal, sys, torch, labkit

class Finder:
    def find_spec(self, name, path=None, target=None):
        if name == "torch._dynamo.variables.torch":
            signal.raise_signal(signal.SIGINT)

instrument, x = getattr(labkit, sys.argv[1]), torch.ones(2, requires_grad=True)
options = {"backend": "eager"} if sys.argv[1] == "compiled_graph" else {}
step = lambda x: torch.optim.SGD([x]) and x.exp().sum()
assert "torch._dynamo" not in sys.modules
sys.meta_path.insert(0, Finder())
try:
    instrument(step, x, **options)
except KeyboardInterrupt:
    print("stopped", float(torch.compile(lambda x: x.sin() + 1, backend="eager")(torch.zeros(1))))
"""


@pytest.mark.parametrize("name", ["advise", "blame", "compiled_graph", "xray"])
def test_during_the_first_import_of_the_compiler(name):
    assert run_python(DURING_THE_FIRST_IMPORT, args=[name], timeout_s=300).split() == ["stopped", "1.0"]
