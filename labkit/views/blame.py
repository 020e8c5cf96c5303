"""Views of `blame`."""

from __future__ import annotations

import plotly.graph_objects as go

from labkit.inplace.blaming import Blame
from labkit.views.base import figure, html, render
from labkit.views.charts import GRID, label, new_figure
from labkit.views.colours import PALETTE

#: For each event of a timeline: its colour, its marker and the side on which its label stands.
_MARKS = {
    "switched on": (PALETTE[4], "x", "bottom center"),
    "made": (PALETTE[2], "square", "top center"),
    "saved": (PALETTE[0], "circle", "top center"),
    "read": (PALETTE[5], "circle", "top center"),
    "overwritten": (PALETTE[4], "x", "bottom center"),
    "refused": (PALETTE[3], "x", "bottom center"),
    "needed": (PALETTE[1], "diamond", "top center"),
}


@html.register
def _html(result: Blame) -> str:
    return render("blame.html", result=result)


@figure.register
def _figure(result: Blame) -> go.Figure:
    rows = [f"finding {number} ({finding.kind})" for number, finding in enumerate(result.findings, 1)]
    title = f"Saved, overwritten and needed in {result.name}" if rows else f"{result.name}: {result.status}"
    chart = new_figure(title, "operators run so far (count)", height=190 + 64 * max(len(rows), 1))
    events = [
        (row, event)
        for row, finding in zip(rows, result.findings, strict=True)
        for event in finding.timeline
        if event.position is not None
    ]
    for row in rows:
        x = [event.position for other, event in events if other == row]
        line = {"color": GRID, "width": 8}
        chart.add_scatter(x=x, y=[row] * len(x), mode="lines", line=line, showlegend=False, hoverinfo="skip")
    for what, (colour, symbol, side) in _MARKS.items():
        if points := [(row, event) for row, event in events if event.what == what]:
            chart.add_scatter(
                name=what,
                x=[event.position for _, event in points],
                y=[row for row, _ in points],
                text=[f"line {event.location.lineno}" if event.location else "" for _, event in points],
                hovertext=[label(event.location or "not seen") for _, event in points],
                mode="markers+text",
                textposition=side,
                marker={"color": colour, "symbol": symbol, "size": 13},
                cliponaxis=False,
            )
    end = max(result.operators, 1)
    chart.update_xaxes(range=[-0.04 * end, 1.04 * end])
    return chart.update_yaxes(type="category", range=[len(rows) - 0.4, -0.6], showgrid=False)
