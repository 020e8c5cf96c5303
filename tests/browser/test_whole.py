"""One notebook of things that are too large or folded away, as a deck, a page to read and on paper."""

import io
import os
import re
import shlex
import subprocess
from collections import Counter
from itertools import product
from pathlib import Path

import plotly.graph_objects as go
import pytest

from labkit.publish.slides.pictures import PLOTLY
from labkit.views.base import render
from tests.browser.chromium import PATIENCE_S, find_chromium, new_tab
from tests.browser.decks import CELLS, PAPER_WIDTHS, beyond_the_paper, open_deck, visit_slides
from tests.publish.samples import code, deck_of, printed, shown, text

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("whole")]
PdfReader = pytest.importorskip("pypdf").PdfReader

GUIDE = (Path(__file__).parents[2] / "docs/slides.md").read_text(encoding="utf-8")
ROWS, COLUMNS = list(product(range(2), range(14))), list(product(range(2), range(5)))
CELL_COUNT, GLYPH_COUNT = len(ROWS) * len(COLUMNS) + 30, 14 + 80 + 30
PHOTO = '<svg xmlns="http://www.w3.org/2000/svg" width="600" height="1500"><circle r="600"/></svg>'


def markup(html, **more):
    return code("", shown({"text/html": html}), slide="slide", **more)


def spanning_table():
    """As pandas writes one with two levels on each axis. Each cell names its four headings."""
    groups = "".join(f'<th colspan="5">C{c}</th>' for c in range(2))
    names = "".join(f"<th>D{d}</th>" for _, d in COLUMNS)
    head = f'<tr><th colspan="2" rowspan="2"></th>{groups}</tr><tr>{names}'
    body = "".join(
        f"<tr>{f'<th rowspan=14>A{a}</th>' * (b == 0)}<th>B{b}</th>"
        + "".join(f"<td>A{a}_B{b}_C{c}_D{d}</td>" for c, d in COLUMNS)
        + "</tr>"
        for a, b in ROWS
    )
    return f"<table><thead>{head}</tr></thead><tbody>{body}</tbody></table>"


def table_without_a_head():
    rows = "".join(f"<tr><th>B{b}</th><td>A0_B{b}_C0</td></tr>" for b in range(1, 30))
    first = '<tr><th rowspan="0">A0</th><th>B0</th><td>A0_B0_C0</td></tr>'
    return f"<table><tr><td></td><th></th><th>C0</th></tr>{first}{rows}</table>"


def figure(name, **layout):
    """It has its name in two opposite corners."""
    corners = [
        {"text": f"{name}{n}", "x": n, "y": 1 - n, "xref": "paper", "yref": "paper", "showarrow": False}
        for n in (0, 1)
    ]
    return shown({PLOTLY: go.Figure(go.Bar(y=[1]), {"annotations": corners, **layout}).to_plotly_json()})


@pytest.fixture(scope="module")
def deck(tmp_path_factory):
    sums = r" \\ ".join(rf"z &= \sum_{{k=1}}^n k^{{{n}}}" for n in range(14))
    photo = text("## Photo\n\n" + "Words. " * 150 + "\n\n![](attachment:a.svg)\n\n*CAPTION*", "slide")
    photo.attachments = {"a.svg": {"image/svg+xml": PHOTO}}
    warning = shown({"text/html": render("note.html", text="Do not trust it.", tone="warn", noisy="Busy.")})
    chain = " --> ".join(f"N{n}[node{n}]" for n in range(10))
    return deck_of(
        tmp_path_factory.mktemp("whole"),
        text("## Guess\n\n[Onward](#Photo)", "slide", notes="\n\n".join(f"spoken{n}" for n in range(30))),
        text("ANSWER", "fragment"),
        markup(spanning_table()),
        markup(table_without_a_head()),
        text(rf"\begin{{align}} {sums} \tag{{1}} \end{{align}}", "slide"),
        text("$$" + " + ".join(f"z_{{{n}}}" for n in range(80)) + "$$", "slide"),
        text(r"- $\begin{pmatrix}" + r" \\ ".join("z" * 30) + r"\end{pmatrix}$", "slide"),
        text(f"```mermaid\ngraph LR\n{chain}\n```\n\n```mermaid\ngraph LR\nA -->\n```", "slide"),
        text("<details><summary>Why?</summary>FOLDED<details>DEEPER</details></details>", "slide"),
        markup(f'<div style="height: 90px; overflow: auto">{"<p>scrolled</p>" * 20}</div>'),
        markup('<div style="width: 3000px; height: 900px; text-align: right">FARTHEST</div>'),
        markup('<div class="lk">A view<details><summary>Appendix</summary>UNREAD</details></div>'),
        photo,
        code("", printed("".join(f"line{n}\n" for n in range(40))), slide="subslide"),
        code("", warning, figure("PLAIN"), figure("HUGE", width=1600, height=1600), slide="slide"),
    )


