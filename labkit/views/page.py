"""A result as one page that needs no network and no script."""

from __future__ import annotations

from markupsafe import Markup

from labkit.core.results import Provenance, Result
from labkit.diagnosis.pairs import SideBySide
from labkit.timing import Comparison, Sweep
from labkit.units import listed
from labkit.views.base import environment, html
from labkit.views.plain import show_code


def _subject(result: Result) -> str:
    """What was run: a call's name, or a race's title or variants."""
    if isinstance(result, Comparison | Sweep):
        return result.title or listed(result.names)
    if isinstance(result, SideBySide):
        return listed(list(dict.fromkeys([result.before.name, result.after.name])))
    return str(getattr(result, "name", ""))


def page(result: Result, kind: str, provenance: Provenance, document: str) -> str:
    """`document` is the result's JSON, which the page carries so that `load` can read it."""
    view = html(result if type(result) in html.registry else show_code(result, "text"))
    title = " of ".join(filter(None, [kind.partition("_program")[0], _subject(result)]))
    title += f", in {provenance.notebook}" if provenance.notebook else ""
    template = environment.get_template("page.html")
    return template.render(title=title, view=Markup(view), provenance=provenance, document=document)
