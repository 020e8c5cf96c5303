import functools
import json
import math
import os
import zipfile

import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st

from labkit import compare
from labkit.cli import main
from labkit.course import Interval, Ranges, predict, prediction, progress, reveal, timing
from labkit.course.prediction import Outcome
from labkit.publish.classroom import searching, showing
from labkit.publish.classroom.collecting import Collected, Learner, collect
from labkit.publish.classroom.pooling import pool
from tests.publish.samples import hand_in

HOSTILE = "<script>window.ran = 1</script>"


def page_of(folder, *options):
    assert main(["class", str(folder), "--out", str(folder / "class.html"), *options]) == 0
    return BeautifulSoup((folder / "class.html").read_text(encoding="utf-8"), "html.parser").main


def test_it_reads_what_a_lesson_writes(tmp_path, monkeypatch):
    file = progress.Progress(tmp_path / progress.FILE_NAME)
    monkeypatch.setattr(progress, "_current", progress.LessonProgress(file, "06"))
    question = predict("How much?", Ranges({"Little": 2, "Much": 9}), id="pooled")
    question.choose("Little")
    question.show_outcome(Outcome("answered", ["Much"]), {"value": Interval(3, 2.5, 4)})
    ((lesson,),) = [pool(collect(tmp_path).learners)]
    (pooled,) = lesson.questions.values()
    assert (pooled.guesses, pooled.answers) == ({"Little": 1}, {"Much": 1})
    assert pooled.figures["value"][0][:3] == (3, 2.5, 4)


def test_guesses_measurements_and_exercises_are_pooled(tmp_path):
    hand_in(tmp_path / "ada/labkit-progress.json", guess="Small", figure=1.1)
    hand_in(tmp_path / "bo.json", guess="Large", figure=3.0, solved=False, tries=4)
    hand_in(
        tmp_path / "cy.json", guess="Large", figure=9.0, late=True, status="disturbed", solved=False, tries=0
    )
    page = page_of(tmp_path)
    rows = [[cell.text.strip() for cell in row.select("td")] for row in page.select(".class-table tr")]
    assert ["Small", "1", "1"] in rows and ["Large", "1", "1"] in rows
    assert ["06 · sum-of-four", "1", "1", "2"] in rows and len(page.select("circle")) == 2
    assert "3 learners" in page.h1.text and not {"ada", "bo"} & set(str(page).replace(",", " ").split())
    assert "ada, " in str(page_of(tmp_path, "--names"))


def test_a_file_handed_in_twice_counts_once_and_the_later_wins(tmp_path):
    hand_in(tmp_path / "a.json", id="same", guess="Large", visited="2026-01-02")
    hand_in(tmp_path / "b (1).json", id="same", guess="Small", visited="2026-01-01")
    found = collect(tmp_path)
    assert ([one.name for one in found.learners], found.repeats) == (["a"], 1)
    assert found.repeated == {"b (1)": "a"}


def test_damaged_files_are_skipped_and_named(tmp_path, capsys):
    whole = hand_in(tmp_path / "whole.json").read_bytes()
    (tmp_path / "marked.json").write_bytes(b"\xef\xbb\xbf" + whole.replace(b"whole", b"other"))
    (tmp_path / "cut.json").write_bytes(whole[:80])
    (tmp_path / "newer.json").write_text('{"format": 9}')
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/settings.json").write_text("{}")
    page = page_of(tmp_path)
    errors = capsys.readouterr().err
    assert "'cut.json': it is damaged" in errors and "'newer.json': it is from a newer" in errors
    assert "2 learners" in page.text and "1 folder and 2 files skipped" in page.text
    assert "settings" not in errors and "cut.json" not in page.text


needs_links = pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")


@needs_links
def test_links_to_homes_are_followed_once_and_all_that_is_skipped_is_named(tmp_path, capsys):
    room, homes = tmp_path / "room", tmp_path / "homes"
    hand_in(room / "ada/labkit-progress.json")
    hand_in(homes / "bo/course/labkit-progress.json")
    hand_in(tmp_path / "scratch/labkit-progress.json")
    (homes / "cy").mkdir()
    links = {
        "bo": homes / "bo",
        "bo2": homes / "bo",
        "cy": homes / "cy",
        "alias": room / "ada",
        "gone": homes / "x",
    }
    links |= {"cy/course": tmp_path / "scratch", "bo/self": homes / "bo", "bo/room": room, "ada/up": tmp_path}
    for name, target in (links | {"knot": room / "knot"}).items():
        (room / name).symlink_to(target)
    for name, member in {"di.zip": "a.json", "ada/mail.zip": "b.json", "ada/images.zip": "a.png"}.items():
        with zipfile.ZipFile(room / name, "w") as archive:
            archive.writestr(member, "{}")
    (room / "eve").mkdir()
    (room / "flo.txt").write_text("{}")
    page_of(room)  # the page that this leaves is not named the second time
    found = collect(room)
    assert ([one.name for one in found.learners], found.repeats) == (["ada", "bo/course", "cy/course"], 0)
    reasons = {
        "alias/": "leads to 'ada/'",
        "bo2/": "leads to 'bo/'",
        "bo/room/": "leads to",
        "ada/up/": "holds the",
    }
    reasons |= {"gone": "missing", "knot": "missing", "di.zip": "Unpack", "ada/mail.zip": "Unpack"}
    reasons |= {"eve/": "no progress file", "flo.txt": "no .json"}
    assert found.skipped.keys() == reasons.keys()
    errors, page = capsys.readouterr().err, page_of(room, "--names").text
    for name, words in reasons.items():
        assert (
            words in (why := found.skipped[name])
            and f"{name!r}: {why}" in errors
            and f"{name}: {why}" in page
        )


