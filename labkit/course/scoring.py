"""Exercises: how one is defined, and how an answer is scored. Passing never depends on a time."""

from __future__ import annotations

import dis
import pkgutil
import secrets
import textwrap
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import pairwise
from numbers import Number
from types import FunctionType
from typing import Any, Literal

import torch

from labkit.core.agreement import difference
from labkit.core.settings import preserved_state
from labkit.course import progress
from labkit.course.output import show
from labkit.units import plural
from labkit.views.base import render


@dataclass(frozen=True)
class Mark:
    criterion: str
    passed: bool
    detail: str
    hint: str = ""  # folded, for a failure whose cause the learner is meant to find


NO_RETURN = "Your function returned `None`. Does it end with a `return`?"


def _kind(value: Any) -> str:
    kinds = {"a tensor": torch.Tensor, "a list": list | tuple, "a dict": dict, "a number": Number}
    return next(
        (name for name, kind in kinds.items() if isinstance(value, kind)), f"a {type(value).__name__}"
    )


def _wrong_form(got: Any, want: Any) -> str | None:
    """Advice if `got` is not even the right kind of thing. An exercise's own is about wrong values."""
    if got is None and want is not None:
        return NO_RETURN
    single = [v for v in (got, want) if isinstance(v, Number) or isinstance(v, torch.Tensor) and not v.dim()]
    if len(single) == 2:
        return None
    if isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor):
        shapes = f"Yours has shape {list(got.shape)}, and it should have {list(want.shape)}."
        return None if got.shape == want.shape else shapes
    if _kind(got) != _kind(want):
        return f"Yours is {_kind(got)}, and it should be {_kind(want)}."
    if isinstance(want, list | tuple):
        if len(got) != len(want):
            return f"Yours has {plural(len(got), 'item')}, and it should have {len(want)}."
        forms = (
            (n, _wrong_form(a, b)) for n, (a, b) in enumerate(zip(got, want, strict=True)) if a is not None
        )
        return next((f"Look at item {n}. {form}" for n, form in forms if form), None)
    return None


class Judge:
    """Collects the marks of one attempt. Each method returns whether its criterion was met."""

    def __init__(self) -> None:
        self._marks: dict[str, Mark] = {}

    @property
    def marks(self) -> tuple[Mark, ...]:
        return tuple(self._marks.values())

    def passed(self, criterion: str) -> bool:
        """Whether the criterion has been met on every input so far."""
        return criterion not in self._marks or self._marks[criterion].passed

    def _mark(self, criterion: str, passed: bool, detail: str, hint: str = "") -> bool:
        """A criterion that is tried on several inputs keeps its first failure."""
        if self.passed(criterion):
            self._marks[criterion] = Mark(criterion, passed, detail.strip(), "" if passed else hint)
        return passed

    def require(self, criterion: str, condition: Any, advice: str = "", hint: str = "") -> bool:
        return self._mark(criterion, bool(condition), "" if condition else advice, hint)

    def remark(self, criterion: str, detail: str) -> None:
        """A figure that is shown beside the marks and cannot fail, such as a time."""
        self._mark(criterion, True, detail)

    def same(
        self,
        criterion: str,
        got: Any,
        want: Any,
        advice: str = "",
        rtol: float | None = None,
        atol: float | None = None,
    ) -> bool:
        problem = difference(got, want, rtol, atol, "Yours")
        return self.require(criterion, problem is None, _wrong_form(got, want) or f"{problem}. {advice}")

    def at_most(
        self,
        criterion: str,
        count: float,
        limit: float,
        advice: str = "",
        format: Callable[[Any], str] = "{:,}".format,
    ) -> bool:
        detail = f"{format(count)}, and the limit is {format(limit)}."
        return self._mark(criterion, count <= limit, detail if count <= limit else f"{detail} {advice}")


Trial = Callable[[Any, Judge], None]


@dataclass(frozen=True)
class Exercise:
    trial: Trial
    hints: tuple[str, ...]
    solution: str
    explanation: str
    returns: bool = True  # False if an answer may do all its work on its arguments


