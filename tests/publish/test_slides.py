import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import plotly.graph_objects as go
import psutil
import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st
from nbformat.v4 import new_notebook, new_output, new_raw_cell

from labkit import host
from labkit.cli import main
from labkit.publish import PublishError
from labkit.publish.slides.content import WIDGET
from labkit.publish.slides.outline import outline
from labkit.publish.workdir import copy_notebooks
from labkit.timing.results import Comparison, Timing
from labkit.views import html
from labkit.views.base import render
from tests.publish.samples import code, deck_of, printed, save, shown, text
from tests.publish.site import body_of, slides_in

SVG = '<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>'


def talk_of(*cells):
    return outline(new_notebook(cells=list(cells)), Path("talk.ipynb"))


def test_slide_metadata_decides_what_is_shown(tmp_path):
    deck = deck_of(
        tmp_path,
        code("SET_UP", printed("SET_UP"), tags=["setup"]),
        text("# The *title*\n\nIts lead.", "slide", notes="Welcome"),
        code("SKIPPED", shown({"text/plain": "SKIPPED"}, labkit={"machine": "A <big> GPU"}), slide="skip"),
        text("## Guess", "slide", notes="2 min"),
        code("HIDDEN", printed("result"), slide="fragment", tags=["hide-input"]),
        code("visible", printed("HIDDEN"), slide="-", tags=["hide-output"]),
        text("the usual mistake", "notes"),
        text("detail", "subslide"),
        code("HIDDEN", slide="slide", tags=["hide-input"]),
    )
    slides = slides_in(deck)
    assert not any(word in deck.read_text(encoding="utf-8") for word in ("SET_UP", "SKIPPED"))
    assert "HIDDEN" not in str(slides)
    cover, guess, detail = slides.select(".deck-slide")
    assert cover.get_text(" ", strip=True) == "The title Its lead. Measured on A <big> GPU Welcome"
    assert [(b.text.strip(), b["data-step"]) for b in guess.select(".deck-block")] == [
        ("result", "1"),
        ("visible", "1"),
    ]
    assert guess.aside.get_text("|", strip=True) == "2 min|the usual mistake"
    assert detail.parent is guess.parent
    assert detail.select_one(".deck-topic").text == "Guess"


def test_a_fragment_and_what_follows_it_appear_together():
    (slide,) = talk_of(text("a", "slide"), text("b", "fragment"), text("c"), text("d", "fragment")).slides
    assert [block.step for block in slide.blocks] == [0, 1, 1, 2]


def test_a_notebook_without_slide_metadata_breaks_at_its_headings():
    talk = talk_of(text("intro\n\n## One\n\n```python\n# no heading\n```\n\n## Two"), code("1"))
    assert talk.title == "talk"
    assert [(slide.heading, len(slide.blocks)) for slide in talk.slides] == [("", 1), ("One", 1), ("Two", 1)]


def test_widgets_leave_their_static_view_and_solutions_leave_nothing(tmp_path):
    view = '<style>.mine{}</style><p>score</p><details class="lk-not-on-slides">THE_SOLUTION</details>'
    alive = shown({WIDGET: {"model_id": "1"}, "text/html": view, "text/plain": "VBox()"})
    dead = shown({WIDGET: {"model_id": "2"}, "text/plain": "IntSlider()"})
    deck = deck_of(tmp_path, code("", alive, alive, dead))
    assert [block.text.strip() for block in slides_in(deck).select(".deck-block")] == ["score"] * 2
    assert "THE_SOLUTION" not in deck.read_text(encoding="utf-8")
    assert deck.read_text(encoding="utf-8").count(".mine{}") == 1


@given(
    st.lists(
        st.sampled_from(["<b>", "</pre>", "<script>", "&amp;", "$x$", "# h", "{{ 1 }}", '"', "é"]), min_size=1
    )
)
def test_printed_text_stays_text(pieces):
    words = "".join(pieces)
    cell = code("", *map(printed, pieces), shown({"text/plain": words}))
    for block in talk_of(cell).slides[0].blocks:
        page = BeautifulSoup(block.html, "html.parser")
        assert (page.text, len(page.find_all())) == (words, 1)


def test_a_progress_bar_leaves_its_last_state():
    (block,) = talk_of(code("", printed("1%\r"), printed("100%\r\ndone\n"))).slides[0].blocks
    assert BeautifulSoup(block.html, "html.parser").text == "100%\ndone"


