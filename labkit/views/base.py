"""The two registries of views, and the templates behind the HTML ones."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

import jinja2
import plotly.graph_objects as go
from markupsafe import Markup, escape

from labkit import units
from labkit.machine.load import distrust
from labkit.views.code import highlight, language_of_cell
from labkit.views.colours import colours_for, known_colour

_TEMPLATES = Path(__file__).with_name("templates")


def _no_view(result: Any, what: str) -> TypeError:
    return TypeError(
        f"There is no {what} for a {type(result).__name__}. "
        "Pass the result of an instrument, such as compare(...) or footprint(...)."
    )


@functools.singledispatch
def html(result: Any) -> str:
    """Script-free HTML that carries its own styles, so it works in widgets, iframes and slides."""
    raise _no_view(result, "view")


@functools.singledispatch
def figure(result: Any) -> go.Figure:
    raise _no_view(result, "plot")


def measured_on(device: object) -> str:
    return "" if device is None else f"Measured on {device}"


def ticks(text: str) -> Markup:
    """Escape `text`, and set what stands between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_TEMPLATES),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
environment.filters.update(
    seconds=units.format_seconds,
    bytes=units.format_bytes,
    ratio=units.format_ratio,
    plural=units.plural,
    ticks=ticks,
    highlight=highlight,
    language=language_of_cell,
)
environment.globals.update(colours_for=colours_for, known_colour=known_colour, distrust=distrust)


@functools.cache
def _styles(template: str) -> str:
    sheets = [_TEMPLATES / "style.css", (_TEMPLATES / template).with_suffix(".css")]
    text = "".join(sheet.read_text(encoding="utf-8") for sheet in sheets if sheet.exists())
    return re.sub(r"\s+", " ", re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL))


def render(template: str, **context: Any) -> str:
    """Fill a template, with style.css and the stylesheet of the template's own name, if there is one."""
    body = environment.get_template(template).render(**context)
    # The last two classes keep MathJax away from dollar signs in the user's text.
    return f'<div class="lk tex2jax_ignore mathjax_ignore"><style>{_styles(template)}</style>{body}</div>'
