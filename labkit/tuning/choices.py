"""Some remedies together, and their code. A trial runs that very code."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from labkit.core.settings import assigned, kept
from labkit.tuning.naming import Names
from labkit.tuning.remedies import MENU, Remedy

Step = Callable[..., Any]

AS_IT_IS = "as it is"


@dataclass(frozen=True)
class Choice:
    remedies: tuple[Remedy, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(remedy.name for remedy in self.remedies)

    @property
    def name(self) -> str:
        return " + ".join(self.names) or AS_IT_IS

    @property
    def lossy(self) -> bool:
        return any(remedy.lossy for remedy in self.remedies)

    @property
    def may_win(self) -> bool:
        return not any(remedy.only_shown for remedy in self.remedies)

    def toggled(self, remedy: Remedy) -> Choice:
        """Without `remedy` if this has it. Otherwise with it, in place of any that it excludes."""
        if remedy in self.remedies:
            return Choice(tuple(other for other in self.remedies if other is not remedy))
        others = [other for other in self.remedies if not other.claims & remedy.claims]
        return Choice(tuple(sorted([*others, remedy], key=lambda each: MENU.index(type(each)))))


class Code:
    """The lines of a choice, written for the place where `tune` was called, and a way to run them there."""

    def __init__(self, choice: Choice, step: Step, names: Names) -> None:
        self._remedies, self._step, self._globals = choice.remedies, step, names.scope.globals
        lines = [line for remedy in choice.remedies for line in remedy.code(names)]
        self._new_step = ""  # what to call afterwards, if that is not the step itself
        if decorators := list(filter(None, (remedy.decorator() for remedy in choice.remedies))):
            name = wrapped = names.of(step, "step")
            for decorator in reversed(decorators):
                wrapped = f"{decorator}({wrapped})"
            self._new_step = name if self._can_replace(name, names) else names.unused("tuned")
            lines.append(
                f"{self._new_step} = {wrapped}"
                + f"  # call this in place of {name}" * (self._new_step != name)
            )
        lines = ["import torch"] * (
            "torch." in "\n".join(lines) and not names.scope.is_taken("torch")
        ) + lines
        imports = [line for line in lines if line.startswith(("import ", "from "))]
        text = "\n".join([*dict.fromkeys(imports), *(line for line in lines if line not in imports)])
        self._run = names.scope.prepared(text, names.made_up)
        # Lines that could not run as they stand, or would gain nothing there, are only advice.
        words = [*names.legend(text), *filter(None, (remedy.why_not_here for remedy in choice.remedies))]
        self.text = "\n".join(f"# {line}" for line in [*words, *text.splitlines()]) if words else text

    def _can_replace(self, name: str, names: Names) -> bool:
        """A module must stay one, and an item of a list or a dict is better left alone."""
        if inspect.ismethod(self._step) and not name.isidentifier():
            return name.endswith(f".{self._step.__name__}") and hasattr(self._step.__self__, "__dict__")
        return inspect.isroutine(self._step) and name.isidentifier() and names.scope.can_assign(name)

    @contextmanager
    def applied(self) -> Iterator[Step]:
        """Run the lines, and undo them afterwards. Yields the function to call."""
        name, step = self._new_step, self._step
        with ExitStack() as undo:
            for remedy in self._remedies:
                undo.enter_context(remedy.undoing())
            if "." in name and inspect.ismethod(step):
                undo.enter_context(kept(vars(step.__self__), step.__name__))
            variables = self._run()
            new = eval(name, variables) if name else step
            if self._globals.get(name) is step:
                undo.enter_context(assigned(self._globals, **{name: new}))
            yield new

    @contextmanager
    def applied_for_training(self) -> Iterator[Step]:
        """The same, and a checkpoint that is written or read inside is one of the plain program's."""
        with ExitStack() as undo:
            plainly = [remedy.plain_checkpoints() for remedy in self._remedies]
            step = undo.enter_context(self.applied())
            for hooks in plainly:
                hooks(undo)
            yield step
