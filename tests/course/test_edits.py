"""What a learner's edits do to the cells after them, in a real kernel and on the real lessons."""

import json
import subprocess
import sys

import nbformat
import pytest

from labkit.course.progress import FILE_NAME
from labkit.course.syllabus import notebooks_folder
from tests.course.kernel import new_kernel
from tests.course.running import HURRY

pytestmark = pytest.mark.xdist_group("edits")

BUSY = "_load.cores_left_since = lambda before: 0.1"
FOLDING = ('id="folding"', 'measuring("folding")', '@reveal("folding")')
REGROUPED = ("def numbers_last", "x * 2 * 3", "x * (2 * 3)")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("course")


@pytest.fixture(scope="module")
def shared_kernel(folder):
    with new_kernel(folder) as kernel:
        yield kernel


@pytest.fixture
def kernel(shared_kernel, folder):
    (folder / FILE_NAME).unlink(missing_ok=True)
    shared_kernel.run("from labkit.course import begin; begin('05')")  # which forgets the last test's edits
    shared_kernel.run("%reset -f")
    shared_kernel.run(f"{HURRY}; from labkit.course import prediction as _p; _p._ASKED.clear()")
    return shared_kernel


def guess(kernel, id, option):
    assert kernel.run(f"_p.asked({id!r}).choose({option!r})").status == "ok"


def record(folder, lesson, id):
    return json.loads((folder / FILE_NAME).read_bytes())["lessons"][lesson]["predictions"][id]


@pytest.mark.parametrize("with_id", [True, False], ids=["JupyterLab", "Colab"])
def test_following_lesson_01s_advice_keeps_the_score_and_describes_the_new_code(kernel, folder, with_id):
    kernel.open("01")
    kernel.take("def bytecode", "def numbers_last", FOLDING[0])
    guess(kernel, "folding", "One and two")
    assert kernel.take(*FOLDING[1:]).startswith("Measured: One and two")

    assert "You changed `numbers_last`" in kernel.cell(*REGROUPED, with_id=with_id).text
    card = kernel.take(*FOLDING)
    assert card.startswith("Not scored: edited") and "as you predicted" in card
    assert "`x * (2 * 3)` made 1 tensor" in card and "`x * 2 * 3`" not in card
    assert "`x * (2 * 3)`  LOAD_FAST x → LOAD_CONST 6" in kernel.take("bytecode(fn)[:-1]").replace(
        "_BORROW", ""
    )
    assert record(folder, "01", "folding")["answer"] == "One and two"

    assert kernel.take("def numbers_last", *FOLDING).startswith("Measured: One and two")
    assert "change" not in kernel.take("bytecode(fn)[:-1]")


def test_an_edit_before_the_first_run_is_not_scored_either(kernel, folder):
    kernel.open("01")
    kernel.cell(*REGROUPED)
    assert kernel.take(*FOLDING).startswith("Not scored: edited")
    assert "status" not in record(folder, "01", "folding")


@pytest.mark.parametrize(
    "edit",
    [
        ("one_mib = ", "# A comment, and other spacing\none_mib   = "),
        ("forms = ", "import os\nprint(one_mib.shape)\nforms = "),
        ("forms.items()}", "forms.items()}\nfor form in forms:\n    print(form)\nallocated.get('x')"),
        ("forms.items()}", "forms.items()}\ntotal = sum(allocated.values())"),
    ],
)
def test_an_edit_that_leaves_the_experiment_alone_is_scored(kernel, edit):
    kernel.open("01")
    kernel.take("def numbers_last", FOLDING[0])
    kernel.cell(FOLDING[1], *edit)
    assert kernel.take(FOLDING[2]).startswith("Measured: One and two")


def test_a_longer_budget_is_no_edit_as_the_inconclusive_card_advises_one(kernel):
    kernel.open("00")
    kernel.take("def stopwatch", 'id="mirror"')
    assert (
        "You changed" not in kernel.cell('timing("mirror")', "budget_s=1", "budget_s=2, precision=0.1").text
    )
    assert kernel.take('@reveal("mirror")').startswith("Measured")


