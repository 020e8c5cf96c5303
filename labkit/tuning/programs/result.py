"""What `labkit tune SCRIPT` and `labkit compare OLD NEW` answer."""

from __future__ import annotations

import math
import textwrap
from dataclasses import dataclass, field
from typing import Literal

from labkit.core.results import Result
from labkit.diagnosis.result import Finding
from labkit.machine.load import distrust
from labkit.timing import Speedup
from labkit.tuning.checking import GRADIENTS, OUTPUTS, STEPS, WEIGHTS
from labkit.tuning.result import OUT_OF_TIME
from labkit.units import format_bytes, format_ratio, format_seconds, format_share, listed, plural

LATER_LOSSES = "later losses"
_WIDTH = 110


@dataclass(frozen=True)
class Race:
    """Fresh runs of two versions of a program, in pairs."""

    speedup: Speedup
    plain_seconds: float  # a step
    pairs: int
    steps: tuple[int, int]  # the first and the last that were timed
    extra_start: float  # the seconds that the second version takes more to start, with a warm compile cache
    disturbed: str = ""

    @property
    def seconds(self) -> float:
        return self.plain_seconds / self.speedup.estimate

    @property
    def repaid_after(self) -> int | None:
        """The step at which the time saved has paid for the start-up. None if no time is saved."""
        saved = self.plain_seconds - self.seconds
        return math.ceil(self.extra_start / saved) if saved > 0 else None

    @property
    def pace(self) -> str:
        return (
            f"A step takes {format_seconds(self.seconds)} in place of {format_seconds(self.plain_seconds)}."
        )

    @property
    def method(self) -> str:
        first, last = self.steps
        timed = (
            f"Timed: steps {first} to {last:,}, in {self.pairs} fresh runs of each version, taken in turns."
        )
        if not self.extra_start:
            return f"{timed} They showed no extra start-up."
        repaid = f", which is repaid at step {self.repaid_after:,}" if self.repaid_after else ""
        return f"{timed} Start-up takes {format_seconds(self.extra_start)} more{repaid}."


@dataclass(frozen=True)
class Hunk:
    """One remedy's part of the diff. Its gain is from the search, on top of the hunks before it."""

    name: str
    places: tuple[str, ...]
    gain: float
    saved_bytes: int = 0
    changes_random_numbers: bool = False

    @property
    def effect(self) -> str:
        parts = [f"about {format_ratio(self.gain)}"] * (not self.saved_bytes or self.gain > 1.04)
        parts += [f"{format_bytes(self.saved_bytes)} less memory"] * bool(self.saved_bytes)
        return ", ".join(parts + ["with other random numbers"] * self.changes_random_numbers)


@dataclass(frozen=True)
class ProgramTrial:
    remedies: tuple[str, ...]
    status: Literal[
        "timed", "other random numbers", "differs", "not checked", "not repaid", "failed", "skipped"
    ]
    reason: str = ""
    gain: float | None = None  # over the program with the edits `on_top_of`, from a few runs of each
    on_top_of: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return " + ".join(self.remedies)

    @property
    def outcome(self) -> str:
        gain = f"about {format_ratio(self.gain or 1)}"
        if self.status == "other random numbers":
            return f"{gain}, and it changes the random numbers: {self.reason}."
        return f"{gain}." if self.status == "timed" else f"{self.status}: {self.reason}."


def _what_agrees(errors: dict[str, float], steps_with_the_same_data: int) -> str:
    def within(*aspects: str) -> str:
        worst = max(errors.get(aspect, 0) for aspect in aspects)
        return f"within {format_share(worst)}" if worst >= 1e-5 else "to five digits"

    steps = plural(steps_with_the_same_data, "step")
    sentences = [f"The model gets the same data in {steps}."] * bool(steps_with_the_same_data)
    if WEIGHTS not in errors and GRADIENTS not in errors:
        return " ".join([*sentences, f"The outputs of its first calls agree {within(OUTPUTS)}."])
    names = {OUTPUTS: "the losses", GRADIENTS: "each gradient", WEIGHTS: "each weight's updates"}
    compared = listed([name for aspect, name in names.items() if aspect in errors])
    sentences.append(f"In the first {STEPS} steps, {compared} agree {within(*names)}.")
    sentences += [f"Later losses agree {within(LATER_LOSSES)}."] * (LATER_LOSSES in errors)
    return " ".join(sentences)


def _paragraph(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + "  " * bool(indent),
        break_on_hyphens=False,
    )


