import gc
import importlib
import os
import signal
from contextlib import suppress
from types import FunctionType

import pytest
from hypothesis import settings

pytest_plugins = ["tests.executed"]

# Tests assert structure and never a time, so the races in notebooks can be short.
os.environ.setdefault("LABKIT_BUDGET_SCALE", "0.05")
# The notebooks run in their own folder, where no progress file belongs.
os.environ["LABKIT_PROGRESS"] = "off"
# A spinning OpenMP thread that shares its core costs milliseconds an operator. Read when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# A shell starts a job in the background with Ctrl-C ignored, and some tests wait for one.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


LARGE_LIBRARIES = ["torch._inductor.compile_fx", "plotly.graph_objects", "transformers.trainer", "lightning"]


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests that are too slow for CI")


def pytest_configure(config):
    """Instruments collect garbage and search all objects, and these libraries have a million of those."""
    if hasattr(config, "workerinput"):  # under `make test`, which needs them all sooner or later
        for name in LARGE_LIBRARIES:
            with suppress(ImportError):
                importlib.import_module(name)
        # The compiler's isolation looks for some of torch's own functions, so those must still be listed.
        homes, listed = ("torch.optim", "torch.nn", "torch._dynamo.external_utils"), gc.get_objects
        kept = [f for f in listed() if type(f) is FunctionType and str(f.__module__).startswith(homes)]
        gc.get_objects = lambda: listed() + kept
        gc.freeze()


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("thorough") and not item.config.getoption("thorough"):
        pytest.skip("needs --thorough")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("compiler"):
        from labkit import host

        if not (feature := host("cpu").compile):
            pytest.skip(feature.reason)


@pytest.fixture(autouse=True, scope="module")
def quiet_machine():
    """The other test process would add the warning about load to results, and make short races wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("labkit.machine.load.cores_left_since", lambda before: None)
        yield
