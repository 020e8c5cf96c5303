import re

import nbformat
import plotly.graph_objects as go
import pytest

from labkit import host
from labkit.publish.classroom.collecting import collect
from labkit.publish.classroom.showing import class_page
from labkit.publish.files import course_notebooks
from labkit.publish.slides.build import build_slides
from labkit.publish.slides.pictures import PLOTLY
from tests.browser.chromium import new_tab
from tests.browser.decks import PAPER_WIDTHS, beyond_the_paper, open_deck, visit_slides
from tests.publish.samples import code, deck_of, hand_in, printed, shown, text
from tests.publish.site import dead_links

pytestmark = pytest.mark.browser


@pytest.fixture
def page(browser):
    with new_tab(browser, 1280, 720) as tab:
        yield tab.page
        assert tab.script_errors == []
        assert tab.outside_requests == []


def faults_of(slides):
    return [f"slide {n}: {fault}" for n, slide in enumerate(slides, 1) for fault in slide.faults]


def figure(*traces):
    return shown({PLOTLY: go.Figure(traces).to_plotly_json()})


@pytest.mark.parametrize("path", course_notebooks(), ids=lambda path: path.stem)
def test_every_slide_of_the_course_shows_whole_and_offline(page, executed, path, tmp_path):
    nbformat.write(executed(path), tmp_path / path.name)
    build_slides([tmp_path / path.name], tmp_path, execute=False)
    slides = visit_slides(page, tmp_path / f"{path.stem}.html")
    assert faults_of(slides) == [] and not any(slide.scrolls for slide in slides)
    assert not page.locator(".lk-not-on-slides").count()
    assert "REPOSITORY" not in page.locator(".slides").text_content()
    assert not page.locator(".lk-finding:not([open])").count()
    if path.stem[0].isdigit():
        assert " ".join(host().cpu.split()) in slides[0].text
        assert page.locator(".slides aside.notes").count()
        assert sum(slide.figures for slide in slides) >= 1
        assert sum("Now do this exercise" in slide.text for slide in slides) >= 2


@pytest.mark.parametrize("path", [path for path in course_notebooks() if path.name.startswith("06")])
def test_a_lesson_s_figures_are_inside_their_printed_pages(page, executed, path, tmp_path):
    nbformat.write(executed(path), tmp_path / path.name)
    build_slides([tmp_path / path.name], tmp_path, execute=False)
    open_deck(page, tmp_path / f"lessons/{path.stem}.html")
    assert page.locator(".deck-figure[data-drawn]").count() >= 2 and dead_links(tmp_path)[0] == []
    assert [beyond_the_paper(page, paper) for paper in PAPER_WIDTHS] == [[], []]


def test_too_much_for_one_slide_continues_or_scrolls_and_nothing_is_lost(page, tmp_path):
    paragraphs = [f"Paragraph {n} of many." for n in range(60)]
    deck = deck_of(
        tmp_path,
        text("## Long\n\n" + "\n\n".join(paragraphs), "slide"),
        code("", figure(go.Bar(y=[1, 2])), figure(go.Scatter(y=[2, 1])), slide="fragment"),
        code("", printed("".join(f"\x1b[31mline {n}\n" for n in range(300))), slide="slide"),
        code("", printed("x" * 2000), slide="slide"),
        code("", shown({"text/html": '<div style="width: 5000px">wide</div>'}), slide="slide"),
    )
    slides = visit_slides(page, deck)
    assert faults_of(slides) == []
    assert [line for s in slides for line in s.text.splitlines() if line.startswith("Para")] == paragraphs
    assert sum(slide.continued for slide in slides) >= 3
    assert sum(slide.figures for slide in slides) == 2
    assert re.findall(r"line (\d+)", "\n".join(slide.text for slide in slides)) == list(map(str, range(300)))
    assert [slide.scrolls for slide in slides] == [False] * (len(slides) - 1) + [True]


