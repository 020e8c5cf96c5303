"""What a remedy must say about itself, and what several of them need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Self, TypeVar

from labkit.tuning.naming import Names
from labkit.tuning.survey import Survey

R = TypeVar("R")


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
