"""`compare` and `sweep`: their arguments, and the results that they make of a race."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Real
from typing import Any

import torch

from labkit.core.agreement import Tolerance
from labkit.core.clock import scaled
from labkit.core.interrupts import guarded, raise_if_stopped, run_interruptibly
from labkit.core.schedulers import naming_finished_schedulers
from labkit.core.settings import preserved_state
from labkit.machine.load import threads_to_feed, watching_load
from labkit.timing.inputs import Arguments
from labkit.timing.progress import advance, progress_bar
from labkit.timing.results import Comparison, Sweep
from labkit.timing.rounds import Race, Variants
from labkit.timing.stopping import UntilBudget, UntilPrecise


def is_between(value: Any, low: float, high: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and low < float(value) < high


def require_budget(budget_s: Any) -> None:
    if not is_between(budget_s, 0, math.inf):
        raise ValueError(
            f"budget_s must be a positive, finite number of seconds, such as 2. Got {budget_s!r}."
        )


def _validate(variants: Any, inputs: Any, budget_s: Any, precision: Any) -> None:
    example = "as in {'old': f, 'new': g}"
    if not isinstance(variants, Mapping):
        raise TypeError(f"variants must map names to callables, {example}. Got a {type(variants).__name__}.")
    if not variants:
        raise ValueError(f"There are no variants to compare. Pass at least one, {example}.")
    for name, fn in variants.items():
        if not isinstance(name, str):
            raise TypeError(f"The variant name {name!r} is not a string. Name each variant, {example}.")
        if not callable(fn):
            raise TypeError(
                f"Variant {name!r} is a {type(fn).__name__}, which is not callable. "
                "Pass the function itself, or `lambda: f(x)`, not the result f(x)."
            )
    if not callable(inputs):
        raise TypeError(
            "inputs must be a callable that returns the arguments, as in `inputs=lambda: (x, y)`."
        )
    require_budget(budget_s)
    if precision is not None and not is_between(precision, 0, 1):
        raise ValueError(f"precision must be between 0 and 1, such as 0.02 for ±2%. Got {precision!r}.")


def _names(option: str, chosen: Collection[str], variants: Variants) -> tuple[str, ...]:
    names = (chosen,) if isinstance(chosen, str) else tuple(chosen)
    if unknown := [name for name in names if name not in variants]:
        raise ValueError(f"{option} names {unknown[0]!r}, which is no variant. Choose from {list(variants)}.")
    return names


@naming_finished_schedulers
@guarded
def compare(
    variants: Variants,
    *,
    inputs: Callable[[], Arguments] | None = None,
    budget_s: float = 2.0,
    precision: float | None = None,
    check: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    title: str = "",
    progress: bool = True,
    restore: bool = False,
    lossy: Collection[str] = (),
    floors: Collection[str] = (),
) -> Comparison:
    """Race callables against the first of them.

    `inputs()` returns the argument tuple, or a dict of keyword arguments, and is never timed. `budget_s` is
    the time spent on rounds after the warm-up; slow variants overrun it to finish six. An interrupt returns
    the rounds finished so far.

    With `restore=True` every call starts from the same state, shared weights and gradients are compared too,
    and all that the variants can reach is put back. `lossy` names variants whose error is measured and shown.
    `floors` names those that do only part of the work, and so are timed and not checked.

    With `precision=0.02` the race ends as soon as each interval is within 2% of its estimate, and `budget_s`
    is the most that it may take. A variant that clearly takes over twice the baseline's time drops out.
    """
    raise_if_stopped()
    inputs = tuple if inputs is None else inputs
    _validate(variants, inputs, budget_s, precision)
    lossy, floors = _names("lossy", lossy, variants), _names("floors", floors, variants)
    if len(set(floors)) == len(variants):
        raise ValueError("Every variant is listed in floors. Leave out those that do the whole work.")
    rule = UntilBudget() if precision is None else UntilPrecise(precision)
    budget_s, interrupted = scaled(budget_s), False
    # The first of these is the reference of the check, so an exact variant comes before any lossy one.
    checked = sorted((name for name in variants if name not in floors), key=lossy.__contains__)
    with (
        preserved_state(),
        progress_bar(title or "Timing", progress) as bar,
        Race(variants, inputs, restore) as race,
    ):
        compared, errors = race.start(checked if check else [], Tolerance(rtol, atol), lossy)
        race.warm_up(functools.partial(advance, bar, 0))
        with watching_load(threads_to_feed(*race.devices)) as load:
            try:
                race.run(budget_s, rule, functools.partial(advance, bar))
            except KeyboardInterrupt:
                if not race.rounds:
                    raise
                interrupted = True
    return Comparison(
        timings={name: race.timing(name) for name in variants},
        title=title,
        device=", ".join(map(str, race.devices)) or "cpu",
        threads=torch.get_num_threads(),
        checked=bool(compared) and all(compared.values()),
        interrupted=interrupted,
        precision=precision,
        compared=compared,
        errors=errors,
        floors=floors,
        restored=restore,
        changed_weights=race.changed_weights(),
        notes=race.notes(),
        disturbed=load.cause,
    )


@naming_finished_schedulers
@guarded
def sweep(
    variants: Variants | Callable[[Any], Variants],
    values: Iterable[Any],
    *,
    inputs: Callable[[Any], Arguments] | None = None,
    parameter: str = "size",
    budget_s: float = 0.3,
    precision: float | None = None,
    check: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    title: str = "",
    progress: bool = True,
    restore: bool = False,
    lossy: Collection[str] = (),
    floors: Collection[str] = (),
) -> Sweep:
    """`compare` at each value, for `budget_s` each.

    `inputs(value)` returns the argument tuple. `variants` may be a function of the value too.
    """
    values = tuple(values)
    if not values:
        raise ValueError(f"There are no values of {parameter} to sweep. Pass a list such as [64, 256, 1024].")
    if inputs is not None and not callable(inputs):
        raise TypeError("inputs must be a function of the value, as in `inputs=lambda n: (torch.randn(n),)`.")
    race = functools.partial(
        compare, budget_s=budget_s, precision=precision, check=check, rtol=rtol, atol=atol, progress=False
    )
    race = functools.partial(race, restore=restore, lossy=lossy, floors=floors)
    done: list[Comparison] = []
    with preserved_state(), progress_bar(title or "Sweeping", progress) as bar:
        for value in values:
            label = f"{parameter} = {value}"
            try:
                chosen = run_interruptibly(variants, value) if callable(variants) else variants
                done.append(race(chosen, inputs=inputs and functools.partial(inputs, value), title=label))
            except KeyboardInterrupt:
                if not done:
                    raise
                break
            except Exception as error:
                error.add_note(f"The sweep was at {label}.")
                raise
            if done[-1].interrupted:
                break
            advance(bar, len(done) / len(values))
    interrupted = len(done) < len(values) or done[-1].interrupted
    disturbed = next((comparison.disturbed for comparison in done if comparison.disturbed), "")
    return Sweep(parameter, values[: len(done)], tuple(done), title, interrupted, disturbed)
