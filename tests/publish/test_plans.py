import re
import shlex
from pathlib import Path

import pytest

from labkit.cli import _parser, main
from labkit.publish.files import course_notebooks
from labkit.publish.notebook import read_notebook
from labkit.publish.slides.outline import outline
from labkit.publish.slides.plans import plan_names, read_plan
from tests.publish.samples import code, save, text
from tests.publish.site import slides_in

GUIDE = (Path(__file__).parents[2] / "docs/teaching.md").read_text(encoding="utf-8")
PLAN = """
format = 1
title = "<b>Mine</b>"
minutes = {minutes}
part = [
  {{ title = "Start", notebook = "talk", sections = ["{section}"], exercises = {exercises} }},
  {{ title = "Tea & <cake>", minutes = 10 }},
]
"""


def minutes_of_the_notes(path, part):
    """From the notebook's metadata alone, since a slide with only outputs on it is empty before a run."""
    total, chosen = 0, True
    for number, cell in enumerate(read_notebook(path).cells):
        own, is_exercise = cell.metadata.get("labkit", {}), "exercise" in cell.metadata.get("tags", [])
        kind, heading = cell.metadata.slideshow.slide_type, re.match("#+ (.*)", own.get("slide", cell.source))
        if number and kind == "slide" and cell.cell_type == "markdown" and heading and not is_exercise:
            chosen = heading[1].replace("`", "").startswith(part.sections or "")
        if chosen and kind != "skip" and (part.exercises or not is_exercise):
            total += sum(map(int, re.findall(r"^(\d+) min", own.get("notes", ""))))
    return total


@pytest.mark.parametrize("name", plan_names())
def test_a_plan_adds_up(name):
    plan = read_plan(name)
    paths = plan.notebooks(course_notebooks())
    timetable = plan.timetable({start: outline(read_notebook(p), p) for start, p in paths.items()})
    for part, _, minutes in timetable:
        assert minutes == (
            minutes_of_the_notes(paths[part.notebook], part) if part.notebook else part.minutes
        )
    assert 0.95 * plan.minutes <= sum(minutes for *_, minutes in timetable) <= plan.minutes
    assert f"`{name}`" in GUIDE


@pytest.fixture
def build(tmp_path):
    notebook = save(
        tmp_path / "talk.ipynb",
        text("# Talk", "slide", notes="1 min."),
        text("## One", "slide", notes="2 min."),
        text("## Two", "slide", notes="3 min."),
        text("### Exercise\n\nDo it.", "slide", tags=["exercise"], notes="5 min."),
        code("check()", slide="skip"),
    )

    def build(minutes=19, section="Two", exercises="true", change=str):
        (tmp_path / "mine.toml").write_text(change(PLAN.format(**locals())))
        options = ["--no-execute", "--out", str(tmp_path / "out"), "--plan", str(tmp_path / "mine.toml")]
        return main(["slides", str(notebook), *options])

    return build


def test_a_plan_builds_just_its_slides(build, tmp_path, capsys):
    assert build() == 0 and "by its notes" not in capsys.readouterr().err
    slides = [
        slide.get_text(" ", strip=True)
        for slide in slides_in(tmp_path / "out/mine.html").select(".deck-slide")
    ]
    assert slides[:2] == ["<b>Mine</b>", "Today 0:00 Start 9 min 0:09 Tea & <cake> 10 min"]
    assert [slide.split()[0] for slide in slides[2:]] == ["Talk", "Two", "Exercise", "Tea"]
    assert "Now do this exercise in talk.ipynb" in slides[4] and not (tmp_path / "out/talk.html").exists()
    assert build(minutes=13, exercises="false") == 0
    assert "takes 14 minutes by its notes, and has 13" in capsys.readouterr().err


def test_a_notebook_s_part_takes_the_minutes_that_it_is_given(build, tmp_path, capsys):
    assert build(minutes=40, change=lambda plan: plan.replace('"talk",', '"talk", minutes = 30,')) == 0
    assert "Start30 min0:30Tea" in slides_in(tmp_path / "out/mine.html").table.text
    assert build(change=lambda plan: plan.replace(", minutes = 10", "")) == 0
    assert "gives 'Tea & <cake>' no time" in capsys.readouterr().err
    assert "0 min" not in slides_in(tmp_path / "out/mine.html").text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"change": lambda plan: plan.replace("= 10", "= -10")}, "has -10 minutes"),
        ({"section": "Three"}, "no section 'Three'"),
        ({"change": lambda plan: plan[:-4]}, "is not a plan"),
        ({"change": lambda plan: plan.replace("exercises", "puzzles")}, "puzzles"),
        ({"change": lambda plan: plan.replace("format = 1", "format = 2")}, "format 2"),
        ({"change": lambda plan: plan.replace('"talk"', '"99"')}, "begins with '99'"),
    ],
)
def test_a_bad_plan_is_refused_before_anything_is_written(build, tmp_path, capsys, options, words):
    assert build(**options) == 1 and words in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_every_command_in_the_guide_works_without_an_activated_environment():
    commands = re.findall(r"^(\S*labkit [^#\n]*)", GUIDE, re.M) + re.findall(r"`(\S*labkit [^`]*)`", GUIDE)
    assert len(commands) >= 6
    for command in commands:
        program, *arguments = shlex.split(command)
        assert program == ".venv/bin/labkit" and _parser().parse_args(arguments).run


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_as_windows_saves_it(encoding, tmp_path):
    plan = 'format = 1\r\ntitle = "Größe"\r\nminutes = 60\r\n[[part]]\r\ntitle = "Break"\r\nminutes = 5\r\n'
    (tmp_path / "plan.toml").write_bytes(plan.encode(encoding))
    assert read_plan(str(tmp_path / "plan.toml")).title == "Größe"
