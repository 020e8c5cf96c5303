"""Without a compiler or TorchScript, every lesson runs to its end and says what it left out."""

import re

import pytest

from labkit.publish.files import course_notebooks
from labkit.publish.notebook import read_notebook
from tests.course.running import SWITCH_OFF, run_on_one_thread, uses_a_compiler

pytestmark = pytest.mark.slow

# How a lesson asks for each feature.
ASKS_FOR = {
    "torch.compile": r"(?<![\w.])compiled\(|available\(\s*machine\.compile",
    "TorchScript": r"available\(\s*machine\.torchscript",
}
# The other lessons have both switched off under nbval: see tests/executed.py.
LESSONS = [path for path in course_notebooks() if path.name[0].isdigit() and uses_a_compiler(path)]
ABOUT_BOTH = [path for path in LESSONS if path.name.startswith(("08", "09"))]
CASES = [
    pytest.param(
        path,
        list(SWITCH_OFF),
        id=path.stem,
        marks=[pytest.mark.thorough] * (path.name[:2] not in ("08", "16")),
    )
    for path in LESSONS
]
CASES += [
    pytest.param(path, [feature], id=f"{path.stem}-no-{feature}", marks=pytest.mark.thorough)
    for path in ABOUT_BOTH
    for feature in SWITCH_OFF
]


def run_case(path, missing):
    env = {name: value for feature in missing for name, value in SWITCH_OFF[feature].items()}
    return run_on_one_thread(read_notebook(path), path.name, env)


@pytest.mark.parametrize(("path", "missing"), CASES)
def test_a_lesson_goes_on_and_says_what_it_left_out(path, missing):
    finished = run_case(path, missing)
    cells = [cell for cell in finished.cells if cell.cell_type == "code"]
    shown = [output.get("data", {}).get("text/plain", "") for cell in cells for output in cell.outputs]
    assert any(text.startswith("This kernel holds") for text in shown), "finish() did not run"
    notes = "\n".join(text for text in shown if text.startswith("Left out"))
    has_cpp = any(cell.source.startswith("%%cpp") for cell in cells)
    for feature in missing:
        is_asked = any(re.search(ASKS_FOR[feature], cell.source) for cell in cells)
        if path in ABOUT_BOTH or (is_asked and not has_cpp):  # lesson 16 compiles only what its C++ has made
            assert f"{feature} does not work here" in notes
    if has_cpp:
        assert "Building C++ does not work here" in notes
