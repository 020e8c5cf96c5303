"""Instruments that show why PyTorch code is fast or slow."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from labkit.core.results import TooLarge
    from labkit.diagnosis import diagnose, side_by_side
    from labkit.diagnosis.regression import check
    from labkit.graphs import autograd_graph, compiled_graph, jit_graph
    from labkit.inplace import advise, blame
    from labkit.layers import xray
    from labkit.machine import host
    from labkit.memory import footprint, forecast, largest_batch
    from labkit.saving import load, save
    from labkit.timing import ResultsDiffer, compare, sweep
    from labkit.tuning import tune
    from labkit.views import plot

__all__ = [
    "ResultsDiffer",
    "TooLarge",
    "advise",
    "autograd_graph",
    "blame",
    "check",
    "compare",
    "compiled_graph",
    "diagnose",
    "footprint",
    "forecast",
    "host",
    "jit_graph",
    "largest_batch",
    "load",
    "plot",
    "save",
    "side_by_side",
    "sweep",
    "tune",
    "xray",
]

# Names load on first use, so `labkit --help` does not wait for torch and a bare server needs no plotly.
_HOMES = {
    "ResultsDiffer": "timing",
    "TooLarge": "core.results",
    "advise": "inplace",
    "autograd_graph": "graphs",
    "blame": "inplace",
    "check": "diagnosis.regression",
    "compare": "timing",
    "compiled_graph": "graphs",
    "diagnose": "diagnosis",
    "footprint": "memory",
    "forecast": "memory",
    "host": "machine",
    "jit_graph": "graphs",
    "largest_batch": "memory",
    "load": "saving",
    "plot": "views",
    "save": "saving",
    "side_by_side": "diagnosis",
    "sweep": "timing",
    "tune": "tuning",
    "xray": "layers",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'labkit' has no attribute {name!r}")
    return getattr(import_module(f"labkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(ipython: Any) -> None:
    """Register the rich views and the cell magics. IPython calls this on `%load_ext labkit`."""
    from labkit.course import cpp_magic, magic
    from labkit.views import register

    register(ipython)
    magic.register(ipython)
    cpp_magic.register(ipython)