def test_only_a_deck_with_formulas_carries_mathjax_and_its_licence(tmp_path):
    deck = deck_of(tmp_path, text("$x_i^2$ and `$HOME$`"))
    assert [f.text for f in slides_in(deck).select(".deck-formula, code")] == [r"\(x_i^2\)", "$HOME$"]
    assert "Apache License" in deck.read_text(encoding="utf-8")
    assert "Apache License" not in deck_of(tmp_path, text("`$HOME$`")).read_text(encoding="utf-8")


def test_raw_cells_json_backspaces_and_image_widths(tmp_path):
    outputs = shown({"application/json": {"loss": 0.5}, "text/plain": "<JSON>"}), printed("1/2\b\b\b2/2")
    image = shown({"image/png": "AAAA"}, **{"image/png": {"width": 200}})
    cells = new_raw_cell("<raw>"), code("", *outputs, image)
    slides = slides_in(deck_of(tmp_path, *cells))
    shown_text = ["<raw>", '{\n  "loss": 0.5\n}', "2/2"]
    assert [pre.text.strip() for pre in slides.select("pre")] == shown_text and slides.img["width"] == "200"


def test_the_command_builds_widgets_and_stops_at_ctrl_c(tmp_path):
    sources = (
        "import ipywidgets as w\nw.interact(lambda n=3: print(n * 7));",
        "out = w.Output()\nwith out:\n    for n in range(30):\n        display(n)\nout",
        "several = w.SelectMultiple(options='abc', index=(0, 2))\n"
        "w.Tab([w.interactive(lambda s: print(s), s=several)], titles=['T'])",
    )
    save(tmp_path / "talk.ipynb", *(code(source, tags=["hide-input"]) for source in sources))
    save(
        tmp_path / "slow.ipynb",
        code("import os, time\nopen('pid', 'w').write(str(os.getpid()))\ntime.sleep(900)"),
    )
    save(tmp_path / "later.ipynb")
    (pid := tmp_path / "pid").touch()
    words = ["slides", "talk.ipynb", "slow.ipynb", "later.ipynb", "--out", "out", "--timeout", "200"]
    with subprocess.Popen(
        [sys.executable, "-m", "labkit", *words],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as command:
        while command.poll() is None and not pid.read_text():
            time.sleep(0.05)
        command.send_signal(signal.SIGINT)
        errors = command.communicate()[1]
    assert command.returncode == 130 and errors.endswith("interrupted\n") and "Traceback" not in errors
    assert not psutil.pid_exists(int(pid.read_text())) and not (tmp_path / "out/later.html").exists()
    held = [one.text for one in slides_in(tmp_path / "out/talk.html").select("pre, h4")]
    assert held == ["n: 3", "21", *map(str, range(30)), "T", "s: a, c", "('a', 'c')"]
    assert "talk.html" in (tmp_path / "out/index.html").read_text("utf-8")


def test_an_error_quotes_the_line_that_failed(tmp_path, capsys):
    source = "\n".join(["", "def f():", "    return 1 / 0", *["x = 1"] * 20, "y = f()", "z = 2"])
    assert main(["slides", str(save(tmp_path / "a.ipynb", code(source))), "--out", str(tmp_path)]) == 1
    assert ":\n    y = f()\nZeroDivisionError" in capsys.readouterr().err


def test_a_measured_deck_is_never_replaced_by_an_empty_one(tmp_path):
    before = (deck := deck_of(tmp_path, code("1", printed("measured")))).read_bytes()
    with pytest.raises(PublishError, match="No new deck"):
        deck_of(tmp_path, code("1"))
    assert deck.read_bytes() == before and "measured" in (deck.parent / "lessons/talk.html").read_text(
        "utf-8"
    )


def test_a_closed_pipe_does_not_stop_the_batch(tmp_path):
    notebooks = [str(save(tmp_path / f"{name}.ipynb", text("# A"))) for name in "ab"]
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "labkit", "slides", *notebooks, "--out", str(tmp_path)]
    assert subprocess.run(command, stdout=writing, stderr=writing).returncode == 0
    os.close(writing)
    assert (tmp_path / "b.html").exists()


def test_it_says_that_edits_in_the_work_folder_are_not_used(tmp_path, monkeypatch, capsys):
    course = [save(tmp_path / f"own/{name}.ipynb", text("# A")) for name in "ab"]
    monkeypatch.setattr("labkit.publish.slides.build.course_notebooks", lambda: course)
    monkeypatch.chdir(tmp_path)
    copy_notebooks(course, tmp_path / "course")
    save(tmp_path / "course/b.ipynb", text("# Mine"))
    assert main(["slides", "--out", "out"]) == 0
    assert f"from {tmp_path / 'own'}.\nYour edits to b.ipynb in ./course" in capsys.readouterr().out


