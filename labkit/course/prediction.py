"""A guess that the learner commits to before the measurement."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import partial
from typing import Any, Literal

import ipywidgets

from labkit.course import progress
from labkit.course.cells.current import cell_is_unfinished, running
from labkit.course.cells.shipped import Change
from labkit.course.options import Interval, Options
from labkit.course.output import Card, WidgetWithCopy
from labkit.views.base import render

Status = Literal["answered", "inconclusive", "disturbed", "impossible", "edited", "stopped", "not measured"]


@dataclass(frozen=True)
class Measurement:
    """What a `measuring` or `timing` block assigned. With a `flaw` it is never scored."""

    values: Mapping[str, Any] = field(default_factory=dict)
    timed: bool = False
    stretch: int = 1  # its time budgets were multiplied by this
    flaw: Status | None = None
    cause: str = ""
    changes: tuple[Change, ...] = ()  # the learner's edits that went into it

    @property
    def shows_the_answer(self) -> bool:
        return bool(self.values) or self.flaw is None


@dataclass(frozen=True)
class Outcome:
    status: Status
    possible: Sequence[str] = ()
    evidence: str = ""
    advice: str = ""
    diff: str = ""  # from the lesson's code to the learner's

    @property
    def answer(self) -> str | None:
        return self.possible[0] if self.status == "answered" else None


STOPPED = Outcome("stopped", advice="The measurement did not finish. Run its cell again, and then this one.")


def _digest(*texts: str) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:12]


def _mark_shown(measurement: Measurement, record: progress.Record) -> None:
    record["shown"] = record.get("shown") or measurement.shows_the_answer


class Prediction:
    """The guess lives in the progress file. Nothing waits for a click, so Run All goes straight through."""

    def __init__(
        self, question: str | Callable[[], str], options: Sequence[str] | Options, id: str | None = None
    ) -> None:
        self.rule = options if isinstance(options, Options) else Options(options)
        self.options = self.rule.options
        self._question, self._progress = question, progress.current()
        self.question = question() if callable(question) else question
        self.id = id or _digest(self.question, *self.options)
        self._is_the_lessons = running().is_as_shipped
        self.measurement: Measurement | None = None
        self.next_stretch = 1
        self._outcome: Outcome | None = None
        self._asked: Card | None = None
        self._revealed: Card | None = None
        self._head, self._state = ipywidgets.HTML(), ipywidgets.HTML()
        self.buttons = list(map(self._button, self.options))
        self._refresh()

    @property
    def _key(self) -> str:
        return f"{self.id}:{_digest(self.question)}" if callable(self._question) else self.id

    @property
    def guess(self) -> str | None:
        return self._guess_in(self._progress.entry("predictions", self._key))

    @property
    def answer(self) -> str | None:
        return self._outcome.answer if self._outcome else None

    def _guess_in(self, record: progress.Record) -> str | None:
        return record["guess"] if record.get("guess") in self.options else None

    def _is_locked(self, record: progress.Record) -> bool:
        return bool(record.get("shown") and self._guess_in(record))

    def _scored_in(self, record: progress.Record) -> str | None:
        answer = record.get("answer")
        return answer if record.get("status") == "answered" and answer in self.options else None

    def _would_take_away(self, record: progress.Record, outcome: Outcome) -> bool:
        """An unscored run never replaces a scored one, and no run takes a right guess away."""
        scored = self._scored_in(record)
        was_right = scored == self._guess_in(record) and not record.get("late")
        return scored is not None and outcome.answer != scored and (outcome.answer is None or was_right)

    def other_experiment(self, changes: Sequence[Change]) -> list[Change]:
        """The edits after which a measurement no longer answers this question.

        A question that quotes a variable has new words for its new value, so that edit is not among them.
        """
        quoted = set(getattr(getattr(self._question, "__code__", None), "co_names", ()))
        edits = [change for change in changes if not (change.invited or change.names <= quoted)]
        return edits if self._is_the_lessons else []

    def _edit(self, change: Callable[[progress.Record], object]) -> None:
        def apply(record: progress.Record) -> None:
            record.update(question=self.question, options=self.options)
            change(record)

        self._progress.edit_entry("predictions", self._key, apply)
        self._refresh()

    def _button(self, option: str) -> ipywidgets.Button:
        button = ipywidgets.Button(
            description=option.replace("`", ""), layout={"width": "auto", "height": "auto"}
        )
        button.add_class("lk-guess")
        button.on_click(lambda _: self.choose(option))
        return button

    def _view(self, part: str, record: progress.Record) -> tuple[str, str]:
        """The HTML of one of prediction.html's parts, and its plain text."""
        outcome = self._outcome if part == "outcome" else None
        standing = self._standing(record) if outcome and self._would_take_away(record, outcome) else ""
        markup = render(
            "prediction.html",
            part=part,
            question=self.question,
            options=self.options,
            guess=self._guess_in(record),
            shown=record.get("shown"),
            late=record.get("late"),
            outcome=outcome,
            standing=standing,
        )
        if outcome is None:
            return markup, f"Predict: {self.question} ({' / '.join(self.options)})"
        verdict = f"Measured: {outcome.answer}." if outcome.answer else f"Not scored: {outcome.status}."
        return markup, " ".join(filter(None, [verdict, outcome.evidence, outcome.advice, standing]))

    def _standing(self, record: progress.Record) -> str:
        scored = self._scored_in(record)
        right = ", as you predicted" if scored == self._guess_in(record) and not record.get("late") else ""
        return f"Your earlier result is kept: “{scored}”{right}."

    def _refresh(self) -> None:
        record = self._progress.entry("predictions", self._key)
        for button, option in zip(self.buttons, self.options, strict=True):
            button.button_style = "primary" if option == self._guess_in(record) else ""
            button.disabled = self._is_locked(record)
        self._head.value, self._state.value = (self._view(part, record)[0] for part in ("head", "state"))
        for card, part in ((self._asked, "copy"), (self._revealed, "outcome")):
            if card is not None:
                card.rewrite(*self._view(part, record))

    def ask(self) -> None:
        box = ipywidgets.VBox([self._head, *self.buttons, self._state])
        box.add_class("lk-prediction")
        self._asked = WidgetWithCopy(box, *self._view("copy", self._progress.entry("predictions", self._key)))

    def choose(self, option: str) -> None:
        """Commit to a guess. It can be changed until the measurement, and does not count if made after it."""
        chosen = self.rule.named(option)
        self._edit(lambda r: self._is_locked(r) or r.update(guess=chosen, late=bool(r.get("shown"))))

    def follow_edits(self) -> None:
        """Word the question again, if it is a function. New words make it a new question."""
        if callable(self._question) and (question := self._question()) != self.question:
            self.question, self.measurement, self.next_stretch = question, None, 1
            self._outcome = Outcome("not measured", advice="The question has changed. Measure again.")
            self._refresh()

    def take(self, measurement: Measurement) -> None:
        """From here on the learner may have seen the answer, and an earlier verdict is out of date."""
        self.measurement = measurement
        self._outcome = Outcome(
            "not measured", advice="You measured again. Run this cell for the new result."
        )
        self._edit(partial(_mark_shown, measurement))

    def show_outcome(self, outcome: Outcome, figures: Mapping[str, Interval] | None = None) -> None:
        self._outcome, self._revealed = outcome, None
        if outcome.status not in ("edited", "stopped", "not measured"):
            numbers = {
                name: [float(end) if math.isfinite(end) else None for end in astuple(interval)]
                for name, interval in (figures or {}).items()
            }
            result: progress.Record = {"status": outcome.status, "answer": outcome.answer, "figures": numbers}
            result |= {"possible": list(outcome.possible), "shown": True}
            self._edit(lambda record: self._would_take_away(record, outcome) or record.update(result))
        self._revealed = Card(*self._view("outcome", self._progress.entry("predictions", self._key)))

    def reveal(self, answer: str | int, evidence: str = "") -> None:
        """Show an option that the caller worked out, given as its text or index. Lessons use `@reveal`."""
        decided = Outcome("answered", [self.rule.named(answer)], evidence)
        self.show_outcome(STOPPED if cell_is_unfinished() else decided)


