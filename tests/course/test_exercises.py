"""Each solution passes, while the notebook's stub and plausible wrong answers do not."""

import re
import runpy
from itertools import pairwise
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch

import labkit
from labkit.course.scoring import exercises, score
from labkit.kernels import build
from labkit.publish.files import course_notebooks
from labkit.workloads import capstone

HERE = Path(__file__).parent
WRONG = {
    name: answers
    for path in sorted((HERE / "wrong_answers").glob("*.py"))
    for name, answers in runpy.run_path(str(path))["WRONG"].items()
}
# Exercise name -> the name that the learner defines, and the stub: the cell without its `check` line, or the
# cell above if that line stands alone.
STUBS = {
    found[1]: (found[2], cell.source.replace(found[0], "") or above.source)
    for notebook in (nbformat.read(path, 4) for path in course_notebooks())
    for above, cell in pairwise(notebook.cells)
    if cell.cell_type == "code" and (found := re.search(r'^check\("([^"]+)", (\w+)\)', cell.source, re.M))
}


def define(name, source, folder):
    """Run the source from a file, since several instruments read an answer's lines."""
    if source.startswith("%%cpp"):
        if not labkit.host("cpu").cpp:
            pytest.skip("needs a C++ compiler")
        return build(*source.removeprefix("%%cpp").split("\n", 1))[STUBS[name][0]]
    path = folder / "answer.py"
    path.write_text(source + "\n", encoding="utf-8")
    namespace = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "np": np, "__name__": "answer"}
    namespace |= {public: getattr(labkit, public) for public in labkit.__all__ if public in source}
    if name == "capstone":  # the lesson's earlier cells define these
        namespace |= {"Classifier": capstone.Classifier, **capstone.PLANTED}
    exec(compile(source, str(path), "exec"), namespace)
    return namespace[STUBS[name][0]]


def test_every_exercise_is_in_a_notebook_and_has_a_wrong_answer():
    assert exercises().keys() == STUBS.keys() == WRONG.keys()
    assert all(len(exercise.hints) >= 2 and exercise.explanation for exercise in exercises().values())


@pytest.mark.parametrize("name", exercises())
def test_the_solution_passes(name, tmp_path):
    answer = define(name, exercises()[name].solution, tmp_path)
    for seed in range(3):
        result = score(name, answer, seed)
        assert result.status == "passed" and result.marks, f"{result}\n{result.traceback}"


@pytest.mark.parametrize("name", exercises())
def test_the_stub_says_not_yet(name, tmp_path):
    assert score(name, define(name, STUBS[name][1], tmp_path), 0).status == "not yet"


@pytest.mark.parametrize("name", exercises())
def test_an_answer_of_the_wrong_type_fails_without_raising(name):
    assert score(name, lambda *args, **kwargs: "text", 0).status == "failed"


@pytest.mark.parametrize("name", [name for name, exercise in exercises().items() if exercise.returns])
def test_a_solution_that_lacks_its_last_return_is_told_so(name, tmp_path):
    before, _, after = exercises()[name].solution.rpartition("return ")
    result = score(name, define(name, before + after, tmp_path), 0)
    assert result.status == "failed" and "`return`" in str(result)


@pytest.mark.parametrize(
    ("name", "source", "words"),
    [pytest.param(name, *wrong, id=f"{name}-{i}") for name in WRONG for i, wrong in enumerate(WRONG[name])],
)
def test_a_wrong_answer_fails_with_advice(name, source, words, tmp_path):
    result = score(name, define(name, source, tmp_path), 0)
    assert result.status == "failed"
    assert words in "\n".join(f"{m.criterion}: {m.detail} {m.hint}" for m in result.marks if not m.passed)
