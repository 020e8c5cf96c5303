"""Every cell can be run twice, and every section again after the later ones, with no false card."""

import copy
import re

import pytest

from labkit.course.syllabus import LESSONS
from labkit.publish.files import course_notebooks
from labkit.publish.notebook import read_notebook
from tests.course.running import SWITCH_OFF, run_on_one_thread, texts, uses_a_compiler

pytestmark = pytest.mark.slow

FOLDER = course_notebooks()[0].parent
RACES = re.compile(r"\b(timing|compare|sweep|explore|xray)\(")


def sections(cells):
    found = [[]]
    for cell in cells:
        if cell.cell_type == "code":
            found[-1].append(cell)
        elif re.search(r"^#{2,3} ", cell.source, re.M):
            found.append([])
    return found


def run_case(lesson):
    notebook = read_notebook(FOLDER / lesson.file)
    parts = sections(notebook.cells)
    # Races are the slow cells. They run once here, and their second time on the way back.
    times = [(cell, 1 if RACES.search(cell.source) else 2) for part in parts for cell in part]
    twice = [cell for cell, count in times for _ in range(count)]
    notebook.cells = [copy.deepcopy(cell) for cell in twice + [c for part in parts[::-1] for c in part]]
    neither = {name: value for switches in SWITCH_OFF.values() for name, value in switches.items()}
    return run_on_one_thread(notebook, lesson.file, {} if uses_a_compiler(FOLDER / lesson.file) else neither)


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.number)
def test_each_cell_twice_and_then_the_sections_backwards(lesson):
    finished = run_case(lesson)
    code = "\n".join(cell.source for cell in finished.cells)
    exact = set(re.findall(r'"([^"]+)"', " ".join(re.findall(r"measuring\((.*?)\)", code))))
    verdicts = {}
    for cell in finished.cells:
        for id in re.findall(r'@reveal\("([^"]+)"\)', cell.source):
            # A card whose measurement was repeated afterwards says "not measured".
            cards = [text for text in texts(cell) if text.startswith(("Measured:", "Not scored:"))]
            verdicts.setdefault(id, []).extend(card.partition(". ")[0] for card in cards)
    assert len(verdicts) >= 2
    for id, found in verdicts.items():
        assert not {"Not scored: stopped"} & set(found), id
        if id in exact:
            assert len({verdict for verdict in found if verdict != "Not scored: not measured"}) <= 1, id
