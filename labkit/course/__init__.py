"""The teaching kit that the notebooks use.

lesson        `begin` and `finish`
prediction    a question, its buttons and the learner's guess
options       the rules that turn a measurement into one of a question's options
measurement   `measuring`, `timing` and `reveal`, which tie a measurement to its question
cells/        follows the running cells: edits, Stop, and times from a busy machine
scoring       exercises, which stand in exercises/
progress      the progress file. overview shows it on the start page
drawings/     the diagrams
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

# Names load on first use, so the start page shows progress without the time and memory that torch takes.
_MODULES = {
    "core.devices": ["synchronize"],
    "core.settings": ["using_threads"],
    "course.cells.current": ["as_it_ran"],
    "course.drawings": ["diagram"],
    "course.errors": ["expect_error"],
    "course.explorer": ["explore"],
    "course.lesson": ["begin", "finish"],
    "course.measurement": ["measuring", "reveal", "timing"],
    "course.optional": ["available", "compiled", "has_gpu"],
    "course.options": ["Fastest", "Interval", "Largest", "Ranges", "Which"],
    "course.output": ["note"],
    "course.overview": ["show_progress"],
    "course.prediction": ["predict"],
    "course.scoring": ["check", "solves"],
    "course.sentences": ["conclude", "in_words", "speedup_in_words"],
    "internals.profiler": ["without_profiler_chatter"],
    "machine.ceilings": ["format_rate"],
    "views.charts": ["bars", "lines", "speedups"],
    "views.lanes": ["timeline"],
    "views.memory": ["memory_bars"],
    "views.plain": ["bar_table", "show_code", "table"],
    "views.xray": ["points_on_the_roofline"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'labkit.course' has no attribute {name!r}")
    return getattr(import_module(f"labkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
