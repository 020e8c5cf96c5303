"""Which cells show a measurement that labkit has warned of.

A measurement is often made in a cell that the deck skips, and drawn by later cells. So its warning follows
the variables that hold it.
"""

import ast
from collections.abc import Iterable
from dataclasses import dataclass

from bs4 import BeautifulSoup, Tag
from nbformat import NotebookNode

from labkit.course.cells.statements import Statement, statements_of
from labkit.publish.slides.pictures import PLOTLY
from labkit.publish.slides.widgets import states_in, with_widgets_opened

_TIMERS = {"timing", "compare", "sweep", "xray", "diagnose", "tune"}


@dataclass(frozen=True)
class Doubt:
    """`note` is what the reader of the notebook is told, or "" if the result speaks for itself."""

    cause: str
    note: str


def doubts_by_cell(notebook: NotebookNode) -> list[list[Doubt]]:
    """For each cell, the doubts in its own outputs and those about the measurements that it reads."""
    states, found = states_in(notebook), []
    held: dict[str, list[Doubt]] = {}  # by variable
    for cell in notebook.cells:
        own = _marked(with_widgets_opened(cell.get("outputs", []), states))
        doubts = list(own)
        for statement in statements_of(cell.source) if cell.cell_type == "code" and (own or held) else []:
            read = [doubt for name in sorted(_reads(statement)) for doubt in held.get(name, [])]
            doubts += read
            passed_on = [doubt for doubt in read + own * _measures(statement) if doubt.note]
            for name in statement.writes:
                held[name] = list(dict.fromkeys(passed_on))
        held = {name: about for name, about in held.items() if about}
        found.append(list(dict.fromkeys(doubts)))
    return found


def _marked(outputs: Iterable[NotebookNode]) -> list[Doubt]:
    """labkit's views mark such a result with the attribute data-noisy, and its figures in their layout."""
    bundles = [output.get("data", {}) for output in outputs]
    pages = [data.get("text/html", "") for data in bundles]
    marks = [data[PLOTLY].get("layout", {}).get("meta") for data in bundles if PLOTLY in data]
    return [
        Doubt(str(mark["noisy"]), "") for mark in marks if isinstance(mark, dict) and mark.get("noisy")
    ] + [
        Doubt(str(mark["data-noisy"]), _note_beside(mark))
        for html in pages
        if "data-noisy" in html
        for mark in BeautifulSoup(html, "html.parser").select("[data-noisy]")
    ]


def _note_beside(mark: Tag) -> str:
    near = [mark.parent, mark.find_previous_sibling(), mark.find_next_sibling()]
    notes = [one.get_text() for one in near if one and "lk-note" in one.get_attribute_list("class")]
    notes.sort(key=lambda note: str(mark["data-noisy"]) not in note)
    return " ".join(notes[0].split()) if notes else ""


def _reads(statement: Statement) -> frozenset[str]:
    """A reveal's parameters name the variables of its measurement."""
    is_decorated = isinstance(node := statement.node, ast.FunctionDef) and node.decorator_list
    parameters = (one.arg for one in ast.walk(node) if isinstance(one, ast.arg))
    return statement.reads.union(parameters if is_decorated else ())


def _measures(statement: Statement) -> bool:
    called = [node.func for node in ast.walk(statement.node) if isinstance(node, ast.Call)]
    return any(getattr(one, "id", getattr(one, "attr", "")) in _TIMERS for one in called)