@dataclass(frozen=True)
class Score:
    status: Literal["passed", "failed", "not yet"]
    marks: tuple[Mark, ...] = ()
    traceback: str = ""

    def __str__(self) -> str:
        marks = (f"{'✓' if mark.passed else '✗'} {mark.criterion}: {mark.detail}" for mark in self.marks)
        return "\n".join([self.status, *marks])


_EXERCISES: dict[str, Exercise] = {}


def exercise(
    name: str, *, hints: Sequence[str], solution: str, explanation: str, returns: bool = True
) -> Callable[[Trial], Trial]:
    """Register `trial(answer, judge)`, which tries the answer on random inputs."""

    def register(trial: Trial) -> Trial:
        _EXERCISES[name] = Exercise(
            trial, tuple(hints), textwrap.dedent(solution).strip(), explanation, returns
        )
        return trial

    return register


def exercises() -> dict[str, Exercise]:
    package = import_module("labkit.course.exercises")
    for module in pkgutil.iter_modules(package.__path__):
        import_module(f"{package.__name__}.{module.name}")
    return _EXERCISES


def _is_empty(answer: Any) -> bool:
    """Whether the answer is `...`, or a function whose body is only that, `pass` or a docstring."""
    code = getattr(answer, "__code__", None)
    if code is None:
        return answer is ...
    steps = [
        step for step in dis.get_instructions(code) if step.opname not in ("RESUME", "NOP", "RETURN_VALUE")
    ]
    return all(step.opname in ("LOAD_CONST", "RETURN_CONST") and step.argval is None for step in steps)


def _returns_a_value(function: Any) -> bool:
    """Whether a function has a `return` with something other than `None` after it."""
    steps = list(dis.get_instructions(function))
    return any(
        step.opname == "RETURN_VALUE"
        and (before.opname != "LOAD_CONST" or before.argval is not None)
        or step.opname == "RETURN_CONST"
        and step.argval is not None
        for before, step in pairwise(steps)
    )


def _forgets_to_return(answer: Any, exercise: Exercise) -> bool:
    should = exercise.returns and isinstance(answer, FunctionType)
    return should and not _returns_a_value(answer)


def _is_unwritten(error: BaseException | None) -> bool:
    """A stub's NotImplementedError has no message. Torch's own, for a missing kernel, has one."""
    if isinstance(error, NotImplementedError) and not error.args:
        return True
    return error is not None and _is_unwritten(error.__cause__)


def score(name: str, answer: Any, seed: int | None = None) -> Score:
    """Try an answer on inputs that are new each time, unless `seed` fixes them."""
    if name not in exercises():
        raise KeyError(f"There is no exercise {name!r}. Choose from {sorted(_EXERCISES)}.")
    if _is_empty(answer):
        return Score("not yet")
    judge, trace = Judge(), ""
    with preserved_state(), torch.enable_grad():
        torch.manual_seed(secrets.randbits(31) if seed is None else seed)
        try:
            _EXERCISES[name].trial(answer, judge)
        except Exception as error:
            if _is_unwritten(error):
                return Score("not yet")
            judge.require("Runs without an error", False, f"{type(error).__name__}: {error!s:.300}")
            trace = traceback.format_exc()
    if _forgets_to_return(answer, _EXERCISES[name]) and not all(mark.passed for mark in judge.marks):
        return Score("failed", (Mark("Returns its result", False, NO_RETURN),), trace)
    return Score("passed" if all(mark.passed for mark in judge.marks) else "failed", judge.marks, trace)


def solves(name: str, answer: Any) -> bool:
    """Whether the answer passes, for a cell that goes on to use it."""
    return score(name, answer).status == "passed"


def check(name: str, answer: Any) -> None:
    """Score the answer and show the result, with hints and a folded solution."""
    result = score(name, answer)

    def count(record: progress.Record) -> None:
        if not record.get("solved"):
            tries = record.get("tries")
            record["tries"] = (tries if isinstance(tries, int) else 0) + (result.status != "not yet")
            record["solved"] = result.status == "passed"

    progress.current().edit_entry("exercises", name, count)
    show(render("exercise.html", score=result, exercise=_EXERCISES[name]), str(result))