def test_a_function_that_a_new_cell_defines_again_counts_as_an_edit(kernel):
    kernel.open("01")
    kernel.take("def numbers_last")
    assert kernel.run("doubled = 2 * torch.ones(3)", id="new").text == ""
    assert "You changed" in kernel.run("def numbers_last(x):\n    y = x * 6\n    return y", id="new").text
    assert "and your `numbers_last` made 1 tensor" in kernel.take(*FOLDING)


def test_a_renamed_variable_gets_a_sentence_and_no_traceback(kernel):
    kernel.open("01")
    kernel.take("def bytecode", "def numbers_last", FOLDING[0])
    kernel.cell(FOLDING[1], "allocated =", "taken =")
    assert "cannot show your version" in kernel.take(FOLDING[2])
    assert "You changed the cell that makes `taken`" in kernel.take("bytecode(fn)[:-1]")


def test_a_reveal_does_not_mix_an_old_measurement_with_a_new_variable(kernel):
    kernel.open("01")
    kernel.take("def numbers_last", *FOLDING)
    kernel.run("one_mib = torch.rand(2**10)", id="new")
    assert "Run the measurement's cell again" in kernel.take(FOLDING[2])


def test_a_sentence_is_not_about_a_line_that_was_removed(kernel):
    kernel.open("01")
    kernel.cell("del second", "del second\n", "")
    assert "still alive at the end" in kernel.take("assert alive_with_one_name")
    kernel.cell("del second", "del second", "second = None")
    assert "`del second`" not in kernel.take("assert alive_with_one_name")


def test_one_break_fewer_in_lesson_02(kernel):
    kernel.open("02")
    kernel.run("data = torch.randn(8, 8)", id="new")
    kernel.cell("def chatty", 'print(end="")', "")
    card = kernel.take('id="graphs"', 'measuring("graphs")', '@reveal("graphs")')
    assert "Not scored: edited" in card and "had to stop at 1 line" in card


def test_a_mended_error_is_reported_where_the_lesson_expects_it(kernel):
    kernel.open("07")
    kernel.cell("def plus_equals", "x +=", "x = x +")
    assert "raises no RuntimeError" in kernel.take("def train_step", "is at version 3")


def test_a_value_that_the_question_quotes_makes_a_new_question_which_is_scored(kernel):
    kernel.open("09")
    kernel.take("x, w, b = torch.randn", "def affine(")
    kernel.cell("BATCH_SIZES = ", "4, 5, 6, 7, 1, 9", "4, 4")
    assert kernel.take('id="batches"', 'measuring("batches")', '@reveal("batches")').startswith(
        "Measured: One."
    )


def test_a_folded_cell_does_not_show_the_old_values_of_a_cell_that_failed(kernel):
    kernel.open("01")
    kernel.take("del second")
    assert kernel.cell("del second", "del first", "del firts").status == "error"
    shown = kernel.take("assert alive_with_one_name")
    assert "from an earlier cell that failed" in shown and "outlived" not in shown
    assert "outlived" in kernel.take("del second", "assert alive_with_one_name")


def test_the_capstone_names_a_wrong_repair_and_races_the_others(kernel):
    kernel.open("12")
    kernel.take("def embed(", "def attend(", "def match(", "def step(")
    repairs = """
def embed(tokens, table):
    return table.detach()[tokens]
def match(x, prototypes):
    return (x[:, :, None, :] - prototypes).abs().mean(-1)
pool = capstone.pool_by_mask
"""
    kernel.cell("def my_model", "# Your repaired stages go here.", repairs)
    shown = kernel.take("def step_with", "if your_gains")
    assert "Your `embed` is wrong" in shown and "gets no gradient" in shown
    assert "Your `match` is wrong" in shown and "the output has" in shown
    assert "`your pool`" in shown and "not changed a stage" not in shown and "You changed" not in shown
    graph = kernel.run("autograd_graph(position(torch.randn(2, 3, 4, requires_grad=True)))")
    assert "float64" in graph.html.partition("Raw text")[0]