def test_formulas_are_typeset_offline_with_the_macros_of_earlier_cells(page, tmp_path):
    deck = deck_of(
        tmp_path,
        text(r"$\newcommand{\R}{\mathbb{R}}$", tags=["remove-cell"]),
        code("", shown({"text/latex": r"$\def\y{y}$"}), slide="skip"),
        text(r"$$\newcommand{\norm}[1]{\lVert #1 \rVert}$$", "slide"),
        text(r"$\norm{x} \in \R$, $\cancel{\y}$, \$5 and \$10" "\n\n" r"$$a = 1 \\ b = 2$$", "slide"),
        text(r"\begin{equation}\label{a} s = 1 \end{equation}" "\n\n" r"See $\eqref{a}$."),
    )
    slides = visit_slides(page, deck)
    assert faults_of(slides) == [] and "$5 and $10" in slides[-1].text and "\\" not in slides[-1].text
    formulas, errors = page.locator(".deck-body mjx-container"), page.locator("[data-mjx-error], [fill=red]")
    assert formulas.count() == 5 and not errors.count()
    assert formulas.nth(2).locator("[data-mml-node=mtr]").count() == 2
    open_deck(page, deck.parent / "lessons/talk.html")
    assert formulas.count() > 5 and not errors.count()


def test_the_index_leads_to_a_page_with_its_figures_and_formulas(page, tmp_path):
    deck = deck_of(tmp_path, text("# Title $x^2$"), code("", figure(go.Bar(y=[1])), slide="skip"))
    page.goto(deck.with_name("index.html").as_uri())
    page.locator("th mjx-container").wait_for()
    page.get_by_text("Read", exact=True).click()
    page.locator(".deck-figure[data-drawn] .trace path").wait_for()
    page.locator("mjx-container").wait_for()


def test_the_class_view_refreshes_itself(page, tmp_path):
    def write():
        (tmp_path / "class.html").write_text(class_page(collect(tmp_path), every=0.2), encoding="utf-8")

    hand_in(tmp_path / "a.json", cpu="Another CPU"), write()
    page.goto((tmp_path / "class.html").as_uri())
    hand_in(tmp_path / "b.json", figure=3), write()
    page.get_by_text("2 learners").wait_for()
    page.locator("circle").nth(1).wait_for()


def test_the_inspection_notices_a_blank_figure_something_cut_off_and_small_type(page, tmp_path):
    astray = shown({"text/html": '<div style="position: relative; left: -500px">astray</div>'})
    tiny = shown({"text/html": '<svg width="90" height="30"><text y="20" font-size="9">tiny</text></svg>'})
    deck = deck_of(tmp_path, *(code("", output, slide="slide") for output in (figure(), astray, tiny)))
    assert faults_of(visit_slides(page, deck)) == [
        "slide 2: a figure is blank",
        "slide 3: cut off: <div> astray",
        "slide 4: 15.3 px: tiny",
    ]


def test_a_result_waits_for_a_key_and_no_output_runs_a_script(page, tmp_path):
    markup = '<script>window.ran = 1</script><img src="data:," onerror="window.ran = 1"><p>shown</p>'
    outputs = printed(markup), shown({"text/html": markup})
    open_deck(page, deck_of(tmp_path, text("## Guess", "slide"), code("", *outputs, slide="fragment")))
    page.keyboard.press("ArrowRight")
    page.get_by_text("Guess", exact=True).wait_for()
    page.locator(".deck-printed").wait_for(state="hidden")
    page.keyboard.press("ArrowRight")
    page.locator(".deck-printed").wait_for()
    assert page.locator(".deck-printed").inner_text() == markup
    assert page.evaluate("window.ran") is None


def test_the_speaker_s_window_opens_at_its_key_and_not_for_printing(page, tmp_path):
    open_deck(page, deck_of(tmp_path, text("# Title", "slide", notes="Two minutes.")), "?notes")
    assert page.context.pages == [page] and page.locator(".deck-how-to-print").is_visible()
    with page.expect_popup() as opened:
        page.keyboard.press("s")
    opened.value.get_by_text("Two minutes.").wait_for()
