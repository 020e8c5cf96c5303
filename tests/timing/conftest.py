import random

import pytest

from labkit.core import clock
from labkit.timing import progress


class FakeClock:
    """Time passes only when a variant says so."""

    def __init__(self):
        self.time, self.random = 0.0, random.Random(0)

    def costing(self, seconds, noise=0.0):
        def variant(*args):
            cost = seconds() if callable(seconds) else seconds
            self.time += cost * self.random.lognormvariate(0, noise)

        return variant


@pytest.fixture
def fake(monkeypatch):
    fake = FakeClock()
    monkeypatch.setattr(clock, "now", lambda: fake.time)
    monkeypatch.setattr(progress, "DELAY_S", 1e9)
    monkeypatch.setenv("LABKIT_BUDGET_SCALE", "1")
    return fake