_ASKED: dict[str, Prediction] = {}
_UNASKED: dict[str, Measurement] = {}  # taken while the learner had passed over the question's cell


def asked(id: str) -> Prediction | None:
    return _ASKED.get(id)


def hand_over(id: str, measurement: Measurement) -> None:
    """Give a measurement to its question, or keep it until that is asked."""
    if prediction := asked(id):
        prediction.follow_edits()
        prediction.take(measurement)
    else:
        _UNASKED[id] = measurement
        progress.current().edit_entry("predictions", id, partial(_mark_shown, measurement))


def predict(
    question: str | Callable[[], str], options: Sequence[str] | Options, *, id: str | None = None
) -> Prediction:
    """Ask a question, under an `id` that `measuring`, `timing` and `reveal` refer to.

    Pass a function as the question if it quotes something that the learner is invited to edit.
    """
    prediction = Prediction(question, options, id)
    earlier = asked(prediction.id)
    if earlier and (earlier.question, earlier.options) == (prediction.question, prediction.options):
        earlier.rule, prediction = prediction.rule, earlier  # a rerun of the cell keeps the measurement
    _ASKED[prediction.id] = prediction
    if prediction.id in _UNASKED:
        prediction.take(_UNASKED.pop(prediction.id))
    prediction.ask()
    return prediction
