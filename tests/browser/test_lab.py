"""A learner in the real JupyterLab: cell by cell, with second thoughts, and back the next day."""

import json
import re

import pytest

from labkit.course.progress import FILE_NAME
from tests.browser.chromium import new_tab
from tests.browser.jupyterlab import Notebook, lab_server

pytestmark = pytest.mark.browser

LESSON = "00-measure-first.ipynb"
# The browser shares the machine, so a timed verdict may be any of these.
VERDICT = re.compile("As you predicted|A surprise|Not scored: disturbed")


@pytest.fixture
def lab(browser, tmp_path):
    def start(**options):
        return lab_server(tmp_path / "course", tmp_path / "home", **options)

    return start


@pytest.fixture
def page(browser):
    with new_tab(browser, 1280, 900) as tab:
        yield tab.page


def chosen(notebook, index):
    return notebook.cell(index).locator("button.lk-guess.mod-primary")


def visible_text(notebook):
    return "\n".join(notebook.page.locator(".jp-Cell-outputWrapper").evaluate_all(_VISIBLE_TEXT))


# JupyterLab lets the browser skip the layout of cells that are out of view, which empties their innerText.
_VISIBLE_TEXT = """outputs => outputs.flatMap(box => [...box.querySelectorAll(".jp-OutputArea-child")])
  .filter(output => getComputedStyle(output).display !== "none")
  .map(output => { const copy = output.cloneNode(true);
    copy.querySelectorAll("style").forEach(sheet => sheet.remove()); return copy.textContent; })"""


def move_slider(notebook, index, key="ArrowRight"):
    notebook.cell(index).locator(".noUi-handle").first.press(key)


def test_guess_rerun_restart_save_and_come_back_the_next_day(lab, page, tmp_path):
    with lab() as server:
        notebook = Notebook(page, server, LESSON)
        first, second, explorer = map(notebook.index_of, ('id="spread"', 'id="mirror"', "explore(resolve"))
        notebook.take(end=first + 1)

        # The keyboard reaches an option. A click selects the cell, so Shift+Enter runs it again.
        notebook.cell(first).get_by_role("button", name="Under 10% longer").focus()
        page.keyboard.press("Tab")
        page.keyboard.press("Space")
        chosen(notebook, first).filter(has_text="Up to twice").wait_for()
        notebook.cell(first).get_by_role("button", name="More than twice as long").click()
        chosen(notebook, first).filter(has_text="More than twice").wait_for()
        assert notebook.shift_enter() == first
        chosen(notebook, first).filter(has_text="More than twice").wait_for()

        notebook.restart()
        notebook.cell(first).get_by_text("This is a saved copy").wait_for()
        notebook.take(end=first + 1)
        chosen(notebook, first).filter(has_text="More than twice").wait_for()

        # The second prediction is passed over, and guessed when its answer is on the screen.
        notebook.take(start=first + 1, end=explorer + 1)
        notebook.cell(notebook.index_of('@reveal("spread")')).get_by_text(VERDICT).wait_for()
        assert chosen(notebook, first).is_disabled()
        notebook.guess(second, 0)
        late = notebook.cell(notebook.index_of('@reveal("mirror")'))
        late.get_by_text("guessed afterwards").wait_for()
        assert "As you predicted" not in late.text_content()

        move_slider(notebook, explorer)
        notebook.cell(explorer).get_by_text("Explorer at extra percent = 1,").wait_for(state="attached")
        assert "saved copy" not in visible_text(notebook)
        assert notebook.errors() == []

        # Once the kernel is shut down, no control is left to click.
        notebook.command("notebook:shutdown-kernel")
        for index in (first, explorer):
            notebook.select(index)
            notebook.cell(index).get_by_text("the kernel that made it has gone").wait_for()
            assert not notebook.cell(index).locator(".lk-live").is_visible()
        notebook.command("docmanager:save")

    assert "widget-view" not in (tmp_path / "course" / LESSON).read_text(encoding="utf-8")
    predictions = json.loads((tmp_path / "course" / FILE_NAME).read_bytes())["lessons"]["00"]["predictions"]
    assert [predictions[id]["late"] for id in ("spread", "mirror")] == [False, True]

    with lab() as server:
        start_page = Notebook(page, server, "start-here.ipynb")
        start_page.page.get_by_text("Go on with 00 Measure first").wait_for()
        notebook = Notebook(page, server, LESSON)
        notebook.select(explorer)
        notebook.cell(explorer).get_by_text("B: 404 rows").wait_for()
        text = visible_text(notebook)
        assert "Error displaying widget" not in text and VERDICT.search(text)
        assert re.search(r"More than twice as long\s+your guess", text) and "Run All Above" in text

        # Resuming as the page says makes the exercise work.
        exercise = notebook.index_of('check("paired-speedup"')
        notebook.select(exercise)
        notebook.command("notebook:run-all-above")
        answer = "check('paired-speedup', lambda old, new: (old / new).median())"
        notebook.type_into(exercise, answer)
        notebook.run(exercise)
        notebook.cell(exercise).get_by_text("Solved").wait_for()
        assert notebook.errors() == []


