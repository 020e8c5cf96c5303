"""Every cell can be run twice, and every section again after the later ones, with no false card."""

import re

import pytest

from labkit.publish.files import course_notebooks
from tests.course.running import texts

pytestmark = pytest.mark.slow

LESSONS = [path for path in course_notebooks() if path.name[0].isdigit()]


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.name[:2])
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
    for id, found in verdicts.items():
        assert not {"Not scored: stopped"} & set(found), id
        if id in exact:
            assert len({verdict for verdict in found if verdict != "Not scored: not measured"}) <= 1, id
