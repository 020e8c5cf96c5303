"""`check`, and the CI job and the test that docs/check.md shows."""

import os
import re
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

from labkit import check, load, save
from labkit.cli import main
from labkit.diagnosis.result import Counts

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/saving/format_1"
DOC = (ROOT / "docs/check.md").read_text(encoding="utf-8")
BASE = replace(load(STORED / "diagnose.json"), counts=Counts(100, 10, 10, flops=1000), step_seconds=0.01)


@pytest.mark.parametrize(
    ("changes", "options", "status", "said"),
    [
        ({"counts": Counts(105, 99, 99, flops=1010), "step_seconds": 1}, [], 0, "within its limit"),
        ({"counts": Counts(106, 10, 10, flops=1011)}, [], 1, "Past the limit: FLOPs and operators."),
        ({"counts": Counts(106, 10, 10, flops=500)}, ["--operators", "10%"], 0, "-50.0%"),
        ({"memory": replace(BASE.memory, by_kind={"weights": 2**30})}, [], 1, "Past the limit: peak memory."),
        ({"step_seconds": 0.013}, ["--time", "20%"], 1, "Past the limit: time of a step."),
        ({"counts": Counts(100, 10, 10)}, [], 0, "not checked"),
        ({"error": "KeyError"}, [], 2, "ended early by KeyError"),
    ],
)
def test_the_status_says_whether_a_measure_grew_too_much(tmp_path, capsys, changes, options, status, said):
    files = [
        str(save(run, tmp_path / name))
        for name, run in {"a.json": BASE, "b.json": replace(BASE, **changes)}.items()
    ]
    assert main(["check", *options, *files]) == status and said in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("other", "said"), [("footprint", "two of one kind"), ("host", "got a Host"), ("gone", "no file")]
)
def test_files_that_cannot_be_compared_are_no_regression(capsys, other, said):
    assert main(["check", str(STORED / "diagnose.json"), str(STORED / f"{other}.json")]) == 2
    assert said in capsys.readouterr().err


def test_a_limit_needs_its_sign(capsys):
    with pytest.raises(SystemExit):
        main(["check", "--memory", "5", "a.json", "b.json"])
    assert "such as 5%" in capsys.readouterr().err
    with pytest.raises(ValueError, match="such as 0.05"):
        check(BASE, BASE, memory=-1)


def test_the_documented_test_saves_passes_and_fails(tmp_path):
    def run(text):
        exec(text, names := {"__file__": str(tmp_path / "test_memory.py")})
        names["test_a_step_needs_no_more_memory"]()

    example = re.search(r"```python\n(.*?)```", DOC, re.DOTALL)[1]
    with pytest.raises(pytest.skip.Exception):
        run(example)
    run(example)
    with pytest.raises(AssertionError, match="Past the limit: .*peak memory"):
        run(example.replace("randn(64", "randn(128"))


@pytest.mark.slow
def test_the_documented_job_fails_a_change_that_doubles_the_batch(tmp_path):
    script = "import torch\nm = torch.nn.Linear(64, 64)\nwhile True: m(torch.ones({}, 64)).sum().backward()\n"
    (folder := tmp_path / "project").mkdir()
    (folder / "train.py").write_text(script.format(32))
    before = "git init -q; git add .; git -c user.name=a -c user.email=a@example.com commit -qm a\n"
    before += f"git update-ref refs/remotes/origin/main HEAD; echo '{script.format(64)}' > train.py\n"
    before += f'labkit() {{ "{sys.executable}" -m labkit "$@"; }}\n'
    job = textwrap.dedent(re.search(r"run: \|\n(.*?)```", DOC, re.DOTALL)[1])
    environment = {**os.environ, "GITHUB_BASE_REF": "main"}
    done = subprocess.run(
        ["bash", "-ec", before + job], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 1 and "Past the limit: FLOPs" in done.stdout, done.stderr
