"""`tune`: its arguments, and the result that it makes of a search."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, overload

import torch

from labkit.core import clock
from labkit.core.call import Call, require_callable
from labkit.core.interrupts import guarded, raise_if_stopped
from labkit.core.reach import instances, reach
from labkit.core.schedulers import finished_scheduler
from labkit.core.trees import device_of
from labkit.timing import Speedup
from labkit.timing.progress import DELAY_S, advance, progress_bar
from labkit.timing.race import is_between, require_budget
from labkit.trials.order import Command
from labkit.tuning.bench import bench_for
from labkit.tuning.choices import AS_IT_IS, Choice
from labkit.tuning.programs.instrument import Options, tune_program
from labkit.tuning.programs.result import ProgramTuning
from labkit.tuning.remedies import MENU, Remedy
from labkit.tuning.result import OUT_OF_TIME, Trial, Tuning
from labkit.tuning.search import Search
from labkit.units import format_seconds

MOST_ERROR = 0.1  # of a lossy remedy, unless `lossy` is a number


def menu_without(without: Collection[str]) -> list[type[Remedy]]:
    names = [without] if isinstance(without, str) else list(without)
    if unknown := [name for name in names if name not in [kind.name for kind in MENU]]:
        raise ValueError(
            f"without names {unknown[0]!r}, which is no remedy. Choose from {[kind.name for kind in MENU]}."
        )
    return [kind for kind in MENU if kind.name not in names]


def _validate(step: Any, lossy: Any, budget_s: Any) -> None:
    if not isinstance(step, str | os.PathLike):
        require_callable(step, "tune")
    require_budget(budget_s)
    if not isinstance(lossy, bool) and not is_between(lossy, 0, 1):
        raise ValueError(f"lossy must be True, False or the largest error, such as 0.02. Got {lossy!r}.")
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        raise RuntimeError(
            "tune cannot run in several ranks, which would take different numbers of steps and wait for "
            "each other for ever. Tune in one process, and paste the result's code."
        )


def _notes(search: Search) -> list[str]:
    step, notes = search.bench.step, search.bench.repeats.snapshot.notes()
    if any(trial.reason == OUT_OF_TIME for trial in search.trials.values()):
        compiling = any(
            r.slow_to_start for c, t in search.trials.items() for r in c.remedies if not t.speedup
        )
        notes.append(
            "To try the rest, pass a larger `budget_s`. "
            f"A trial of this step takes {format_seconds(search.seconds_of_a_trial)} or more"
            + (", and compiling can take minutes." if compiling else ".")
        )
    for choice, trial in search.trials.items():
        if trial.verdict == "faster" and choice.remedies[0].why_not_here:
            lines = search.bench.code_of(choice).text.replace("# ", "").splitlines()
            notes.append(
                f"{trial.name} is faster, but cannot be switched on from here. {lines[0]} `{lines[-1]}`"
            )
    if step.trains and not step.optimizers and not step.is_compiled:
        notes.append(
            "No optimizer stepped. If yours steps every few batches, pass a function that runs them all."
        )
    return notes


@overload
def tune(script: str | os.PathLike[str], /, *args: Any, **options: Any) -> ProgramTuning: ...
@overload
def tune(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tuning: ...
@guarded
def tune(
    step: Callable[..., Any] | str | os.PathLike[str],
    /,
    *args: Any,
    lossy: bool | float = False,
    budget_s: float = 180.0,
    without: Collection[str] = (),
    progress: bool = True,
    **kwargs: Any,
) -> Tuning | ProgramTuning:
    """Try each remedy that applies to `step(*args, **kwargs)`, and say which to keep.

    The step trains or infers on one batch. It runs many times, and all that it can reach is put back. A
    remedy is timed only if the step does the same under it. `lossy=True` adds those that compute with fewer
    digits, up to an error of 10%, and a number sets another limit. `without` names remedies to leave out.

    With a script's path and its arguments, it does what `labkit tune` does, and the result has a `.diff`.

    It ends within about `budget_s` seconds. An interrupt returns the trials so far.
    """
    raise_if_stopped()
    _validate(step, lossy, budget_s)
    menu, budget_s = menu_without(without), clock.scaled(budget_s)
    if isinstance(step, str | os.PathLike):
        most_error = MOST_ERROR if lossy is True else lossy or None
        names = [kind.name for kind in MENU if kind not in menu]
        if unknown := kwargs.keys() - {"steps", "other_randomness"}:
            raise TypeError(
                f"A script takes its arguments as words, as in tune(path, '--{min(unknown)}', '1')."
            )
        options = Options(budget_s, most_error=most_error, without=names, progress=progress, **kwargs)
        return tune_program(Command(os.path.expanduser(step), tuple(map(str, args))), options)
    call, started = Call(step, args, kwargs), clock.now()
    try:
        return _tune(call, menu, lossy, budget_s, progress)
    except Exception as error:
        if not (obstacle := finished_scheduler(error)):
            raise
    result = Tuning(
        name=call.name,
        device=str(device_of(call.arguments, instances(torch.Tensor, reach(call.job)))),
        baseline=Trial((), "skipped", obstacle, Speedup(1, 1, 1)),
        trials=(),
        leader=(),
        confirmation=None,
        limits={},
        seconds=clock.now() - started,
        obstacle=obstacle,
    )
    vars(result)["_apply"] = lambda: nullcontext(step)
    return result


def _tune(
    call: Call, menu: list[type[Remedy]], lossy: bool | float, budget_s: float, progress: bool
) -> Tuning:
    started, interrupted, race, obstacle = clock.now(), False, None, ""
    with progress_bar("Tuning", progress) as bar, bench_for(call) as bench:

        def report(label: str) -> None:
            changed = getattr(bar, "desc", "") != (label := f"Tuning: {label}")  # a hidden bar has none
            bar.set_description_str(label, refresh=changed and clock.now() - started > DELAY_S)
            advance(bar, (clock.now() - started) / budget_s)

        warnings.simplefilter("ignore")  # the step has given its own, and `bench_for` puts the filters back
        search = Search(bench, started + budget_s, MOST_ERROR if lossy is True else lossy or math.inf, report)
        offered = [remedy for kind in menu for remedy in kind.offers(bench.step)]
        reasons = {
            r: r.obstacle() or ("needs `lossy=True`" if r.lossy and not lossy else "") for r in offered
        }
        try:
            if not (obstacle := search.obstacle()):
                search.run([remedy for remedy in offered if not reasons[remedy]])
                race = search.confirm()
        except KeyboardInterrupt:
            if not search.trials:
                raise
            interrupted = True
        bench.repeats.snapshot.restore()
        trials = [
            replace(t, code=bench.code_of(c).text) if t.speedup else t for c, t in search.trials.items()
        ]
        skipped = [Trial((r.name,), "skipped", why) for r, why in reasons.items() if why and not obstacle]
        result = Tuning(
            name=call.name,
            device=str(bench.step.device),
            baseline=replace(search.baseline, seconds=race.seconds(AS_IT_IS)) if race else search.baseline,
            trials=(*sorted(trials, key=lambda trial: len(trial.remedies)), *skipped),
            leader=search.best.names,
            confirmation=race.speedup(search.best.name) if race else None,
            limits={} if obstacle else search.limits,
            seconds=clock.now() - started,
            interrupted=interrupted,
            obstacle=obstacle,
            notes=tuple(_notes(search)),
            work=bench.step.work,
            disturbed=search.disturbed,
        )
        vars(result)["_apply"] = bench.code_of(
            search.best if result.chosen else Choice()
        ).applied_for_training
    return result
