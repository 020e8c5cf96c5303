"""Views of `advise`: the annotated source, the diff, and the bytes that each edit saves."""

from __future__ import annotations

import os
import textwrap
from dataclasses import dataclass, field

import plotly.graph_objects as go

from labkit.core.frames import cell_name
from labkit.inplace.advising import Advice, Edit, Refusal
from labkit.views.base import figure, html, render
from labkit.views.charts import label, new_figure
from labkit.views.colours import PALETTE

_OPEN_ROWS = 18  # lines and remarks that fit a slide; the rest is folded
_BARS = 20
_KINDS = {
    "caller": "caller's",
    "saved": "for backward",
    "outside": "not ours",
    "read": "read later",
    "opaque": "in doubt",
    "form": "no edit",
}


@dataclass
class _Line:
    """A source line with its remarks. `heading` names the file at its first line."""

    number: int
    text: str = ""
    heading: str = ""
    edits: list[Edit] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)


def _file_lines(advice: Advice, filename: str) -> list[_Line]:
    lines: dict[int, _Line] = {}

    def line(number: int, text: str) -> _Line:
        return lines.setdefault(number, _Line(number, text))

    for edit in advice.edits:
        if edit.location.filename == filename:
            line(edit.location.lineno, edit.location.text).edits.append(edit)
    for refusal in advice.refusals:
        if refusal.location.filename == filename:
            line(refusal.location.lineno, refusal.location.text).refusals.append(refusal)
            for cited in (obstacle.location for obstacle in refusal.obstacles):
                if cited and cited.filename == filename:
                    line(cited.lineno, cited.text)
    ordered = [lines[number] for number in sorted(lines)]
    if source := advice.lines.get(filename):  # a location's own text has lost its indentation
        known = [item for item in ordered if str(item.number) in source]
        block = textwrap.dedent("\n".join(source[str(item.number)] for item in known))
        for item, text in zip(known, block.split("\n"), strict=False):
            item.text = text
    ordered[0].heading = cell_name(filename) or os.path.basename(filename)
    return ordered


@html.register
def _html(advice: Advice) -> str:
    items: list[Edit | Refusal] = [*advice.edits, *advice.refusals]
    filenames = dict.fromkeys(item.location.filename for item in items)
    lines = [line for filename in filenames for line in _file_lines(advice, filename)]
    rows = shown = 0
    while shown < len(lines) and rows < _OPEN_ROWS:
        rows += 1 + len(lines[shown].edits) + len(lines[shown].refusals)
        shown += 1
    return render("advice.html", advice=advice, shown=lines[:shown], folded=lines[shown:], kinds=_KINDS)


@figure.register
def _figure(advice: Advice) -> go.Figure:
    edits = sorted(advice.edits, key=lambda edit: -edit.saved_bytes)[:_BARS]
    unit, size = ("MiB", 2**20) if edits and edits[0].saved_bytes >= 2**20 else ("KiB", 2**10)
    which = f"the {_BARS} largest edits" if len(advice.edits) > _BARS else "each edit"
    title = f"Memory that {which} in {advice.name} no longer allocates"
    chart = new_figure(
        title, f"bytes not allocated in one call ({unit})", height=150 + 32 * max(len(edits), 1)
    )
    if not edits:
        chart.add_annotation(text=label(advice.summary), showarrow=False, xref="paper", yref="paper")
    names = [f"{edit.location.place}: {textwrap.shorten(edit.before, 40, placeholder='…')}" for edit in edits]
    chart.add_bar(
        x=[edit.saved_bytes / size for edit in edits],
        y=list(range(len(edits))),  # by position, since two edits on a line can read the same
        orientation="h",
        marker_color=PALETTE[2],
        hovertext=[label(edit.after) for edit in edits],
        hovertemplate=f"%{{hovertext}}<br>%{{x:.3~f}} {unit}<extra></extra>",
    )
    ticks = {"tickvals": list(range(len(edits))), "ticktext": list(map(label, names))}
    return chart.update_yaxes(autorange="reversed", showgrid=False, zeroline=False, **ticks)
