"""A talk as one self-contained page, and the index of a folder of them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from plotly.offline import get_plotlyjs
from pygments.formatters import HtmlFormatter

from labkit.publish.pages import asset, render_page
from labkit.publish.slides.formulas import FORMULA
from labkit.publish.slides.outline import Talk

HIGHLIGHTING = "\n".join(HtmlFormatter(style="default").get_token_style_defs(".highlight"))


@dataclass(frozen=True)
class Entry:
    """A row of the index. Either of its files may be ""."""

    deck: str
    title: str
    page: str = ""


def libraries_for(blocks: Iterable[str]) -> dict[str, str]:
    """The large scripts that these blocks need, by file name. Each begins with its licence."""
    html, found = "".join(blocks), {}
    if "data-figure=" in html:
        found["plotly.js"] = f"{get_plotlyjs()}\n{asset('templates/figures.js')}"
    if FORMULA in html:
        licence = f"/* MathJax\n{asset('slides/mathjax/LICENSE')}*/"
        found["mathjax.js"] = "\n".join(
            [licence, *map(asset, ("templates/formulas.js", "slides/mathjax/tex-svg-full.js"))]
        )
    return found


def deck_page(talk: Talk) -> str:
    slides = [talk.cover, *talk.slides]
    blocks = [html for s in slides for html in (s.heading, *s.notes, *(block.html for block in s.blocks))]
    scripts = (
        "slides/reveal/reveal.js",
        "slides/reveal/notes.js",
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
    )


def shows_outputs(deck: Path) -> bool:
    text = deck.read_text(encoding="utf-8", errors="replace") if deck.is_file() else ""
    return bool(re.search(r'<(div|pre|p) class="deck-(output|figure|printed|image)\b', text))


def index_page(entries: list[Entry]) -> str:
    return render_page("index.html", "Lessons and slides", [asset("templates/page.css")], entries=entries)