@pytest.fixture(scope="module")
def page(browser):
    with new_tab(browser, 1280, 720) as tab:
        yield tab.page
        assert tab.script_errors == [] and tab.outside_requests == []


@pytest.fixture(scope="module")
def slides(page, deck):
    """`page` then stays on the deck."""
    return visit_slides(page, deck, "?print-pdf")


def assert_each_cell_is_under_its_headings(cells):
    assert len(cells) == len({words for words, _ in cells}) == CELL_COUNT
    assert [cell for cell in cells if sorted(cell[1]) != cell[0].split("_")] == []


def words_on_each_page(pdf):
    """Chromium leaves out of a PDF the text that is off the sheet, or that a box clips away."""
    return [sheet.extract_text().split() for sheet in PdfReader(io.BytesIO(pdf)).pages]


def assert_nothing_is_lost(pages):
    count = Counter(word for words in pages for word in words)
    once = ["ANSWER", "FOLDED", "DEEPER", "FARTHEST", "CAPTION", *(f"line{n}" for n in range(40))]
    assert [word for word in [*once, *(f"node{n}" for n in range(10))] if count[word] != 1] == []
    assert count["scrolled"] == 20
    cells = [(word, words) for words in pages for word in words if re.match(r"A\d_B", word)]
    assert len(cells) == CELL_COUNT and all({*cell.split("_")} <= {*words} for cell, words in cells)
    for name in ("PLAIN", "HUGE"):
        assert any({f"{name}0", f"{name}1"} <= {*words} for words in pages)


def test_every_slide_shows_whole(slides):
    assert [fault for slide in slides for fault in slide.faults] == []
    assert ["FARTHEST" in slide.text for slide in slides if slide.scrolls] == [True]
    assert sum(slide.glyphs for slide in slides) == GLYPH_COUNT
    everything = "\n".join(slide.text for slide in slides)
    assert "node9" in everything and "node9]" not in everything and "Mermaid cannot draw this" in everything
    assert "Why?" in everything and "FOLDED" not in everything


def test_each_table_cell_is_under_its_headings_on_every_slide(slides):
    assert_each_cell_is_under_its_headings([cell for slide in slides for cell in slide.cells])


def test_a_warning_about_load_is_once_on_each_slide_with_a_figure_of_its_cell(slides):
    warnings = [slide.text.count("Do not trust it.") for slide in slides]
    assert [n for n, slide in zip(warnings, slides, strict=True) if slide.figures] == [1, 1]
    assert sum(warnings) == 2


def test_a_link_leads_to_its_slide_and_a_caption_stays_with_its_photo(page, slides):
    page.evaluate("Reveal.slide(1)")
    page.get_by_role("link", name="Onward").click()
    page.wait_for_function("Reveal.getCurrentSlide().querySelector('#Photo')")
    assert page.locator(".deck-slide:has(img)").get_by_text("CAPTION").count() == 1


def test_a_printed_deck_has_a_whole_page_for_each_slide(page, slides):
    pages = words_on_each_page(page.pdf(prefer_css_page_size=True))
    assert len(pages) == len(slides) and "ANSWER" in pages[1] and "spoken0" not in pages[1]
    assert any("More on the lesson's page: Appendix" in " ".join(words) for words in pages)
    assert_nothing_is_lost(pages)


def test_the_guide_s_command_prints_a_deck_with_all_its_notes(browser, deck, tmp_path):
    (command,) = re.findall(r"^chromium (--headless .*)", GUIDE, re.M)
    command = command.replace("$PWD/slides/06-plus-equals.html", str(deck))
    own = [f"--user-data-dir={tmp_path}", "--disable-background-networking"]
    own += ["--no-sandbox"] * (os.geteuid() == 0)
    words = [find_chromium(), *own, *shlex.split(command)]
    subprocess.run(words, cwd=tmp_path, check=True, capture_output=True, timeout=PATIENCE_S)
    pages = words_on_each_page((tmp_path / "06.pdf").read_bytes())
    assert_nothing_is_lost(pages)
    assert [word for words in pages for word in words if "spoken" in word] == [
        f"spoken{n}" for n in range(30)
    ]


def test_a_printed_handout_has_everything_inside_its_pages(browser, deck):
    with new_tab(browser, 1280, 720) as tab:
        open_deck(tab.page, deck.parent / "lessons/talk.html")
        assert_each_cell_is_under_its_headings(tab.page.locator("main").evaluate(CELLS))
        for paper in PAPER_WIDTHS:
            pages = words_on_each_page(tab.page.pdf(format=paper))
            assert_nothing_is_lost(pages)
            assert any("UNREAD" in words for words in pages)
            assert not any(words[-1:] in (["Photo"], ["Guess"]) for words in pages)
        assert [beyond_the_paper(tab.page, paper) for paper in PAPER_WIDTHS] == [[], []]
        assert tab.script_errors == [] and tab.outside_requests == []