@dataclass(frozen=True, repr=False)
class ProgramTuning(Result):
    name: str
    device: str = ""
    diff: str = ""  # for `patch -p1`. Empty unless the edits were checked, and confirmed in a race
    hunks: tuple[Hunk, ...] = ()
    trials: tuple[ProgramTrial, ...] = ()
    race: Race | None = None  # of the edits that won the search
    errors: dict[str, float] = field(default_factory=dict)  # relative, of the diff's program
    steps_with_the_same_data: int = 0
    findings: tuple[Finding, ...] = ()  # of `diagnose`, where the diff does not cure them
    seconds: float = 0.0  # that tuning took
    obstacle: str = ""  # why nothing could be tried or chosen
    interrupted: bool = False
    was_written: bool = False
    disturbed: str = ""  # why the times are not to be trusted, if other programs took cores meanwhile
    notes: tuple[str, ...] = ()

    @property
    def chosen(self) -> tuple[str, ...]:
        return tuple(name for hunk in self.hunks for name in hunk.name.split(" + "))

    @property
    def speedup(self) -> Speedup:
        is_faster = self.diff and self.race and self.race.speedup.verdict == "faster"
        return self.race.speedup if self.race and is_faster else Speedup(1, 1, 1)

    @property
    def summary(self) -> str:
        edits = plural(len(self.hunks), "edit")
        if self.obstacle:
            return f"No diff. {self.obstacle}"
        if self.interrupted:
            return "Interrupted, so there is no diff. The trials so far are not confirmed."
        if self.race and self.speedup.estimate > 1:
            return f"{self.speedup} faster with {edits}. {self.race.pace}"
        if self.diff:
            return f"Less memory with {edits}, and no gain in time that a race could show."
        if self.race:
            return f"No diff. Some edits looked faster, but a race of fresh runs gave {self.race.speedup}."
        if any(trial.reason == OUT_OF_TIME for trial in self.trials):
            return "No diff. Nothing that fitted into the budget helps. A larger budget would try the rest."
        return "No diff. No edit on the menu makes this program faster and keeps its results."

    @property
    def proof(self) -> str:
        if not (self.diff and self.race):
            return ""
        is_random = any(hunk.changes_random_numbers for hunk in self.hunks)
        unproved = (
            "An edit that changes the random numbers cannot be checked against the plain program. "
            * is_random
        )
        if not self.errors:
            return f"{unproved}{self.race.method}"
        which = "The edits after it were checked against it." if is_random else "Checked from the same seeds."
        agreement = _what_agrees(self.errors, self.steps_with_the_same_data)
        return f"{unproved}{which} {agreement} {self.race.method}"

    @property
    def left_out(self) -> list[ProgramTrial]:
        kept = [set(hunk.name.split(" + ")) for hunk in self.hunks]
        tried = (trial for trial in self.trials if trial.status != "skipped")
        return [trial for trial in tried if not any(set(trial.remedies) <= names for names in kept)]

    @property
    def skipped(self) -> dict[str, list[str]]:
        """The names of the skipped trials, by reason."""
        found: dict[str, list[str]] = {}
        for trial in (trial for trial in self.trials if trial.status == "skipped"):
            found.setdefault(trial.reason, []).append(trial.name)
        return found

    def __repr__(self) -> str:
        def section(title: str, items: list[str]) -> str:
            return (
                "\n".join([title, *(line for item in items for line in _paragraph(item, "  "))])
                if items
                else ""
            )

        where = f" on {self.device}" * bool(self.device)
        skipped = [f"{listed(names)}: {reason}." for reason, names in self.skipped.items()]
        parts = [
            "\n".join(
                _paragraph(f"{self.name}{where}: {self.summary}") + _paragraph(distrust(self.disturbed))
            ),
            self.diff.removesuffix("\n"),
            section(
                "What each edit gains, on top of those above it:",
                [f"{hunk.name} ({', '.join(hunk.places)}): {hunk.effect}" for hunk in self.hunks],
            ),
            "\n".join(_paragraph(self.proof)),
            section(
                "Not patched:",
                [f"{f.where}. {f.kind.capitalize()}: {f.stake}. {f.fix}" for f in self.findings],
            ),
            section(
                "Tried:" if self.interrupted else "Tried and left out:",
                [f"{t.name}: {t.outcome}" for t in self.left_out],
            ),
            section("Not tried:", skipped),
            "\n".join(line for note in self.notes for line in _paragraph(note)),
        ]
        return "\n\n".join(filter(None, parts))


@dataclass(frozen=True, repr=False)
class ProgramComparison(Result):
    old: str
    new: str
    device: str
    race: Race
    alike: bool | None  # None if that could not be checked
    reason: str = ""  # why not
    errors: dict[str, float] = field(default_factory=dict)
    steps_with_the_same_data: int = 0
    trains: bool = True
    notes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.new} against {self.old}"

    @property
    def speedup(self) -> Speedup:
        return self.race.speedup

    @property
    def disturbed(self) -> str:
        return self.race.disturbed

    @property
    def summary(self) -> str:
        verdicts = {"same": "as fast as", "unresolved": "not clearly faster or slower than"}
        verdict = verdicts.get(self.speedup.verdict, f"{self.speedup.verdict} than")
        return f"{self.new} is {verdict} {self.old}, with a speedup of {self.speedup}. {self.race.pace}"

    @property
    def likeness(self) -> str:
        verb = "train alike" if self.trains else "give the same results"
        if self.alike is None:
            return f"Whether they {verb} was not checked. {self.reason}"
        if not self.alike:
            return f"They do not {verb}: in {self.new}, {self.reason}."
        return f"They {verb} from the same seeds. {_what_agrees(self.errors, self.steps_with_the_same_data)}"

    def __repr__(self) -> str:
        paragraphs = [self.summary, distrust(self.disturbed), self.likeness, self.race.method, *self.notes]
        return "\n".join(line for paragraph in paragraphs for line in _paragraph(paragraph))
