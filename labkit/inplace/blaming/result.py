"""What `blame` returns."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from labkit.core.frames import Location
from labkit.core.results import Result
from labkit.units import plural

Kind = Literal["version", "leaf", "view", "inference", "silent"]

HEADLINES: dict[Kind, str] = {
    "version": "backward raises: a saved tensor was overwritten",
    "leaf": "PyTorch refuses an in-place write to a leaf",
    "view": "PyTorch refuses an in-place write that involves a view",
    "inference": "PyTorch refuses a tensor that was made in inference mode",
    "silent": "nothing is raised, and the gradient is wrong",
}
_SCOPE = (
    "In this run, no write spoiled a tensor that backward used or a gradient that two branches share, and no "
    "operator changed an activation behind autograd's back. "
    "Nothing else was checked. If your gradients are NaN, run the step under "
    "`torch.autograd.detect_anomaly()`, which names the operator."
)


@dataclass(frozen=True)
class Event:
    """One point of a finding's timeline. `position` counts the operators that had run by then."""

    what: Literal["switched on", "made", "saved", "read", "overwritten", "refused", "needed"]
    location: Location | None
    position: int | None = None
    module: str | None = None
    operator: str | None = None
    version: int | None = None


@dataclass(frozen=True)
class Finding:
    """A write that breaks the gradient. `kind` is what happens when nothing is watching."""

    kind: Kind
    timeline: tuple[Event, ...]
    shape: tuple[int, ...] | None
    dtype: str | None
    saved_version: int | None
    found_version: int | None
    explanation: str
    fix: str
    count: int = 1
    # By file name, its whole new source. It cures all the findings of the step, and is not saved.
    patch: dict[str, str] = field(default_factory=dict, compare=False)
    edit: str = ""  # what the patch does, in a few words
    diff: str = ""

    def _event(self, *what: str) -> Event:
        return next((e for name in what for e in self.timeline if e.what == name), Event("needed", None))

    @property
    def write(self) -> Location | None:
        return self._event("overwritten", "switched on", "refused").location

    @property
    def saved(self) -> Location | None:
        return self._event("saved", "read").location

    @property
    def needed(self) -> Location | None:
        return self._event("needed").location

    @property
    def write_module(self) -> str | None:
        return self._event("overwritten", "switched on", "refused").module

    @property
    def saved_module(self) -> str | None:
        return self._event("saved", "read").module

    @property
    def headline(self) -> str:
        return HEADLINES[self.kind]

    @property
    def tensor(self) -> str:
        return "a tensor" if self.shape is None else f"{self.dtype or 'tensor'}{list(self.shape)}"

    def __str__(self) -> str:
        return self.text()

    def text(self, with_patch: bool = True) -> str:
        repeats = f", {self.count:,} times" if self.count > 1 else ""
        lines = [f"[{self.kind}] {self.headline} ({self.tensor}{repeats})"]
        for event in self.timeline:
            counter = None if event.version is None else f"version {event.version}"
            detail = ", ".join(filter(None, [event.operator, event.module, counter]))
            lines.append(f"  {event.what:<11} {event.location or 'at a line that was not seen'}")
            lines += [f"  {'':<11} ({detail})"] if detail else []
        lines += [f"  Why: {self.explanation}", f"  Fix: {self.fix}"]
        if self.diff and with_patch:
            lines += [f"  Patch ({self.edit}):", textwrap.indent(self.diff.rstrip("\n"), "    ")]
        return "\n".join(lines)


@dataclass(frozen=True)
class Overwritten:
    """An argument that the step changed. That is no error, but its caller may not expect it."""

    name: str
    shape: tuple[int, ...]
    write: Location | None

    def __str__(self) -> str:
        return f"The argument {self.name} was overwritten" + (f" at {self.write}" if self.write else "")


@dataclass(frozen=True, repr=False)
class Blame(Result):
    name: str
    findings: tuple[Finding, ...]
    overwritten: tuple[Overwritten, ...]
    notes: tuple[str, ...]
    backward_passes: int
    operators: int
    runs: int  # to find the lines
    proof_runs: int = 0  # to check a patch. All of them were taken back
    saw_the_forward_pass: bool = True

    @property
    def status(self) -> Literal["broken", "clean", "unchecked"]:
        return (
            "broken"
            if self.findings
            else "clean"
            if self.backward_passes and self.saw_the_forward_pass
            else "unchecked"
        )

    @property
    def summary(self) -> str:
        if self.findings:
            return plural(len(self.findings), "finding")
        if not self.backward_passes:
            return "unchecked, because no backward pass ran. Call backward() or autograd.grad() in the step"
        if not self.saw_the_forward_pass:
            return (
                "unchecked, because the forward pass ran before the step or on another thread. "
                "Move it into the step"
            )
        passes = plural(self.backward_passes, "backward pass", "backward passes")
        return f"clean over {plural(self.operators, 'operator')} and {passes}"

    @property
    def scope(self) -> str:
        """What "clean" does and does not mean."""
        return _SCOPE if self.status == "clean" else ""

    def shows_its_patch(self, finding: Finding) -> bool:
        """A patch that cures several findings is shown with the first of them."""
        return bool(finding.diff) and next(f for f in self.findings if f.diff == finding.diff) is finding

    @property
    def proof(self) -> str:
        """How the patch was checked, or "" without one."""
        if not (self.proof_runs and self.findings[0].diff):
            return ""
        cures = f"It cures all {len(self.findings)} findings. " * (len(self.findings) > 1)
        return (
            f"The patched step was run. {cures}Its forward values are the same, backward runs with no "
            "finding, and its gradient agrees with a numerical one."
        )

    def as_shown(self) -> Self:
        return replace(self, findings=tuple(replace(finding, patch={}) for finding in self.findings))

    def __repr__(self) -> str:
        findings = [finding.text(self.shows_its_patch(finding)) for finding in self.findings]
        parts = [
            self.scope,
            *findings,
            self.proof,
            *self.overwritten,
            *(f"Note: {note}" for note in self.notes),
        ]
        return "\n\n".join([f"blame({self.name}): {self.summary}", *filter(None, map(str, parts))])
