"""The scripts in cases/, each under the real command."""

import pytest

from labkit import load
from tests.diagnosis.marks import CASES, marked_lines
from tests.diagnosis.test_command import labkit

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_it_runs_and_its_marked_line_is_found(path, tmp_path):
    done = labkit(tmp_path, "diagnose", "--out", "run.json", path)
    assert done.returncode == 0, done.stderr
    result = load(tmp_path / "run.json")
    assert not result.error and result.samples and str(result) in done.stdout
    assert sum(line.seconds for line in result.lines) <= 1.001 * result.seconds
    if marked := marked_lines(path):
        named = [*result.findings, *result.lines[:3]]  # the clock decides which of the two lists has it
        assert marked & {each.location.lineno for each in named}, result
    else:
        assert all(finding.share is not None for finding in result.findings), result  # none about memory
