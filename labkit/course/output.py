"""Putting the kit's output into the notebook."""

from __future__ import annotations

import secrets
import sys
import traceback
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display

from labkit.core.frames import is_library, locate
from labkit.views.base import render

WIDGET = "application/vnd.jupyter.widget-view+json"


def on_colab() -> bool:
    return "google.colab" in sys.modules


def show(markup: str, text: str, *, metadata: dict[str, Any] | None = None, **options: Any) -> None:
    display({"text/html": markup, "text/plain": text}, raw=True, metadata=metadata or {}, **options)


def note(text: str, tone: str = "info") -> None:
    """Display one line. Text between backticks is set as code."""
    show(render("note.html", text=text, tone=tone), text)


def load_warning(cause: str, what: str = "this result") -> tuple[str, str]:
    """The HTML and the text of the warning about load. Decks look for the mark that `noisy` leaves."""
    text = f"Do not trust {what}. {cause}"
    return render("note.html", text=text, tone="warn", noisy=cause), text


def error_html(error: BaseException, kicker: str, excuse: str = "") -> str:
    """With an `excuse`, that is what shows, and the error is folded under it."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not is_library(f.filename)]
    return render(
        "error.html",
        kicker=kicker,
        excuse=excuse,
        kind=type(error).__name__,
        message=str(error).strip(),
        lines=[locate(frame.filename, frame.lineno or 0) for frame in frames[-3:]],
        traceback="".join(traceback.format_exception(error)),
    )


class Card:
    """An output of plain HTML that can be rewritten later. It is saved with the notebook."""

    def __init__(self, markup: str, text: str) -> None:
        self._id = secrets.token_hex(8)
        show(self._wrap(markup), text, display_id=self._id)

    def _wrap(self, markup: str) -> str:
        return markup

    def rewrite(self, markup: str, text: str) -> None:
        show(self._wrap(markup), text, display_id=self._id, update=True)


class WidgetWithCopy(Card):
    """A widget, and after it a copy of what it shows, in an output of its own.

    A widget dies with its kernel, so the copy is what a reopened notebook or a slide shows. saved_copy.css
    hides the copy while the widget lives, and the widget once it is dead. Colab's frames are out of that
    sheet's reach, but Colab restores widgets by itself, so there the copy is always hidden.
    """

    def __init__(self, widget: Any, markup: str, text: str) -> None:
        widget.add_class("lk-live")
        if shell := get_ipython():
            # JupyterLab marks widgets as disconnected when their kernel restarts, but not when it shuts down.
            shell.observe(lambda change: widget.add_class("jupyter-widgets-disconnected"), "exit_now")
        view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
        display({WIDGET: view, "text/plain": ""}, raw=True, metadata={"labkit": {"has_copy": True}})
        super().__init__(markup, text)

    def _wrap(self, markup: str) -> str:
        return render("saved_copy.html", markup=markup, hidden=on_colab())
