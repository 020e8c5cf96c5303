"""`make gpu`, on the CPU."""

import json
import runpy
from pathlib import Path

import pytest
import torch

CHECK = runpy.run_path(str(Path(__file__).parents[1] / ".ci" / "gpu.py"))


def test_it_has_a_part_for_everything_and_each_is_under_ten_minutes(tmp_path):
    assert {"tests", "reproduce-headline", "lessons-00", "lessons-12"} <= CHECK["parts"](tmp_path).keys()
    assert CHECK["LIMIT_S"] < 600


@pytest.mark.slow
def test_parts_leave_their_evidence_and_one_that_overruns_is_stopped(tmp_path):
    options = ["--device", "cpu", "--out", str(tmp_path)]
    assert not CHECK["main"](["reproduce-headline", *options])
    assert json.loads((tmp_path / "reproduce-headline.json").read_text())["rows"]
    assert CHECK["main"](["lessons-06", "--limit", "0.2", *options])
    first, second = (tmp_path / "summary.txt").read_text().splitlines()
    assert "reproduce-headline: passed" in first and "lessons-06: FAILED, out of time" in second


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a card")
def test_without_a_card_it_says_so(tmp_path, capsys):
    with pytest.raises(SystemExit):
        CHECK["main"](["--out", str(tmp_path / "evidence")])
    assert "There is no device 'cuda'" in capsys.readouterr().err and not list(tmp_path.iterdir())
