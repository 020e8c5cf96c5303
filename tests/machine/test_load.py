"""Every timed result says so if other programs took its cores."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

import labkit
from labkit.core.settings import using_threads
from labkit.machine import load
from labkit.machine.load import Reading, threads_to_feed, watching_load
from labkit.reproduce.rows import Row
from labkit.views import html
from labkit.views.xray import roofline
from labkit.workloads.hardware import race_threads
from tests.layers.made_up import CEILINGS

CAUSE = "Other programs left 0.6 cores free, of the 2 needed."


@pytest.fixture
def quiet_machine():
    """Takes the place of the fixture that hides the load from all other tests."""


@pytest.fixture
def machine(monkeypatch):
    """Counters for two cores, of which other programs leave `free`. Time passes only in `time.sleep`."""
    state = SimpleNamespace(free=2.0, wall=0.0, idle=0.0)

    def sleep(seconds):
        state.wall, state.idle = state.wall + seconds, state.idle + state.free * seconds

    state.sleep = sleep
    monkeypatch.setattr(load, "time", state)
    monkeypatch.setattr(load, "read_load", lambda: Reading(state.wall, 0, state.idle, state.wall))
    monkeypatch.setattr(load, "usable_cores", lambda: 2)
    monkeypatch.setattr(load, "_recent", [])
    monkeypatch.setattr("labkit.layers.examine.ceilings", lambda device, dtype: CEILINGS)
    with using_threads(2):
        yield state


def cause_after(machine, seconds, threads=None):
    with watching_load(threads) as watch:
        machine.sleep(seconds)
    return watch.cause


def test_the_cores_needed_are_the_threads_up_to_all_that_there_are(machine):
    assert cause_after(machine, 1) == cause_after(machine, 1, threads=64) == ""
    machine.free = 1.0
    assert cause_after(machine, 1, threads_to_feed("cuda")) == ""
    machine.free = 0.6
    assert cause_after(machine, 1, threads_to_feed("cpu")) == cause_after(machine, 1, threads=64) == CAUSE


def test_a_short_block_waits_to_be_judged_unless_the_recent_past_tells(machine):
    machine.free = 0.6
    assert [cause_after(machine, 0.001) for _ in range(20)] == [CAUSE] * 20
    assert machine.wall < 2 * load.SHORTEST_S
    machine.sleep(60)
    machine.free = 2.0
    assert cause_after(machine, 0.001) == ""


def test_the_threads_needed_are_the_most_that_any_variant_used(machine):
    def on_two():
        torch.set_num_threads(2)
        torch.set_num_threads(1)

    machine.free, setter = 1.0, torch.set_num_threads
    with using_threads(1):
        assert labkit.compare({"one": int}, budget_s=0.01).disturbed == ""
        assert "of the 2 needed" in labkit.compare({"two": on_two}, budget_s=0.01).disturbed
        assert "of the 2 needed" in race_threads(int, [1, 2], budget_s=0.01).disturbed
        with watching_load() as outer:
            cause_after(machine, 1, threads=2)
    assert "of the 2 needed" in outer.cause and torch.set_num_threads is setter


def train():
    model = nn.Linear(8, 8)
    for _ in range(6):
        model(torch.ones(8, 8)).sum().backward()


TIMED = {
    "compare": lambda: labkit.compare({"a": int, "b": int}, budget_s=0.01),
    "sweep": lambda: labkit.sweep({"a": int}, [1, 2], budget_s=0.01),
    "xray": lambda: labkit.xray(torch.add, torch.ones(8), torch.ones(8), budget_s=0.01),
    "tune": lambda: labkit.tune(torch.exp, torch.ones(8), without=["torch.compile", "threads"], budget_s=1e3),
    "diagnose": lambda: labkit.diagnose(train),
    "side_by_side": lambda: labkit.side_by_side(*[labkit.diagnose(train)] * 2),
}


@pytest.mark.parametrize("free", [0.6, 2.0])
@pytest.mark.parametrize("kind", TIMED)
def test_each_form_of_a_result_warns_if_and_only_if_the_machine_was_busy(kind, free, machine, tmp_path):
    machine.free, busy = free, free < 1
    result = TIMED[kind]()
    assert result.disturbed == (CAUSE if busy else "")
    page, chart = labkit.save(result, tmp_path / "page.html"), labkit.plot(result)
    drawn = " ".join(note.text.replace("<br>", " ") for note in chart.layout.annotations)
    for form in (str(result), str(labkit.load(page)), drawn):
        assert (f"Do not trust this result. {CAUSE}" in form) == busy
    assert chart.layout.meta == ({"noisy": CAUSE} if busy else None)
    for markup in (html(result), page.read_text("utf-8")):
        assert (f'lk-warn">Do not trust this result. {CAUSE}</div>' in markup) == busy
        assert (f'<i hidden data-noisy="{CAUSE}"></i>' in markup) == busy


def test_an_unresolved_verdict_is_shown_and_saved(machine, tmp_path):
    ray = TIMED["xray"]()
    ray = replace(ray, diagnosis=replace(ray.diagnosis, verdict="unresolved"))
    ray = labkit.load(labkit.save(ray, tmp_path / "ray.json"))
    assert "Verdict: unresolved (" in str(ray) and '"lk-x-word">unresolved<' in html(ray)
    assert roofline({"add": ray}).data[-1].marker.symbol == "x"


def test_what_is_made_of_a_disturbed_result_warns_too(machine):
    machine.free = 0.6
    assert roofline({"add": TIMED["xray"]()}).layout.meta == {"noisy": CAUSE}
    assert CAUSE in Row.of("a case", TIMED["compare"](), "b", note="a note").note


@pytest.mark.skipif(not hasattr(psutil.Process, "cpu_affinity"), reason="needs CPU affinity")
def test_a_real_neighbour_on_the_only_core_is_noticed():
    """A process counts its children as its own work, so this one is hidden from it."""
    spin = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    me = psutil.Process()
    allowed = me.cpu_affinity()
    with subprocess.Popen(spin, stdout=subprocess.PIPE) as neighbour, pytest.MonkeyPatch.context() as patch:
        try:
            neighbour.stdout.readline()
            patch.setattr(psutil.Process, "children", lambda self, recursive: [])
            psutil.Process(neighbour.pid).cpu_affinity(allowed[:1])
            me.cpu_affinity(allowed[:1])
            patch.setattr(load, "_recent", [])
            race = labkit.compare({"a": int}, budget_s=0.01)
        finally:
            neighbour.kill()
            me.cpu_affinity(allowed)
    assert "of the 1 needed" in race.disturbed
