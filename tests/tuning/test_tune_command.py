"""`labkit tune` as a user runs it, in real processes."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from labkit import load
from labkit.cli import main

# Nearly all of a step is the collection, so no noise can hide what its removal gains.
LOOP = """\
import gc\r
import torch\r
def train(model, log):\r
    for step in range(10_000):\r
        model(torch.ones(4)).sum().backward()\r
        gc.collect()  # just in case\r
        log.write("a step\\n")\r
        if step == 2:\r
            torch.save(model.state_dict(), "model.pt")\r
            torch.save(model.state_dict(), "new.pt")\r
"""
MAIN = """\
import shutil, sys, torch
from loop import train
assert sys.argv[1:] == ["--write"]
try:
    train(torch.nn.Linear(4, 4), open("log.txt", "a"))
finally:
    shutil.rmtree("data")
"""
TUNE = [sys.executable, "-m", "labkit", "tune", "--steps=8", "--without=torch.compile", "--without=threads"]


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project" / "data").mkdir(parents=True)
    files = {"loop.py": LOOP, "main.py": MAIN, "model.pt": "mine", "log.txt": "mine", "data/x": "mine"}
    for name, text in files.items():
        (folder.parent / name).write_bytes(text.encode())
    return folder.parent


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_write_changes_the_one_line_and_nothing_else(project):
    before, out = contents(project), project.parent / "result.html"
    done = subprocess.run(
        [*TUNE, "--write", "--out", out, "-m", "main", "--write"], cwd=project, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    result = load(out)
    assert result.chosen == ("no forced clean-up",) and result.diff.encode() in done.stdout
    assert result.diff.startswith("--- a/loop.py\n+++ b/loop.py\n") and result.race.pairs >= 3
    assert contents(project) == before | {"loop.py": LOOP.replace("gc.collect()  ", "").encode()}


def test_an_interrupt_gives_no_diff_and_leaves_nothing(project):
    before, command = contents(project), [*TUNE, "--write", "main.py", "--write"]
    with subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE, text=True) as labkit:
        while labkit.poll() is None and not (trials := psutil.Process(labkit.pid).children()):
            time.sleep(0.1)
        labkit.send_signal(signal.SIGINT)
        assert "Interrupted, so there is no diff" in labkit.stdout.read()
    assert labkit.returncode == 130 and contents(project) == before and not trials[0].is_running()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["tune"], "Name the program"),
        (["tune", "missing.py"], "does not exist"),
        (["tune", "log.txt"], "no Python script"),
        (["tune", "--out", "model.pt", "main.py"], "model.pt"),
        (["tune", "--without", "speed", "main.py"], "no remedy"),
        (["tune", "--steps", "2", "main.py"], "6 steps or more"),
        (["tune", "-m", "missing"], "no module 'missing'"),
        (["tune", "--budget", "0.01", "main.py"], "had not yet taken its first steps"),
        (["compare", "main.py", "missing.py"], "does not exist"),
    ],
)
def test_bad_input_gets_a_sentence(project, monkeypatch, capsys, words, said):
    monkeypatch.chdir(project)
    before = contents(project)
    assert main(words) == 1 and said in " ".join("".join(capsys.readouterr()).split())
    assert contents(project) == before
