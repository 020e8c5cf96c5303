"""`labkit diagnose` on files: good ones as people save them, bad ones, and what it writes."""

import gzip
import json
from dataclasses import replace
from pathlib import Path

import pytest

from labkit import diagnose, load, plot, save, side_by_side
from labkit.cli import main
from labkit.recording import trace_files
from labkit.views import html
from tests.diagnosis.written import loading

TEXT = loading([9000] * 6).text()
SAVED = Path(__file__).parents[1] / "saving/format_1/diagnose.json"
RUNS = b"open('ran', 'w')\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("trace.json").write_text(TEXT)


FORMS = {
    "trace.json.gz": gzip.compress(TEXT.encode()),
    "TRACE2.JSON.GZ": gzip.compress(TEXT.encode()),
    "unpacked.json.gz": TEXT.encode(),
    "bom.json": TEXT.encode("utf-8-sig"),
    "wide.json": TEXT.encode("utf-16"),
    "list.json": json.dumps(json.loads(TEXT)["traceEvents"][::-1]).encode(),
    "trace": TEXT.encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_a_file_gives_the_same_result(name, capsys):
    Path(name).write_bytes(FORMS[name])
    assert replace(diagnose(name), name="trace.json") == diagnose(Path("trace.json"))
    assert main(["diagnose", name]) == 0 and "Add workers" in capsys.readouterr().out
    assert main(["show", name]) == 1 and f"`labkit diagnose {name}`" in capsys.readouterr().err


BAD = {
    "cut.json": (TEXT[:900].encode(), "truncated or damaged trace"),
    "cut.json.gz": (gzip.compress(TEXT.encode())[:-20], "truncated or damaged gzip"),
    "empty.json": (b"", "is empty"),
    "deep.json": (b"[" * 90_000, "no JSON"),
    "config.json": (b'{"lr": 0.1}', "JSON, but no trace"),
    "numbers.json": (b"[1, 2]", "JSON, but no trace"),
    "chrome.json": (b'{"traceEvents": [{"ph": "X", "cat": "v8", "ts": 1}]}', "no operator or kernel"),
    "typed.json": (b'[{"ph": "X", "cat": "kernel", "name": "k", "ts": "soon"}]', "wrong value"),
    "late.json": (b'[{"ph": "X", "cat": "kernel", "name": "k", "ts": 1e300}]', "wrong value"),
    "large.json.gz": (gzip.compress(b" " * 200_000), "unpacks to more than 97.7 KiB"),
    "large.json": (b" " * 200_000, "holds more than"),
    "saved.json": (SAVED.read_bytes(), "labkit show saved.json"),
    "code.json": (RUNS, "no JSON"),
    "code.gz": (RUNS, "no JSON"),
    "rows.csv": (RUNS, "was not run"),
    "model.PT": (RUNS, "was not run"),
    "page.html": (RUNS, "labkit show page.html"),
    "lesson.ipynb": (b'{"cells": []}', "is a notebook"),
    "LESSON2.IPYNB": (b'{"cells": []}', "no trace"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_gets_its_cause_and_is_never_run(name, capsys, monkeypatch):
    monkeypatch.setattr(trace_files, "MOST_BYTES", 100_000)
    content, message = BAD[name]
    Path(name).write_bytes(content)
    assert main(["diagnose", name]) == 1 and message in capsys.readouterr().err
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.json"], "no file missing.json"),
        (["--steps", "3", "trace.json"], "Leave it out"),
        (["trace.json", "train.py"], "is a script"),
        (["trace.json", "--out", "trace.json"], "would be lost"),
        (["--perfetto", "trace.json", "trace.json"], "would be lost"),
        (["--perfetto", "a.json", "--out", "a.json", "trace.json"], "a file of its own"),
    ],
)
def test_a_wrong_command_is_refused_and_harms_no_file(words, message, capsys):
    assert main(["diagnose", *words]) == 1 and message in capsys.readouterr().err
    assert Path("trace.json").read_text() == TEXT


def test_the_export_has_every_step_and_can_be_written_again(capsys):
    for _ in range(2):
        assert main(["diagnose", "trace.json", "--perfetto", "all.json", "--out", "run.html"]) == 0
    events = json.loads(Path("all.json").read_text())["traceEvents"]
    kernels = [(e["ts"], e["dur"]) for e in events if e.get("cat") == "labkit.kernel"]
    assert kernels == [(9010 + 19_010 * step, 10_000) for step in range(6)]
    assert {"loop", "GPU 0, stream 7"} <= {e["args"].get("name") for e in events if e["ph"] == "M"}
    assert load("run.html") == diagnose("trace.json") and len(load("run.html").lanes[0].bars) == 3
    for command in ("show", "diagnose"):
        assert main([command, "all.json"]) == 1 and "Open it in Perfetto" in capsys.readouterr().err


def test_diagnoses_of_traces_stand_side_by_side_and_beside_a_live_one():
    before, after = diagnose("trace.json"), diagnose(loading([10] * 6).save(Path("after.json")))
    pair = load(save(side_by_side(before, after), "pair.html"))
    assert [row.change for row in pair.findings] == ["gone"] and "GPU idle: loader" in str(pair)
    assert "at the peak" not in str(side_by_side(load(SAVED), after))
    assert len(plot(before).data[0].x) == 6


def test_names_stay_text():
    name = 'aten::mm<script>alert("x")</script></template>\x1b[2J\ud800'
    written = loading([9000] * 2, name=name)
    written.span("python_function", f"<img src=x>.py(1): {name}", 0, 40_000)
    written.span("kernel", name, 100, 10, name, stream=name)
    run = diagnose(written.save(Path("odd.json")))
    page = save(run, "odd.html").read_text("utf-8")
    assert "&lt;script&gt;" in html(run) and "<script" not in page and "<img" not in page
    assert "\\x1b[2J" in str(run) and "\x1b" not in str(run) + page
    assert load("odd.html") == run
