"""The script with which `make` creates .venv."""

import runpy
import sys
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / ".ci" / "environment.py"))


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        (((3, 10), "Linux", "x86_64"), "this is 3.10"),
        (((3, 15), "Linux", "x86_64"), "PYTHON=python3.12"),
        (((3, 12), "Darwin", "x86_64"), "Intel Mac"),
    ],
)
def test_a_python_that_torch_has_no_wheel_for(machine, words):
    assert words in SCRIPT["obstacle"](*machine) and not SCRIPT["obstacle"]((3, 12), "Darwin", "arm64")


@pytest.mark.parametrize(("made_by", "is_kept"), [("3 9", False), ("3 15", False), ("3 14", True)])
def test_an_environment_of_the_wrong_python_is_made_again(made_by, is_kept, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("subprocess.check_call", (commands := []).append)
    (python := tmp_path / ".venv/bin/python").parent.mkdir(parents=True)
    (tmp_path / ".venv/pyvenv.cfg").touch()
    python.write_text(f"#!/bin/sh\necho {made_by}\n"), python.chmod(0o755)
    SCRIPT["main"](is_chosen=False)
    assert python.exists() == is_kept and commands == [[sys.executable, "-m", "venv", ".venv"]] * (
        not is_kept
    )
