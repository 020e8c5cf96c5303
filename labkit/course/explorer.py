"""Controls that rerun a measurement."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from numbers import Real
from typing import Any

import ipywidgets

from labkit.core.interrupts import stop_requested
from labkit.course.cells.current import this_cell_reads_a_clock, wording
from labkit.course.output import WidgetWithCopy, error_html, load_warning
from labkit.course.stopping import noticing_stop
from labkit.machine.load import hearing_of_load, watching_load
from labkit.views import html
from labkit.views.base import render


def _control(name: str, values: list[Any]) -> Any:
    """The control's value is an index, since widgets compare values and tensors do not compare."""
    if not values:
        raise ValueError(f"The explorer has no values for {name}. Pass a list, as in {name}=[1, 2, 4].")
    labels = [f"{value:,}" if type(value) is int else str(value) for value in values]
    settings = {
        "options": [(text, index) for index, text in enumerate(labels)],
        "description": name.replace("_", " "),
        "style": {"description_width": "initial"},
    }
    if all(isinstance(value, Real) and not isinstance(value, bool) for value in values):
        return ipywidgets.SelectionSlider(continuous_update=False, layout={"width": "380px"}, **settings)
    return ipywidgets.Dropdown(layout={"width": "max-content", "margin": "2px 24px 2px 2px"}, **settings)


def _note(text: str, tone: str = "info") -> str:
    return render("note.html", text=text, tone=tone)


class Explorer:
    """The output is script-free HTML, because Colab leaves a plotly figure inside a widget blank."""

    def __init__(self, fn: Callable[..., Any], options: dict[str, list[Any]]) -> None:
        self._fn, self._options = fn, options
        self._times_by_hand, self._as_it_ran = this_cell_reads_a_clock(), wording()
        self.controls = {name: _control(name, values) for name, values in options.items()}
        self.output = ipywidgets.HTML(self._measure())
        self._copy: WidgetWithCopy | None = None
        again = ipywidgets.Button(description="Measure again")
        row = ipywidgets.HBox([*self.controls.values(), again], layout={"flex_flow": "row wrap"})
        self.widget = ipywidgets.VBox([row, self.output])
        self.widget.add_class("lk-explorer")
        again.on_click(self._update)
        for control in self.controls.values():
            control.observe(self._update, "value")

    @property
    def _setting(self) -> str:
        return ", ".join(f"{control.description} = {control.label}" for control in self.controls.values())

    def _measure(self) -> str:
        disturbances: list[str] = []
        load = watching_load() if self._times_by_hand else nullcontext()
        with noticing_stop(), hearing_of_load(disturbances.append):
            result, stopped = [], True
            with suppress(KeyboardInterrupt), load:
                result = self._fn(**{name: self._options[name][c.value] for name, c in self.controls.items()})
                stopped = stop_requested.is_set()
        parts = result if isinstance(result, list | tuple) else [result]
        views = [_note(self._as_it_ran(part)) if isinstance(part, str) else html(part) for part in parts]
        if disturbances and not any(getattr(part, "disturbed", "") for part in parts):
            views.insert(0, load_warning(disturbances[-1])[0])
        if stopped:
            views.insert(0, _note(f"Stopped before {self._setting} was measured in full.", "warn"))
        return "".join(views)

    def _saved(self) -> tuple[str, str]:
        title = f"Explorer at {self._setting}"
        return render("explorer.html", title=title, markup=self.output.value), title

    def _update(self, _change: Any) -> None:
        # The earlier numbers keep the page from jumping, and are too faint to be taken for the new ones.
        self.output.value = render("explorer.html", title="", markup=self.output.value)
        try:
            self.output.value = self._measure()
        except Exception as error:
            # Jupyter sends a callback's error to a log that the learner does not see.
            self.output.value = error_html(error, "This setting failed")
            raise
        finally:
            if self._copy is not None:
                self._copy.rewrite(*self._saved())

    def _ipython_display_(self) -> None:
        self._copy = WidgetWithCopy(self.widget, *self._saved())


def explore(fn: Callable[..., Any], **options: Iterable[Any]) -> Explorer:
    """A control for each keyword, starting at its first value. End a cell with this to show it.

    `fn` takes the same keywords. It returns a result, a table or a line of text, or a list of those.
    """
    return Explorer(fn, {name: list(values) for name, values in options.items()})
