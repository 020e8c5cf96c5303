import pytest
import torch

from labkit.core.devices import Cpu
from labkit.tuning import search
from labkit.tuning.remedies import MENU, switches


@pytest.fixture
def only():
    """The arguments with which `tune` tries just these remedies."""
    return lambda *names: {"without": [r.name for r in MENU if r.name not in names], "budget_s": 1e6}


@pytest.fixture(autouse=True)
def short_races(monkeypatch):
    monkeypatch.setattr(search, "RACE_S", 1e-9)


@pytest.fixture
def always_a_winner(monkeypatch):
    """Tests assert no time, so here every remedy that is timed counts as faster, and is kept."""
    monkeypatch.setattr("labkit.timing.statistics.Speedup.verdict", "faster")
    neighbours = search.Search._neighbours
    monkeypatch.setattr(
        search.Search,
        "_neighbours",
        lambda self: (c for c in neighbours(self) if len(c.remedies) > len(self.best.remedies)),
    )
    monkeypatch.setattr(switches, "usable_cores", lambda: 2)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def quick_compiler(monkeypatch):
    """Dynamo alone, since Inductor takes many seconds for each graph."""
    real = torch.compile
    monkeypatch.setattr(Cpu, "may_compile", lambda self: True)
    monkeypatch.setattr(torch, "compile", lambda fn, **options: real(fn, backend="eager"))
