"""Several builds into one folder: no page replaces another's, and every link leads somewhere."""

import shutil

import pytest

from labkit.cli import main
from labkit.publish.files import START_PAGE, course_notebooks
from tests.publish.samples import save, text
from tests.publish.site import body_of, dead_links, links_in


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def build(out):
    return lambda *words: main(["slides", *map(str, words), "--no-execute", "--out", str(out)])


def test_every_link_of_a_built_plan_resolves(build, out):
    assert build("--plan", "90-minutes") == 0
    dead, followed = dead_links(out)
    assert dead == [] and followed > 20
    assert links_in(out / "90-minutes.html")["lesson 00"] == "lessons/00-measure-first.html"
    assert (out / "lessons/glossary.html").exists()


def test_links_to_headings_notebooks_and_files(build, out, tmp_path, capsys):
    links = {
        "own": "#Größe,-x",
        "github": "#größe-x",
        "skipped": "#Skipped",
        "named": "#mine",
        "there": "../b/the%20next.ipynb#2.-Two",
        "namesake": "the%20next.ipynb",
        "file": "../out/data.csv",
        "nothing": "#nowhere",
        "private": "secret.csv",
    }
    first = save(
        tmp_path / "a/first.ipynb",
        text("## Größe, `x`\n\n<a name='mine'></a>" + " ".join(f"[{k}]({v})" for k, v in links.items())),
        text("## Skipped", "skip"),
    )
    out.mkdir(), (out / "data.csv").touch(), first.with_name("secret.csv").touch()
    assert build(first) == 0 and links_in(out / "first.html")["there"] is None
    warnings = capsys.readouterr().err
    assert all(
        words in warnings for words in ("#nowhere finds no", "secret.csv is plain text", "the next.ipynb")
    )
    assert build(save(tmp_path / "b/the next.ipynb", text("## 2. Two"))) == 0
    assert links_in(out / "first.html") == {
        "own": "#Gr%C3%B6%C3%9Fe%2C-x",
        "github": "#Gr%C3%B6%C3%9Fe%2C-x",
        "skipped": "lessons/first.html#Skipped",
        "named": "#mine",
        "there": "the%20next.html#2.-Two",
        "namesake": None,
        "file": "data.csv",
        "nothing": None,
        "private": None,
    }
    assert links_in(out / "lessons/first.html")["file"] == "../data.csv" and dead_links(out)[0] == []


@pytest.mark.parametrize("title", ["# Lecture", "# Another"])
def test_a_notebook_does_not_replace_its_namesake(build, out, tmp_path, capsys, title):
    first = save(tmp_path / "week1/lecture.ipynb", text("# Lecture"))
    assert build(first) == 0
    before = {page: page.read_bytes() for page in out.rglob("*.html")}
    assert build(save(tmp_path / "week2/lecture.ipynb", text(title))) == 1
    assert f"shows {first}" in capsys.readouterr().err
    assert before == {page: page.read_bytes() for page in out.rglob("*.html")}
    assert build(save(first, text("# A new title"))) == 0


def test_a_plan_does_not_replace_a_notebook_s_deck(build, tmp_path, capsys):
    talk = save(tmp_path / "talk.ipynb", text("# Talk"))
    plan = 'format = 1\ntitle = "Talk"\nminutes = 5\npart = [{title = "A", notebook = "talk"}]'
    (tmp_path / "talk.toml").write_text(plan)
    assert build(talk) == 0 and build(talk, "--plan", tmp_path / "talk.toml") == 1
    assert "would replace it" in capsys.readouterr().err


def test_a_moved_notebook_and_a_copy_of_a_lesson_replace_their_own_pages(build, tmp_path):
    talk = save(tmp_path / "talk.ipynb", text("# Talk"))
    (tmp_path / "moved").mkdir()
    assert build(talk) == 0 and build(talk.rename(tmp_path / "moved/talk.ipynb")) == 0
    own = course_notebooks()[0]
    assert [build(one) for one in (own, shutil.copy(own, tmp_path / START_PAGE), own)] == [0, 0, 0]


def test_a_deck_that_does_not_name_its_notebook_is_known_by_its_title(build, out, tmp_path):
    out.mkdir()
    (out / "talk.html").write_text('<meta name="generator" content="labkit">\n<title>Talk</title>')
    assert build(save(tmp_path / "talk.ipynb", text("# Another"))) == 1
    assert build(save(tmp_path / "talk.ipynb", text("# Talk"))) == 0


def test_a_title_s_formula_is_typeset_in_the_index_and_spelled_in_the_window(build, out, tmp_path):
    assert build(save(tmp_path / "a.ipynb", text(r"# &lt;b&gt; [On](#x) $\mathbf{\alpha}^2$"))) == 0
    entry = body_of(out / "index.html").select_one("th a")
    assert (
        entry.select_one(".deck-formula").extract().text == r"\(\mathbf{\alpha}^2\)"
        and entry.text == "<b> On "
    )
    assert "<title>&lt;b&gt; On α^2</title>" in (out / "a.html").read_text("utf-8")
