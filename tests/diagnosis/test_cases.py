"""The scripts in cases/, each under the real command."""

import multiprocessing
import os
import sys

import pytest

from labkit import load
from labkit.cli import main
from tests.diagnosis.marks import CASES, marked_lines

pytestmark = pytest.mark.slow


def run_command(folder, words):
    os.chdir(folder)
    multiprocessing.set_start_method(None, force=True)  # the script's own workers start in the usual way
    with open("printed.txt", "w", encoding="utf-8") as sys.stdout:
        status = main(words)
    os._exit(status)


@pytest.fixture(scope="module")
def processes():
    """Each is a copy of one that has imported torch already, which halves the time of a case."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch._dynamo", "labkit.diagnosis.instrument", "labkit.saving", __name__]
    )
    return context


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_it_runs_and_its_marked_line_is_found(path, tmp_path, processes):
    process = processes.Process(
        target=run_command, args=(tmp_path, ["diagnose", "--out", "run.json", str(path)])
    )
    process.start()
    process.join()
    assert process.exitcode == 0
    result = load(tmp_path / "run.json")
    assert (
        not result.error and result.samples and str(result) in (tmp_path / "printed.txt").read_text("utf-8")
    )
    assert sum(line.seconds for line in result.lines) <= 1.001 * result.seconds
    if marked := marked_lines(path):
        named = [*result.findings, *result.lines[:3]]  # the clock decides which of the two lists has it
        assert marked & {each.location.lineno for each in named}, result
    else:
        assert all(finding.share is not None for finding in result.findings), result  # none about memory
