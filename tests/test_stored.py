"""What the releases wrote still opens. Saved results are in `saving/`, and byte digests in `publish/`."""

import json
import shutil
from pathlib import Path

from labkit.course.progress import FILE_NAME, Progress
from labkit.publish.classroom.collecting import collect
from labkit.publish.classroom.pooling import pool
from labkit.publish.pages import title_of
from labkit.publish.slides.plans import read_plan
from labkit.publish.workdir import RECORD, copy_notebooks

STORED = Path(__file__).with_name("stored") / "da2b799"


def test_a_progress_file(tmp_path):
    path = Path(shutil.copy(STORED / "progress.json", tmp_path / FILE_NAME))
    record = json.loads(path.read_text())["lessons"]["00"]
    Progress(path).edit("01", lambda record: None)
    assert Progress(path).lessons()["00"] == record
    (lesson,) = [lesson for lesson in pool(collect(tmp_path).learners) if lesson.questions]
    assert len(lesson.questions) == len(record["predictions"])


def test_an_unchanged_copy_in_a_work_folder_is_updated(tmp_path):
    (folder := tmp_path / "course").mkdir()
    shutil.copy(STORED / "copies.json", folder / RECORD)
    shutil.copy(STORED / "start-here.json", folder / "start-here.ipynb")
    (newer := tmp_path / "start-here.ipynb").write_text(json.dumps({"cells": []}))
    assert copy_notebooks([newer], folder).updated == ["start-here.ipynb"]


def test_a_plan():
    plan = read_plan(str(STORED / "plan.toml"))
    assert plan.minutes == 90 and len(plan.parts) == (STORED / "plan.toml").read_text().count("[[part]]")


def test_a_deck_of_the_first_release_is_known_as_labkits(tmp_path):
    head = '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
    (deck := tmp_path / "deck.html").write_text(
        f'{head}<meta name="generator" content="labkit">\n<title>A</title>'
    )
    assert title_of(deck) == "A"