@needs_links
def test_a_link_to_a_huge_folder_is_searched_only_near_its_top(tmp_path, monkeypatch):
    monkeypatch.setattr(searching, "MOST_LINKED_ENTRIES", 3)
    for name in ("labkit-progress.json", "data/a", "data/b", "data/c/labkit-progress.json"):
        hand_in(tmp_path / "home" / name)
    (tmp_path / "room").mkdir()
    (tmp_path / "room/ada").symlink_to(tmp_path / "home")
    found = collect(tmp_path / "room")
    assert [one.name for one in found.learners] == ["ada"] and "first 3 entries" in found.skipped["ada/"]


def test_the_dot_plot_has_a_dot_for_each_measurement_that_the_kit_scored(tmp_path, monkeypatch):
    measured = {}
    for name, size in {"ada": 2_000, "bo": 20_000}.items():
        file = progress.Progress(tmp_path / f"{name}.json")
        monkeypatch.setattr(progress, "_current", progress.LessonProgress(file, "06"))
        monkeypatch.setattr(prediction, "_ASKED", {})
        progress.current().note(machine={"cpu": f"{name}'s CPU"})
        question = predict("How much?", Ranges({"Slower": 1, "Faster": math.inf}), id="sum")
        question.choose("Slower")
        variants = {"loop": functools.partial(sum, range(size)), "none": int}
        for _ in timing("sum"):
            race = compare(variants, check=False, budget_s=0.5)
        reveal("sum")(lambda race: (race.speedup("none"), "the evidence"))
        assert question.answer == "Faster"
        measured[name] = race.speedup("none").estimate
    page = page_of(tmp_path, "--names")
    dots = page.select(".class-plot g")
    for dot, name in zip(dots, sorted(measured, key=measured.get), strict=True):
        who, figure = dot.title.text.split(": ")
        assert who == f"{name}, {name}'s CPU"
        assert float(figure.replace(",", "")) == pytest.approx(measured[name], rel=0.01)
        low, centre, high = (float(x.rstrip("%")) for x in (dot.line["x1"], dot.circle["cx"], dot.line["x2"]))
        assert 0 <= low <= centre <= high <= 100
    assert dots[0]["color"] != dots[1]["color"]
    rows = [[cell.text.strip() for cell in row.select("td")] for row in page.select(".class-table tr")]
    assert ["Slower", "2", ""] in rows and ["Faster", "", "2"] in rows


def test_a_learners_text_stays_text(tmp_path):
    hand_in(
        tmp_path / "<img src=x>.json",
        guess=HOSTILE,
        options=[HOSTILE],
        cpu=HOSTILE,
        lesson=HOSTILE,
        solved=False,
    )
    page = page_of(tmp_path, "--names")
    assert not page.select("script, img") and HOSTILE in page.text


values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["Small", "answered", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("value"), inner),
    max_leaves=6,
)


@given(st.sampled_from(["guess", "options", "figures", "status", "answer", "question", "tries"]), values)
def test_no_field_can_break_the_page(field, value):
    record = {"options": ["Small"], "status": "answered", "figures": {"value": value}, field: value}
    lesson = {"predictions": {"p": record}, "exercises": {"e": record}, "machine": value}
    assert "1 learner" in showing.class_page(Collected([Learner("a", {"00": lesson})]))


def test_watching_picks_up_new_files_and_ends_with_a_page_that_stays(tmp_path, monkeypatch):
    seen = []

    def sleep(seconds):
        seen.append((tmp_path / "class.html").read_text(encoding="utf-8"))
        hand_in(tmp_path / "late.json")
        if len(seen) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(showing.time, "sleep", sleep)
    page_of(tmp_path, "--watch", "2")
    assert "Waiting" in seen[0] and "1 learner" in seen[1] and "reload(), 2000" in seen[1]
    assert "reload" not in (tmp_path / "class.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("folder", "words"), [("absent", "no folder"), (".", "no progress file")])
def test_nothing_to_pool(tmp_path, capsys, folder, words):
    assert main(["class", str(tmp_path / folder), "--out", str(tmp_path / "c.html")]) == 1
    assert words in capsys.readouterr().err


def test_the_page_replaces_no_file_of_the_users(tmp_path, capsys):
    mine = hand_in(tmp_path / "a.json")
    assert main(["class", str(tmp_path), "--out", str(mine)]) == 1 and json.loads(mine.read_text())["id"]