def test_a_noisy_measurement_is_warned_of(tmp_path, capsys):
    def race(*samples):
        timings = {"a": Timing((1.0,) * 6, 1, 1, False), "b": Timing(samples, 1, 1, False)}
        return code("", shown({"text/html": html(Comparison(timings, "", "cpu", 1, True, False))}))

    deck_of(tmp_path, race(0.5, 0.7, 1, 1, 1.4, 2), race(0.5, 0.5, 0.5, 0.5, 0.5, 0.6))
    (warning,) = capsys.readouterr().err.splitlines()
    assert "cell 1: too noisy to teach from: the speedup of b is 1.00× (0.50 to 2.00)" in warning


def test_a_warning_about_load_follows_the_measurement_to_the_slides_that_show_it():
    def result(source):
        return code(source, printed(source), slide="slide", tags=["hide-input"])

    warning = shown({"text/html": render("note.html", text="Do not trust it.", tone="warn", noisy="Busy.")})
    talk = talk_of(
        code("x = ones(3)\nfor _ in timing('a'):\n    race = compare(x)", warning, slide="skip"),
        result("plot(race)"),
        result("# the race\nprint(x)"),
        code("%time pass\ngains = {n: race.speedup(n) for n in x}", slide="skip"),
        result("table(gains)"),
        result("@reveal('a')\ndef _(race): ..."),
        code("race = compare(x)", slide="skip"),
        result("plot(race)"),
    )
    assert [bool(slide.doubts) for slide in talk.slides] == [True, False, True, True, False]
    assert talk.slides[0].doubts == ["Do not trust it."]
    assert len(talk.warnings) == 1 and "cell 2: too noisy to teach from: Busy." in talk.warnings[0]


def test_a_badge_is_its_words_and_never_part_of_the_title_slide(tmp_path):
    badge = "[![Open it](https://example.org/badge.svg)](https://example.org)"
    deck = deck_of(
        tmp_path, text(f"# Title {badge}\n\n{badge}\n\nThe lead.\n\n![A plot](https://example.org/a.png)")
    )
    assert [one.get_text(" ", strip=True) for one in slides_in(deck).select(".deck-body")] == [
        "Title The lead.",
        "A plot",
    ]
    assert body_of(deck.parent / "lessons/talk.html").select_one("p > a[href^=https]").text == "Open it"


def test_a_slide_s_own_text_and_notes_can_use_the_cell_s_attachment():
    cell = text("Long.", notes="![](attachment:b.png)")
    cell.metadata.labkit["slide"], cell.attachments = (
        "![](attachment:b.png)",
        {"b.png": {"image/png": "AAAA"}},
    )
    (slide,) = talk_of(cell).slides
    assert all("base64,AAAA" in html for html in (slide.blocks[0].html, slide.notes[0]))


def test_the_page_to_read_has_the_whole_lesson(tmp_path):
    view = shown({"text/html": '<p>card</p><details class="lk-not-on-slides">hint</details>'})
    cells = (
        code("SET_UP", tags=["setup"]),
        text("Skipped", "skip"),
        text("FOR_THE_SPEAKER", "notes"),
        code("# @title Draw\nfolded()", view, tags=["hide-input"]),
    )
    page = body_of(deck_of(tmp_path, *cells).parent / "lessons/talk.html")
    assert all(word in page.main.text for word in ("Skipped", "folded", "card", "hint"))
    assert "SET_UP" not in page.main.text and "FOR_THE_SPEAKER" not in page.main.text


def test_a_lesson_leads_with_its_diagram_and_its_result():
    drawing = code("", shown({"text/html": '<svg class="lk-sketch"></svg>'}))
    long = text("A long paragraph.", "slide")
    long.metadata["labkit"] = {"slide": "Short."}
    cells = [long, drawing, code("measure()", printed("result"), slide="slide")]
    notebook = new_notebook(cells=cells, metadata={"labkit": {"results_first": True}})
    first, second = outline(notebook, Path("talk.ipynb")).slides
    assert "lk-sketch" in first.blocks[0].html and first.blocks[1].html == "<p>Short.</p>"
    assert "result" in second.blocks[0].html and "measure" in second.blocks[1].html