@pytest.mark.thorough
def test_a_server_without_labkits_extension_shows_no_dead_widget_either(lab, page, tmp_path):
    config = {"ServerApp": {"jpserver_extensions": {"labkit.publish.saving": False}}}
    with lab(server_config=config) as server:
        notebook = Notebook(page, server, LESSON)
        first = notebook.index_of('id="spread"')
        notebook.take(end=notebook.index_of("begin(") + 1)
        notebook.run(first)
        notebook.guess(first, 1)
        notebook.cell(first).get_by_text("your guess", exact=True).wait_for(state="attached")
        notebook.command("docmanager:save")
    assert "widget-view" in (tmp_path / "course" / LESSON).read_text(encoding="utf-8")
    with lab(server_config=config) as server:
        notebook = Notebook(page, server, LESSON)
        notebook.select(first)
        notebook.cell(first).get_by_text("your guess", exact=True).wait_for()
        assert "Error displaying widget" not in visible_text(notebook)


def test_stop_ends_run_all_and_an_explorer_and_breaks_no_later_cell(lab, page):
    with lab() as server:
        notebook = Notebook(page, server, "06-plus-equals.ipynb")
        sweep, explorer = notebook.index_of("by_size = sweep("), notebook.index_of("explore(race_at")
        stalls = "lambda n: adds if n < 2**12 else print('stalled') or __import__('time').sleep(1e6),"
        notebook.type_into(sweep, notebook.sources()[sweep].replace("adds,", stalls))
        page.evaluate(
            "() => { window.jupyterapp.commands.execute('notebook:run-all-cells').catch(() => {}) }"
        )
        notebook.cell(sweep).locator(".jp-OutputArea").get_by_text("stalled").wait_for(state="attached")
        notebook.command("notebook:interrupt-kernel")
        notebook.cell(sweep).get_by_text("Stopped.").wait_for(state="attached")
        notebook.wait_until_idle()
        assert (
            notebook.code_cells()[-1]["execution_count"] is None
            and not page.get_by_text("End of the lesson").count()
        )

        endless = "budget_s=1e6 if tokens == 256 else 1,"
        notebook.type_into(explorer, notebook.sources()[explorer].replace("budget_s=1,", endless))
        notebook.take(start=sweep + 1, guess=0)
        assert notebook.errors() == []
        assert (
            "Not scored: stopped" in notebook.cell(notebook.index_of('@reveal("add-alone")')).text_content()
        )
        plot = notebook.cell(notebook.index_of("plot(footprint(")).locator(".jp-RenderedPlotly")
        plot.evaluate("box => box.scrollIntoView()")
        plot.locator(".trace path").first.wait_for(state="attached")
        assert not plot.locator('[data-title^="Share"]').count()

        move_slider(notebook, explorer)
        live = notebook.cell(explorer).locator(".lk-explorer")
        live.get_by_text("Measuring…").wait_for()
        notebook.command("notebook:interrupt-kernel")
        live.get_by_text("Stopped before tokens = 256").wait_for()
        assert "64 tokens" not in live.text_content()
        move_slider(notebook, explorer, "ArrowLeft")
        live.get_by_text("64 tokens").wait_for()
