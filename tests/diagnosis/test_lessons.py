"""A finding's lesson teaches that finding."""

import ast
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

import labkit
from labkit.diagnosis.findings.growth import growing_variables
from labkit.diagnosis.findings.lessons import LESSONS
from labkit.diagnosis.result import Growth
from labkit.publish.files import course_notebooks
from labkit.views import html

PACKAGE = Path(labkit.__file__).parent
INSTRUMENTS = ["diagnosis", "edits", "graphs", "inplace", "layers", "memory", "timing", "tuning"]

# Words of the passage that teaches it.
PHRASES = {
    "attention by hand": "scaled_dot_product_attention",
    "busy thread": "global interpreter lock",
    "communication": "averages their gradients",
    "copies to or from the GPU": "non_blocking",
    "copying": "A view copies nothing",
    "costly line": "`xray` it",
    "debugging switch": "anomaly detection",
    "float64": "half the bytes of a float64",
    "forced clean-up": "gc.collect()",
    "graph that no backward uses": "does not stop autograd",
    "graphs kept alive": "keeps its graph",
    "growing memory": "Memory that grows",
    "half precision": "bfloat16",
    "indexing in a loop": "`unbind`",
    "launch-bound": "records a sequence of launches once",
    "loop over elements": "`vmap` turns a function of one row",
    "needless recomputation": "The price is a second forward pass",
    "optimizer loop": "foreach",
    "oversized temporary": "temporary",
    "padding": "filled up with *padding*",
    "prefix computed again": "key-value cache",
    "recompiling": "recompile",
    "repeated constant work": "The result is always the same",
    "slow data loading": "`__getitem__`",
    "time outside operators": "what does the interpreter cost",
    "tiny batches": "Share the toll",
    "too many threads": "oversubscription",
    "unfused pointwise operators": "Fusion saves",
    "unused gradients": "needs no gradient",
    "waiting for the GPU": "synchronises",
}


def prose_of(number):
    (path,) = (path for path in course_notebooks() if path.name.startswith(number))
    cells = json.loads(path.read_bytes())["cells"]
    text = " ".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return " ".join(text.partition("## Further reading")[0].lower().split())


def strings_in(*rooms):
    for path in (path for room in rooms for path in (PACKAGE / room).rglob("*.py")):
        if path.name != "lessons.py":
            nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            yield from (n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str))


@pytest.mark.parametrize("topic", LESSONS)
def test_the_lesson_has_the_phrase_that_stands_for_the_finding(topic):
    assert topic in PHRASES, f"Add the words with which lesson {LESSONS[topic]} teaches it to PHRASES."
    assert PHRASES[topic].lower() in prose_of(LESSONS[topic])


def test_every_entry_is_one_that_a_rule_uses():
    assert PHRASES.keys() == LESSONS.keys() <= set(strings_in("diagnosis/findings", "diagnosis/gpu"))


def test_no_instrument_names_a_lesson_past_the_table():
    number = re.compile(r"^\d\d$|\blessons? \d", re.IGNORECASE)
    assert list(filter(number.search, strings_in(*INSTRUMENTS))) == []


def test_a_finding_shows_its_lesson_if_it_has_one():
    run = labkit.load(Path(__file__).parents[1] / "saving/format_1/diagnose.json")
    (kept,) = growing_variables(Growth("history", run.findings[0].location, 2**20, 9))
    taught, untaught = (replace(run, findings=(one,)) for one in (kept, replace(kept, lesson="")))
    assert "Lesson 13" in html(taught) and "(Lesson 13)" in " ".join(str(taught).split())
    assert "Lesson" not in html(untaught) + str(untaught)