def test_memory_no_longer_grows_once_lesson_13s_advice_is_taken(kernel):
    kernel.open("13")
    kernel.take("def record", "def fade(", "class ScaledOnce", "def fade_unbound")
    kernel.cell("def train(", "held_y))", "held_y).detach())")
    assert "no longer grows" in kernel.take("second = diagnose", "reports = ", "What grows")


def test_lesson_13s_last_section_works_in_a_fresh_notebook(tmp_path):
    cells = nbformat.read(notebooks_folder() / "13-your-own-script.ipynb", 4).cells
    code = [cell.source for cell in cells if cell.cell_type == "code"]
    with new_kernel(tmp_path) as fresh:
        for source in code[next(n for n, one in enumerate(code) if one.startswith("%load_ext")) : -1]:
            assert fresh.run(source).status == "ok", source
    title = (tmp_path / "my-report.html").read_text(encoding="utf-8").partition("</title>")[0]
    assert "A small classifier on random data" in title


def test_a_guess_whose_cell_was_passed_over_says_that_the_answer_has_been_shown(kernel, folder):
    kernel.open("01")
    kernel.take("def numbers_last", FOLDING[1])
    assert record(folder, "01", "folding")["shown"]
    assert "shown the answer" in kernel.cell(FOLDING[0]).html
    guess(kernel, "folding", "One and two")
    assert "guessed afterwards" in kernel.cell(FOLDING[2]).html


def test_on_a_busy_machine_a_score_stays_and_every_timed_figure_has_the_warning(kernel, folder):
    kernel.open("00")
    kernel.take("def stopwatch", 'id="spread"', 'timing("spread")', '@reveal("spread")')
    earned = record(folder, "00", "spread")
    assert earned["status"] == "answered"

    kernel.run(BUSY)
    assert "Your earlier result is kept" in kernel.take(
        'id="spread"', 'timing("spread")', '@reveal("spread")'
    )
    assert record(folder, "00", "spread") == earned
    by_hand = [
        "The same call, timed",
        "conv_calls = ",
        "Show the five times",
        "queueing = ",
        "Show the two times",
    ]
    by_instruments = ["explore(resolve", "yours = compare", "Say it in words"]
    for cell in by_hand + by_instruments:
        shown = kernel.cell(cell)
        assert shown.status == "ok" and "Do not trust" in shown.html + shown.text, cell
    assert "data-noisy" in kernel.cell("Show the five times").html
    assert "Do not trust" in kernel.run("%timeit -n1 -r1 a @ a", id="new").text
    in_words = 'explore(lambda n: f\'{compare({"a": work}).seconds("a")}\', n=[1])'
    assert "Do not trust" in kernel.run(in_words, id="new").html
    for untimed in ("explore(lambda n: str(n), n=[1])", "big.shape"):
        assert "Do not trust" not in kernel.run(untimed, id="new").html

    kernel.run(HURRY)
    assert "Do not trust" not in kernel.take("conv_calls = ", "Show the five times")


@pytest.mark.slow
def test_nbval_fails_a_false_claim_about_the_shipped_code_and_passes_an_edit(tmp_path):
    def start_of_lesson_01(name, old, new):
        notebook = nbformat.read(notebooks_folder() / "01-python-layer.ipynb", 4)
        end = next(n for n, cell in enumerate(notebook.cells) if "bytecode(fn)[:-1]" in cell.source)
        notebook.cells = notebook.cells[: end + 1]
        for cell in notebook.cells:
            cell.source = cell.source.replace(old, new) if cell.cell_type == "code" else cell.source
        nbformat.write(notebook, tmp_path / name)

    # The set-up cell stands for a release of PyTorch in which the two forms allocate the same.
    regression = "import torch\ntorch.Tensor.__mul__ = torch.Tensor.mul_\nREPOSITORY = "
    start_of_lesson_01("untrue.ipynb", "REPOSITORY = ", regression)
    start_of_lesson_01("edited.ipynb", "return x * 2 * 3", "return x * (2 * 3)")
    command = [sys.executable, "-m", "pytest", "--nbval-lax", "--nbval-current-env", "-q", "-rf"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    failed = [line.split()[1] for line in printed.splitlines() if line.startswith("FAILED")]
    assert failed == ["untrue.ipynb::Cell"] and "AssertionError" in printed, printed
