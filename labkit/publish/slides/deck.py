"""A talk as one self-contained page, and the index of a folder of them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from plotly.offline import get_plotlyjs
from pygments.formatters import HtmlFormatter

from labkit.publish.pages import asset, render_page
from labkit.publish.slides.formulas import FORMULA
from labkit.publish.slides.markdown import MERMAID
from labkit.publish.slides.outline import Slide, Talk

HIGHLIGHTING = "\n".join(HtmlFormatter(style="default").get_token_style_defs(".highlight"))
FITTING = (
    "templates/tables.js",
    "templates/drawings.js",
    "templates/fitting.js",
)  # for decks and pages alike


@dataclass(frozen=True)
class Entry:
    """A row of the index. Either of its files may be "", and `heading` is HTML."""

    deck: str
    heading: str
    page: str = ""


def libraries_for(blocks: Iterable[str]) -> dict[str, str]:
    """The large scripts that these blocks need, by file name. Each begins with its licence."""
    html, found = "".join(blocks), {}
    if "data-figure=" in html:
        found["plotly.js"] = f"{get_plotlyjs()}\n{asset('templates/figures.js')}"
    if f'class="{MERMAID}"' in html:
        licence = f"/* Mermaid\n{asset('slides/mermaid/LICENSE')}*/"
        found["mermaid.js"] = "\n".join(
            [licence, *map(asset, ("slides/mermaid/mermaid.min.js", "templates/diagrams.js"))]
        )
    if re.search(rf'class="[^"]*{FORMULA}', html):
        licence = f"/* MathJax\n{asset('slides/mathjax/LICENSE')}*/"
        found["mathjax.js"] = "\n".join(
            [licence, *map(asset, ("templates/formulas.js", "slides/mathjax/tex-svg-full.js"))]
        )
    return found


def _new_definitions(slides: list[Slide]) -> list[str]:
    """For each slide, the definitions of macros that the slide before it has not already made."""
    new, known = [], list[str]()
    for slide in slides:
        goes_on = slide.definitions[: len(known)] == known
        new.append("".join(slide.definitions[len(known) * goes_on :]))
        known = slide.definitions
    return new


def deck_page(talk: Talk, source: str) -> str:
    slides = [talk.cover, *talk.slides]
    blocks = [html for s in slides for html in (s.heading, *s.notes, *(block.html for block in s.blocks))]
    scripts = (
        "slides/reveal/reveal.js",
        "slides/reveal/notes.js",
        *FITTING,
        "templates/dividing.js",
        "templates/deck.js",
    )
    sheets = map(asset, ("templates/deck.css", "templates/print.css"))
    licences = map(asset, ("slides/reveal/LICENSE", "slides/reveal/LICENSE.marked"))
    return render_page(
        "deck.html",
        talk.title,
        [asset("slides/reveal/reveal.css"), HIGHLIGHTING, *talk.styles, *sheets],
        [*libraries_for(blocks).values(), *map(asset, scripts)],
        "\n".join(["This page contains reveal.js and, within it, marked.\n", *licences]),
        talk=talk,
        source=source,
        definitions=_new_definitions(slides),
    )


def shows_outputs(deck: Path) -> bool:
    text = deck.read_text(encoding="utf-8", errors="replace") if deck.is_file() else ""
    return bool(re.search(r'<(div|pre|p) class="deck-(output|figure|printed|image)\b', text))


def index_page(entries: list[Entry]) -> str:
    scripts = list(libraries_for(entry.heading for entry in entries).values())
    styles = [asset("templates/page.css")]
    return render_page("index.html", "Lessons and slides", styles, scripts, entries=entries)
