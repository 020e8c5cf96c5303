import pytest

from tests.layers.made_up import CEILINGS


@pytest.fixture(autouse=True)
def known_ceilings(monkeypatch):
    monkeypatch.setattr("labkit.layers.examine.ceilings", lambda device, dtype: CEILINGS)
