import ast
import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labkit.publish import PublishError
from labkit.publish.files import course_notebooks
from labkit.publish.links import parse_address, publish, setup_cell
from labkit.publish.notebook import read_notebook
from tests.publish.samples import code, save, text

ROOT = Path(__file__).parents[2]
URL = "https://github.com/OWNER/REPOSITORY"


@pytest.fixture
def clone(tmp_path):
    for name in ("start-here", "00-first"):
        save(
            tmp_path / f"notebooks/{name}.ipynb",
            text("# Größe"),
            code(setup_cell(), tags=["setup"]),
            code("1"),
        )
    (tmp_path / "README.md").write_text("before\n<!-- badges -->\n<!-- /badges -->\nafter\n")
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def first_code_cell(path):
    return next(cell for cell in read_notebook(path).cells if cell.cell_type == "code")


def test_publish_writes_the_cells_and_the_badges_and_nothing_else(clone):
    before = contents(clone)
    assert "3 files" in publish(URL + ".git/", clone)
    for path in clone.glob("notebooks/*"):
        assert first_code_cell(path).source == setup_cell(URL)
        assert path.read_bytes().replace(URL.encode(), b"") == before[path]
    readme = (clone / "README.md").read_text()
    assert readme.startswith("before\n<!-- badges -->\n[![")
    assert readme.endswith("\n<!-- /badges -->\nafter\n")
    assert "/v2/gh/OWNER/REPOSITORY/main?urlpath=lab%2Ftree%2Fnotebooks%2Fstart-here.ipynb)" in readme
    assert "/github/OWNER/REPOSITORY/blob/main/notebooks/00-first.ipynb)" in readme


def test_publish_can_be_run_again_with_the_same_address_or_another(clone):
    publish(URL, clone)
    once = contents(clone)
    assert "already" in publish(URL, clone)
    assert "no Colab badge" in publish("https://git.example.org/group/team/lab.git", clone, branch="trunk")
    assert not any(b"OWNER" in content for content in contents(clone).values())
    assert (
        "/git/https%3A%2F%2Fgit.example.org%2Fgroup%2Fteam%2Flab.git/trunk?"
        in (clone / "README.md").read_text()
    )
    publish(URL, clone)
    assert contents(clone) == once


@pytest.mark.parametrize(
    "address",
    [
        "",
        "github.com/OWNER/REPOSITORY",
        "https://github.com/OWNER",
        "https://example.org",
        "https:///lab",
        "ftp://example.org/lab",
        "git@example.org:team/lab.git",
        URL + "/tree/main",
        "https://gitlab.com/OWNER",
        "https://gitlab.com/group/lab/-/tree/main",
        "https://git.example.org/group/lab/-/blob/main/README.md",
        "https://bitbucket.org/OWNER/REPOSITORY/src/main/",
        "https://bitbucket.org/OWNER/REPOSITORY/branch/main",
        "https://codeberg.org/OWNER/REPOSITORY/src/branch/main",
        "https://codeberg.org/OWNER/REPOSITORY/issues",
        "https://codeberg.org/OWNER",
        "https://git.sr.ht/~OWNER/REPOSITORY/tree",
        "https://git.example.org/OWNER/REPOSITORY/src/branch/main/README.md",
        "https://git.example.org/OWNER/REPOSITORY/tree/main",
        "https://git.example.org/projects/KEY/repos/lab/browse",
        "https://git.example.org/lab.git/log",
        URL + "?tab=readme",
        URL + "#readme",
        URL + " two",
        URL + '"; print(1); "',
        URL + "\nprint(1)",
        "https://github.com/OWNER/..",
    ],
)
def test_a_malformed_address_is_refused_and_changes_nothing(clone, address):
    before = contents(clone)
    with pytest.raises(PublishError, match="https://"):
        publish(address, clone)
    assert contents(clone) == before


@pytest.mark.parametrize(
    "start",
    [
        "https://me:hunter2@",
        "Https://me:hunter2@",
        "me:hunter2@",
        "https://me:a/hunter2@",
        "https://me:hunter2/",
    ],
)
def test_a_password_is_refused_and_not_repeated(start):
    with pytest.raises(PublishError, match="Give") as refusal:
        parse_address(f"{start}example.org/team/lab")
    assert "hunter2" not in str(refusal.value)


def test_other_spellings_of_an_address():
    assert parse_address("Https://www.GitHub.com/OWNER/REPOSITORY") == URL
    assert parse_address("HTTPS://www.gitlab.com/group/team/lab.git/") == "https://gitlab.com/group/team/lab"


@pytest.mark.parametrize(
    "address",
    [
        "https://bitbucket.org/OWNER/REPOSITORY",
        "https://codeberg.org/src/tree",
        "https://git.example.org/group/team/src/lab.git",
        "file:///shared/courses/src/lab",
    ],
)
def test_a_repository_is_not_taken_for_one_of_its_pages(address):
    assert parse_address(address) == address


def test_an_instructors_own_lines_in_the_set_up_cell_stay(clone):
    mine = "import os\n" + setup_cell() + "\n%pip install pandas"
    path = save(clone / "notebooks/00-first.ipynb", code(mine, tags=["setup"]))
    publish(URL, clone)
    assert first_code_cell(path).source == mine.replace('REPOSITORY = ""', f'REPOSITORY = "{URL}"')


@given(st.text(alphabet="ab/.%20-\"'\\{}()\n é@", max_size=8))
def test_an_accepted_address_reaches_the_cell_unchanged(tail):
    try:
        url = parse_address(f"https://example.org/lab{tail}")
    except PublishError:
        return
    (assignment,) = (node for node in ast.parse(setup_cell(url)).body if isinstance(node, ast.Assign))
    assert assignment.value.value == url


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda clone: (clone / "README.md").write_text("no markers"), "no place for badges"),
        (lambda clone: save(clone / "notebooks/99-new.ipynb", code("1")), 'no cell tagged "setup"'),
        (lambda clone: save(clone / "notebooks/9.ipynb", code("1", tags=["setup"])), "no line REPOSITORY"),
        (lambda clone: shutil.rmtree(clone / "notebooks"), "top of a clone"),
    ],
)
def test_publish_is_all_or_nothing(clone, spoil, words):
    spoil(clone)
    before = contents(clone)
    with pytest.raises(PublishError, match=words):
        publish(URL, clone)
    assert contents(clone) == before


def test_the_cell_does_nothing_where_labkit_is_installed(monkeypatch, capsys):
    monkeypatch.setattr(subprocess, "run", lambda *args, **kwargs: pytest.fail("it ran pip"))
    exec(setup_cell(URL), {})
    assert capsys.readouterr() == ("", "")


def test_without_an_address_the_cell_says_what_to_do(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match="Set REPOSITORY to"):
        exec(setup_cell(), {})


def test_the_real_course_has_one_set_up_cell_and_can_be_published(tmp_path):
    lessons = [path for path in course_notebooks() if path.name[0].isdigit()]
    (cell,) = {first_code_cell(path).source for path in lessons}
    assert cell == setup_cell(re.search('REPOSITORY = "(.*)"', cell)[1])
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    shutil.copy(ROOT / "README.md", tmp_path)
    publish(URL, tmp_path)
    for path in lessons:
        assert first_code_cell(tmp_path / "notebooks" / path.name).source == setup_cell(URL)
