"""The shape that every lesson has. docs/lessons.md gives the reasons."""

import ast
import json
import re
from collections import Counter
from pathlib import Path

import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager

from labkit.course.cells.statements import variables_of
from labkit.course.drawings import drawings
from labkit.course.syllabus import LESSONS
from tests.course.running import is_folded

FOLDER = Path(__file__).parents[2] / "notebooks"
NAME_A_DEVICE = {"table", "bar_table", "memory_bars", "bars", "lines", "speedups"}
ONLY_WHEN_FOLDED = {"predict", "reveal", "conclude", "diagram", "new_figure", *NAME_A_DEVICE}

pytestmark = pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.number)


def read(lesson):
    return nbformat.read(FOLDER / lesson.file, 4).cells


def code_of(lesson):
    return [
        cell
        for cell in read(lesson)
        if cell.cell_type == "code" and "setup" not in cell.metadata.get("tags", [])
    ]


def python_of(cell):
    return TransformerManager().transform_cell(cell.source)


def nodes(cell, kind):
    return [node for node in ast.walk(ast.parse(python_of(cell))) if isinstance(node, kind)]


def calls(cell, *names):
    return [node for node in nodes(cell, ast.Call) if getattr(node.func, "id", None) in names]


def test_a_lesson_has_the_courses_rhythm(lesson):
    cells = read(lesson)
    code = "\n".join(cell.source for cell in code_of(lesson))
    prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    assert f'begin("{lesson.number}")' in code and code.endswith("finish()")
    assert len(re.findall(r"^check\(", code, re.M)) >= 2 and "explore(" in code
    assert all(f"## {heading}" in prose for heading in ("Try it on your own", "Takeaways", "Further reading"))
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
    assert f"({lesson.file})" in (FOLDER / "start-here.ipynb").read_text(encoding="utf-8")


def test_each_prediction_is_asked_then_measured_then_revealed_in_cells_of_their_own(lesson):
    steps = {}
    for number, cell in enumerate(code_of(lesson)):
        for call in calls(cell, "predict", "measuring", "timing", "reveal"):
            ids = (
                [k.value for k in call.keywords if k.arg == "id"] if call.func.id == "predict" else call.args
            )
            assert ids or call.func.id == "timing", cell.source
            for id in ids:
                steps.setdefault(id.value, []).append((call.func.id.replace("timing", "measuring"), number))
        assert ".reveal(" not in cell.source
    assert len(steps) >= 2
    for id, found in steps.items():
        names, numbers = zip(*found, strict=True)
        assert names == ("predict", "measuring", "reveal") and numbers[0] < numbers[1] <= numbers[2], id


def test_open_cells_hold_no_assert_scoring_or_table(lesson):
    for cell in code_of(lesson):
        if not is_folded(cell):
            assert not nodes(cell, ast.Assert) and not calls(cell, *ONLY_WHEN_FOLDED), cell.source


def test_a_folded_cell_has_a_title_and_folds_in_jupyterlab_on_colab_and_on_slides(lesson):
    for cell in filter(is_folded, code_of(lesson)):
        assert cell.source.startswith("# @title "), cell.source
        assert cell.metadata.cellView == "form" and "hide-input" in cell.metadata.tags


def test_every_table_and_plot_says_which_device_it_is_from(lesson):
    for cell in code_of(lesson):
        for call in calls(cell, "new_figure", *NAME_A_DEVICE):
            assert "device" in [keyword.arg for keyword in call.keywords], ast.unparse(call)


def test_a_variable_that_cells_share_is_assigned_in_one_cell_only(lesson):
    """So a section that is run again after a later one finds what it found the first time."""
    owners, shared = Counter(), set()
    for cell in code_of(lesson):
        assigned, read = variables_of(python_of(cell))
        owners.update(assigned)
        # A function reads its globals when it is called, which may be after other cells have run.
        functions = [
            node
            for node in ast.parse(python_of(cell)).body
            if isinstance(node, ast.FunctionDef | ast.ClassDef)
        ]
        late = set().union(*(variables_of(ast.unparse(node))[1] for node in functions))
        shared |= (read - assigned) | late
    assert {name for name in shared if owners[name] > 1} == set()


def test_a_lesson_has_a_diagram_which_is_on_its_slides(lesson):
    shown = [(call.args[0].value, cell) for cell in code_of(lesson) for call in calls(cell, "diagram")]
    assert {name for name, _ in shown} <= drawings().keys()
    assert any(cell.metadata.slideshow.slide_type != "skip" for _, cell in shown)


def test_every_slide_has_timed_notes_and_no_exercise_or_explorer(lesson):
    for cell in read(lesson):
        kind = cell.metadata.slideshow.slide_type
        if kind == "slide":
            assert re.search(r"\d min", cell.metadata.get("labkit", {}).get("notes", "")), cell.source
        if re.search(r"^(check|explore)\(", cell.source, re.M):
            assert kind == "skip", cell.source


def test_colab_is_asked_for_a_gpu(lesson):
    assert nbformat.read(FOLDER / lesson.file, 4).metadata.accelerator == "GPU"


def test_the_ids_under_which_guesses_are_stored_stay(lesson):
    stored = json.loads((FOLDER.parent / "tests/stored/da2b799/prediction-ids.json").read_text())
    asked = [call for cell in code_of(lesson) for call in calls(cell, "predict")]
    ids = {word.value.value for call in asked for word in call.keywords if word.arg == "id"}
    assert ids >= set(stored.get(lesson.number, ()))
