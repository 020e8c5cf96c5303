"""What a remedy must say about itself, and what several of them need."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from labkit.edits.splicing import Edit
from labkit.tuning.naming import Names
from labkit.tuning.survey import Survey

if TYPE_CHECKING:
    from labkit.tuning.programs.source import Source

R = TypeVar("R")


class Traits(NamedTuple):
    """What the search among a program's edits needs to know. The remedy itself stays in another process."""

    claims: frozenset[str] = frozenset()
    lossy: bool = False
    compiles: bool = False
    cures: tuple[str, ...] = ()
    saves_memory: bool = False
    may_change_random_numbers: bool = False
    saves_at_most: float = math.inf  # seconds a step, going by the diagnosis
    needs: str = ""  # a claim that another edit must bring along
    is_a_step_further: bool = False  # worth a trial only if an edit with the same claim has been kept


class Remedy:
    """One change that may make a step faster. Most override only `obstacle`, `code` and `undoing`.

    The code is the only form that the change has: it is what a trial runs, and what the user pastes.
    """

    name: str
    claims: frozenset[str] = frozenset()  # two remedies that claim the same thing are never combined
    lossy = False
    only_shown = False  # and never chosen
    why_not_here = ""  # if its code belongs elsewhere than where `tune` was called
    slow_to_start = False  # tried last, so that it cannot use up the others' time
    seen_by_the_compiler = True

    # For a whole program.
    only_for_a_step = False
    cures: tuple[str, ...] = ()  # kinds of findings
    saves_memory = False  # and is kept for that, even if it saves no time
    may_change_random_numbers = False

    def __init__(self, step: Survey) -> None:
        self.step = step

    @classmethod
    def offers(cls, step: Survey) -> list[Self]:
        """A remedy with a setting, such as a number of threads, offers one instance for each value."""
        return [cls(step)]

    def obstacle(self) -> str:
        """Why it does not apply to this step, or "" if it does."""
        raise NotImplementedError

    def code(self, names: Names) -> list[str]:
        """The lines that make the change."""
        return []

    def decorator(self) -> str:
        """For a change that belongs round each call of the step: its code, as a decorator."""
        return ""

    @property
    def program(self) -> Source:
        assert self.step.program
        return self.step.program

    def edits(self) -> list[Edit]:
        """The same change in a program's source. Raises `CannotEdit` if there is no safe place for it."""
        return self.program.before_the_steps(self.code)

    def traits(self) -> Traits:
        return Traits(
            self.claims,
            self.lossy,
            self.slow_to_start,
            self.cures,
            self.saves_memory,
            self.may_change_random_numbers,
        )

    def undoing(self) -> AbstractContextManager[Any]:
        """Entered before the code runs. Leaving it undoes the change, and keeps what the step has done."""
        return nullcontext()

    def plain_checkpoints(self) -> Callable[[ExitStack], None]:
        """Called before the code runs. The result, called after it, keeps the change out of `state_dict`s."""
        return lambda undo: None

    def hosting(self, work: Callable[[], R], is_applied: bool) -> R:
        """Run `work`, which calls the step. In this remedy's race the plain step comes here too."""
        return work()

    def why_idle(self, graphs_compiled: int, graphs_replayed: int) -> str:
        """If these counts from its first trial show that it had no effect, what went wrong."""
        return ""

    def hint(self, problem: str) -> str:
        """A cure for this error or difference, if one is known."""
        return ""


class ProgramRemedy(Remedy):
    """One that changes lines outside the step, and so has `edits` and no `code`."""

    @classmethod
    def offers(cls, step: Survey) -> list[Self]:
        return [cls(step)] if step.program else []


def for_each(names: Names, role: str, objects: Sequence[Any], lines: Callable[[str], list[str]]) -> list[str]:
    """The `lines` for each object, in a loop if there are several."""
    written = [names.of(obj, role) for obj in objects]
    if len(written) < 2:
        return [line for name in written for line in lines(name)]
    each = names.unused(f"each_{role}")
    return [f"for {each} in ({', '.join(written)}):", *(f"    {line}" for line in lines(each))]


def wrapping_forward(
    names: Names, models: Sequence[Any], wrapper: str, body: list[str], change: str
) -> list[str]:
    """Code that wraps each model's `forward`. `body` sets `output`, whose tensors then get `change`."""
    wrapper, mapped = names.unused(wrapper), names.unused("tree_map_only")
    return [
        "from torch.utils._pytree import tree_map_only" + f" as {mapped}" * (mapped != "tree_map_only"),
        f"def {wrapper}(forward):",
        "    def run(*args, **kwargs):",
        *(f"        {line}" for line in body),
        f"        return {mapped}(torch.Tensor, {change}, output)",
        "    return run",
        *for_each(
            names,
            "model",
            models,
            lambda m: [f"{m}.forward = {wrapper}({m}.forward)  # after any deepcopy of it"],
        ),
    ]
