import asyncio
import hashlib
import inspect
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labkit.course.progress import FILE_NAME, Progress
from labkit.files import replace_file
from labkit.publish import PublishError
from labkit.publish.files import START_PAGE, course_notebooks
from labkit.publish.start_page import serve_progress
from labkit.publish.workdir import RECORD, copy_notebooks


@pytest.fixture
def lesson(tmp_path):
    (tmp_path / "lesson.ipynb").write_text("first edition")
    return tmp_path / "lesson.ipynb"


@given(st.lists(st.sampled_from(["edit", "release", "delete", "lose the record", "damage the record"])))
def test_no_history_loses_an_edit_and_an_untouched_copy_follows_the_course(events):
    with tempfile.TemporaryDirectory() as scratch:
        source, work = Path(scratch, "lesson.ipynb"), Path(scratch, "work")
        source.write_text("first edition")
        copy_notebooks([source], work)
        edit = None
        for n, event in enumerate(events):
            if event == "edit":
                (work / source.name).write_text(edit := f"my answer {n}")
            elif event == "release":
                source.write_text(f"edition {n}")
            elif event == "delete":
                (work / source.name).unlink()
                edit = None
            elif event == "lose the record":
                (work / RECORD).unlink(missing_ok=True)
            else:
                (work / RECORD).write_text("[1, 2" if n % 2 else "[1, 2]")
            copy_notebooks([source], work)
            assert (work / source.name).read_text() == (edit or source.read_text())


def test_the_learner_hears_of_a_newer_edition_of_a_changed_notebook(lesson, tmp_path):
    work = tmp_path / "my work"
    assert str(copy_notebooks([lesson], work)) == "Notebooks: 1 copied."
    assert str(copy_notebooks([lesson], work)) == "Notebooks: up to date."
    (work / lesson.name).write_text("mine")
    assert str(copy_notebooks([lesson], work)) == "Notebooks: 1 kept with your changes."
    lesson.write_text("second edition")
    assert "newer lesson.ipynb. To get it, rename your copy" in str(copy_notebooks([lesson], work))


def test_a_file_that_was_there_first_is_kept(lesson, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / lesson.name).write_text("mine")
    assert copy_notebooks([lesson], tmp_path / "work").kept == [lesson.name]
    assert (tmp_path / "work" / lesson.name).read_text() == "mine"


def test_working_in_the_course_folder_itself_writes_nothing(lesson, tmp_path):
    copy_notebooks([lesson], tmp_path)
    assert list(tmp_path.iterdir()) == [lesson]


def test_a_file_is_no_work_folder(lesson):
    with pytest.raises(PublishError, match="is a file"):
        copy_notebooks([lesson], lesson)


def test_a_write_that_fails_halfway_leaves_the_earlier_file(lesson, monkeypatch):
    def fill_the_disk(path, content):
        path.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        replace_file(lesson, b"second edition")
    assert [path.read_text() for path in lesson.parent.iterdir()] == ["first edition"]


def save_as_jupyterlab_does(path, edit=lambda cells: None):
    notebook = json.loads(path.read_bytes())
    notebook["metadata"]["language_info"]["version"] = "3.12.1"
    for cell in notebook["cells"]:
        cell["metadata"]["trusted"] = True
    edit(notebook["cells"])
    path.write_text(json.dumps(notebook))


RESULT = {"output_type": "stream", "name": "stdout", "text": "a result"}
USES = {
    "untouched": (None, True),
    "opened": (lambda cells: None, True),
    "written in": (lambda cells: cells[0]["source"].append("my note"), False),
    "run": (lambda cells: cells[-1].update(outputs=[RESULT]), False),
    "with a speaker's note": (lambda cells: cells[0]["metadata"].update(labkit={"notes": "mine"}), False),
}


@pytest.mark.parametrize(("use", "is_updated"), USES.values(), ids=USES)
def test_a_folder_with_byte_digests_is_updated_where_it_was_only_opened(use, is_updated, tmp_path):
    content = (Path(__file__).parents[1] / "stored/138c25f/start-here.json").read_bytes()
    (tmp_path / START_PAGE).write_bytes(content)
    (tmp_path / RECORD).write_text(json.dumps({START_PAGE: hashlib.sha256(content).hexdigest()}))
    if use:
        save_as_jupyterlab_does(tmp_path / START_PAGE, use)
    copied = copy_notebooks(course_notebooks(), tmp_path)
    assert (copied.updated, copied.outdated) == (([START_PAGE], []) if is_updated else ([], [START_PAGE]))


@pytest.mark.parametrize("kind", ["AsyncLargeFileManager", "LargeFileManager"])
def test_the_start_page_gets_its_progress_without_a_change_to_its_file(kind, tmp_path, monkeypatch):
    """JupyterLab asks which version to keep if the file's hash is not the one that it last saw."""
    monkeypatch.delenv("LABKIT_PROGRESS")
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "data"))
    managers, work = (
        pytest.importorskip("jupyter_server.services.contents.largefilemanager"),
        tmp_path / "work",
    )

    def started():
        copy_notebooks(course_notebooks(), work)
        serve_progress(manager := getattr(managers, kind)(root_dir=str(work)), work)
        return manager

    def finished(call):
        return asyncio.run(call) if inspect.isawaitable(call) else call

    page = finished((manager := started()).get(START_PAGE))
    assert "No lesson is begun yet" in str(page["content"])
    finished(manager.save(page, START_PAGE))
    known = finished(manager.get(START_PAGE, content=False, require_hash=True))
    Progress(work / FILE_NAME).edit("00", lambda record: None)
    again = finished(started().get(START_PAGE, require_hash=True))
    assert "Go on with" in str(again["content"])
    assert (again["hash"], again["last_modified"]) == (known["hash"], known["last_modified"])
    assert str(copy_notebooks(course_notebooks(), work)) == "Notebooks: up to date."
