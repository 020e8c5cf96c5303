"""Every cell can be run twice or edited, and every section run after the later ones, with no false card."""

import re

import pytest

from labkit.publish.files import course_notebooks
from tests.course.running import gives, is_folded, shows_a_result, takes, texts

pytestmark = pytest.mark.slow

EDITED = re.compile("You changed|With your change|This cell needs|did not finish")
NOT_YET = re.compile(
    "You measured again|Not scored: not measured|Run this cell again when|Solve the exercise"
)
LESSONS = [path for path in course_notebooks() if path.name[0].isdigit()]


def lessons(is_quick):
    marks = {True: [], False: [pytest.mark.thorough]}
    cases = [pytest.param(path, marks=marks[is_quick(path.name[:2])], id=path.name[:2]) for path in LESSONS]
    return pytest.mark.parametrize("path", cases)


@lessons(is_quick=lambda number: number in ("00", "01", "07"))
def test_each_cell_twice_and_the_sections_backwards(path, executed_again):
    cells = [cell for cell in executed_again(path) if cell.cell_type == "code"]
    for cell in (cell for cell in cells if "raises-exception" not in cell.metadata.get("tags", ())):
        errors = [f"{out.ename}: {out.evalue}" for out in cell.outputs if out.output_type == "error"]
        assert not errors, cell.source
    code = "\n".join(cell.source for cell in cells)
    exact = set(re.findall(r'"([^"]+)"', " ".join(re.findall(r"measuring\((.*?)\)", code))))
    verdicts = {}
    for cell in cells:
        for id in re.findall(r'@reveal\("([^"]+)"\)', cell.source):
            # A card whose measurement was repeated afterwards says "not measured".
            cards = [text for text in texts(cell) if text.startswith(("Measured:", "Not scored:"))]
            verdicts.setdefault(id, []).extend(card.partition(". ")[0] for card in cards)
    assert len(verdicts) >= 2
    assert not [text for cell in cells for text in texts(cell) if EDITED.search(text)]
    for id, found in verdicts.items():
        assert not {"Not scored: stopped", "Not scored: disturbed"} & set(found), id
        if id in exact:
            assert len({verdict for verdict in found if verdict != "Not scored: not measured"}) <= 1, id


@lessons(is_quick=lambda number: number != "15")  # which would forecast its large model again
def test_after_an_edit_of_any_open_cell_no_folded_cell_crashes_or_is_silent(path, executed_edited):
    cells, said = executed_edited(path), {}
    for cell in cells:
        if "ruined" in cell.metadata.get("tags", ()):
            edit = cell
        elif is_folded(cell):
            context = f"{edit.source}\n\n{cell.source}\n\n{texts(cell)}"
            assert not [out.ename for out in cell.outputs if out.output_type == "error"], context
            says_so = any(EDITED.search(text) or NOT_YET.search(text) for text in texts(cell))
            if shows_a_result(cell):
                assert says_so or not gives(edit) & takes(cell), context
                said[edit.source] = said.get(edit.source) or says_so
    assert len(said) >= 5 and [edit for edit in said if not said[edit]] == []