def test_images_are_embedded_and_one_from_the_network_is_reported(tmp_path, capsys):
    (tmp_path / "my plot.svg").write_text(SVG)
    cell = text("![a](my%20plot.svg) ![b](attachment:b.png) ![c](https://example.org/c.png)")
    cell.attachments = {"b.png": {"image/png": "AAAA"}}
    slides = slides_in(deck_of(tmp_path, cell, code("", shown({"image/svg+xml": SVG}))))
    kinds = [image["src"].split(";")[0] for image in slides.select("img")]
    assert kinds == ["data:image/svg+xml", "data:image/png", "data:image/svg+xml"]
    assert "talk.ipynb, cell 1: https://example.org/c.png" in capsys.readouterr().err


def test_a_figure_that_colab_saved_as_a_script_is_recovered(tmp_path):
    saved = go.Figure(go.Bar(y=[3, 4]), {"title": "</div>"}).to_html(include_plotlyjs="cdn")
    slides = slides_in(deck_of(tmp_path, code("", shown({"text/html": saved}))))
    figure = json.loads(slides.select_one(".deck-figure")["data-figure"])
    assert (figure["data"][0]["y"], figure["layout"]["title"]["text"]) == ([3, 4], "</div>")
    assert not slides.select("script")


def test_saved_outputs_that_are_absent_or_errors_are_reported(tmp_path, capsys):
    assert "not recorded" in slides_in(deck_of(tmp_path, code("1"))).text
    assert "no saved outputs" in capsys.readouterr().err
    error = new_output(
        "error", ename="KeyError", evalue="'<k>'", traceback=["\x1b[31mKeyError\x1b[0m: '<k>'"]
    )
    assert "KeyError: '<k>'" in slides_in(deck_of(tmp_path, code("1", error))).text
    assert "cell 1: its saved output is an error" in capsys.readouterr().err


def test_an_instructor_s_notebook_runs_beside_its_data_and_is_not_changed(tmp_path):
    kernel = {"name": "conda-env-elsewhere-py", "display_name": "Elsewhere"}
    path = save(
        tmp_path / "Leçon nº 1 #2.ipynb", code("print(open('data.txt').read() * 2)"), kernelspec=kernel
    )
    (tmp_path / "data.txt").write_text("ab")
    before = path.read_bytes()
    assert main(["slides", str(path), "--out", str(tmp_path / "out")]) == 0
    slides = slides_in(tmp_path / "out/Leçon nº 1 #2.html")
    assert slides.select_one(".deck-printed").text == "abab"
    assert host().cpu in slides.select_one(".deck-machine").text
    assert 'href="./Le%C3%A7on%20n%C2%BA%201%20%232.html"' in (tmp_path / "out/index.html").read_text("utf-8")
    assert path.read_bytes() == before


def test_a_failing_cell_is_named_and_the_earlier_deck_stays(tmp_path, capsys):
    deck = deck_of(tmp_path, text("# Earlier"))
    before = deck.read_bytes()
    failing = save(tmp_path / "talk.ipynb", text("# Later"), code("1 / 0"))
    sound = save(tmp_path / "sound.ipynb", text("# Sound"))
    assert main(["slides", str(failing), str(sound), "--out", str(deck.parent)]) == 1
    assert "talk.ipynb, cell 2 of 2 failed:\n    1 / 0\nZeroDivisionError" in capsys.readouterr().err
    assert deck.read_bytes() == before
    index = BeautifulSoup((deck.parent / "index.html").read_text("utf-8"), "html.parser")
    assert [link.text for link in index.select("th a")] == ["Sound", "Earlier"]


@pytest.mark.parametrize("name", ["index.html", "talk.html"])
def test_a_page_that_labkit_did_not_write_is_not_overwritten(tmp_path, capsys, name):
    (tmp_path / name).write_text("my own page")
    assert main(["slides", str(save(tmp_path / "talk.ipynb")), "--out", str(tmp_path)]) == 1
    assert "not written by labkit" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "my own page"


def test_no_two_pages_get_one_name(tmp_path, capsys):
    first, second = (str(save(tmp_path / folder / "index.ipynb")) for folder in "ab")
    options = ["--no-execute", "--out", str(tmp_path / "out")]
    assert main(["slides", first, second, *options]) == 1
    assert "would both become" in capsys.readouterr().err
    assert main(["slides", first, first, *options]) == 0
    assert {page.name for page in (tmp_path / "out").iterdir()} == {
        "index.html",
        "index-slides.html",
        "lessons",
    }
