"""A learning-rate scheduler that has no steps left, which is how a step is found after its training loop."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch.optim.lr_scheduler import LRScheduler

P = ParamSpec("P")
R = TypeVar("R")


class SchedulerFinished(ValueError):
    """The call stepped a scheduler past its end. The scheduler's own error is the `__context__`."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [f"{type(self).__name__}: {self}"]


def _ran_out(scheduler: LRScheduler, error: BaseException) -> str:
    """OneCycleLR has a total, and a schedule of the user's own may be a table that has ended."""
    total = getattr(scheduler, "total_steps", None)  # its count of steps has been put back, and cannot tell
    if isinstance(error, ValueError) and isinstance(total, int) and "Tried to step" in str(error):
        return f"finished its {total:,} steps before the measurement did"
    if isinstance(error, IndexError | StopIteration):
        return f"finished before the measurement did ({error!r})"
    return ""


def finished_scheduler(error: BaseException | None) -> str:
    """The cause and the cure in one sentence, if a scheduler's end is behind this error. Otherwise ""."""
    while error is not None:
        if isinstance(error, SchedulerFinished):
            return str(error)
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            owner = frame.f_locals.get("self") if frame.f_code.co_name == "get_lr" else None
            if isinstance(owner, LRScheduler) and (ended := _ran_out(owner, error)):
                return (
                    f"The learning-rate scheduler, a {type(owner).__name__}, {ended}, so leave "
                    "`scheduler.step()` out of the step, or give it a new scheduler with steps to spare."
                )
        error = error.__cause__
    return ""


def naming_finished_schedulers(instrument: Callable[P, R]) -> Callable[P, R]:
    """Decorates an instrument, so that such an error comes as one sentence, without the inner frames."""

    @functools.wraps(instrument)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return instrument(*args, **kwargs)
        except Exception as error:
            if sentence := finished_scheduler(error):
                raise SchedulerFinished(sentence) from None
            raise

    return run
