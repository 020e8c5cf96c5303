import dataclasses
import json
import math
import re
import runpy
from pathlib import Path
from typing import Any

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import labkit
from labkit import load, plot, save, side_by_side
from labkit.cli import main
from labkit.core.results import Result
from labkit.graphs.compiler_logs import GeneratedKernel
from labkit.machine.ceilings import ceilings
from labkit.reproduce.report import Report
from labkit.reproduce.rows import Row
from labkit.saving import UnreadableResult
from labkit.saving.encoding import decode, encode
from labkit.saving.files import KINDS, _class_of
from labkit.timing import Speedup
from labkit.tuning.programs.result import Hunk, ProgramComparison, ProgramTrial, ProgramTuning, Race
from labkit.views import html
from labkit.views.base import figure

STORED = Path(__file__).with_name("format_1")
HOSTILE = "</template><script>alert(1)</script>"


def chain(x):
    return (x * 2 + 1).relu()


def overwrites(x):
    x.exp().add_(1).sum().backward()


def diagnosed(width=64):
    model, kept = nn.Linear(width, 64), []
    with labkit.diagnose() as run:
        for _ in range(9):
            kept.append(model(torch.ones(64, width)).exp())  # </template><script>alert(1)</script>
    return run.result


def tracked():
    return torch.ones(8, requires_grad=True)


RACE = Race(Speedup(2, 1.9, 2.1), 0.1, 3, (7, 30), 1.5)
MAKERS = {
    "advise": lambda: labkit.advise(chain, torch.ones(8)),
    "autograd_graph": lambda: labkit.autograd_graph(chain(tracked())),
    "blame": lambda: labkit.blame(overwrites, tracked()),
    "ceilings": lambda: ceilings(torch.device("cpu"), torch.float32),
    "check": lambda: labkit.check(*(labkit.footprint(chain, torch.ones(n)) for n in (8, 16))),
    "compare_programs": lambda: ProgramComparison(HOSTILE, "new.py", "cpu", RACE, False, HOSTILE),
    "tune_program": lambda: ProgramTuning(
        "train.py",
        "cpu",
        f"--- a/train.py\n+++ b/train.py\n@@ -1 +0,0 @@\n-gc.collect()  # {HOSTILE}\n",
        (Hunk("no forced clean-up", ("train.py:1",), 2.0),),
        (
            ProgramTrial(("fused optimizer",), "failed", HOSTILE),
            ProgramTrial(("autocast",), "skipped", HOSTILE),
        ),
        RACE,
        {"outputs": 0.0, "gradients": 1e-4, "weights": 0.0},
    ),
    "compare": lambda: labkit.compare({"a": int, HOSTILE: int}, budget_s=0.01),
    "compiled_graph": lambda: labkit.compiled_graph(chain, torch.ones(8), backend="eager"),
    "diagnose": diagnosed,
    "footprint": lambda: labkit.footprint(chain, torch.ones(8)),
    "host": labkit.host,
    "jit_graph": lambda: labkit.jit_graph(chain, torch.ones(8)),
    "reproduce": lambda: Report(labkit.host(), (Row("a", "b", "c", 1.0, Speedup(1, 0, math.inf)),), False),
    "side_by_side": lambda: side_by_side(diagnosed(), diagnosed(32)),
    "sweep": lambda: labkit.sweep(
        {"a": str}, [(1, 2), torch.half, 3, "x"], inputs=lambda v: (v,), budget_s=0.01
    ),
    "tune": lambda: labkit.tune(chain, tracked(), without=["torch.compile", "threads"], budget_s=1e3),
    "xray": lambda: labkit.xray(chain, torch.ones(8), budget_s=0.01),
}


def test_every_result_has_a_kind():
    assert MAKERS.keys() == KINDS.keys()
    assert {_class_of(kind) for kind in KINDS} == set(Result.__subclasses__())


@pytest.mark.parametrize("kind", MAKERS)
def test_it_prints_and_plots_the_same_after_load(kind, tmp_path):
    result = MAKERS[kind]()
    for name in ("result.json", "page.html"):
        loaded = load(save(result, tmp_path / name))
        assert loaded == result.as_shown() and str(loaded) == str(result)
        assert loaded.provenance.versions["torch"] == torch.__version__ and loaded.provenance.machine
    if type(result) in figure.registry:
        assert plot(loaded) == plot(result) and html(loaded) == html(result)
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "<script" not in page and not re.search(r"(src|href)=.(http|//)", page)
    json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("kind", MAKERS)
def test_a_file_in_format_1_opens_whole(kind, tmp_path):
    def holds(now, then):
        if isinstance(then, dict):
            return all(holds(now[key], value) for key, value in then.items())
        return (
            all(holds(*pair) for pair in zip(now, then, strict=True))
            if isinstance(then, list)
            else now == then
        )

    stored, loaded = json.loads((STORED / f"{kind}.json").read_text()), load(STORED / f"{kind}.json")
    assert holds(encode(loaded, type(loaded)), stored["result"]) and str(loaded)
    again = load(save(loaded, tmp_path / "again.json"))
    assert str(again) == str(loaded) and again.provenance == loaded.provenance


def test_a_page_that_holds_whole_sources_opens_whole_and_is_saved_without_them(tmp_path):
    advice = load(STORED.parents[1] / "stored/da2b799/advise.html")
    assert "TOKEN = " in next(iter(advice.rewritten.values())) and "+    return" in advice.diff
    page = save(advice, tmp_path / "page.html")
    assert "TOKEN" not in page.read_text("utf-8") and html(load(page)) == html(advice)


SECRETIVE = f"""
import time, torch
TOKEN = "hf_secret"
{chr(10) * 5}
def gate(x):
    return (x * 2 + 1).relu()

def broken(x):
    x.exp().add_(1).sum().backward()

def train():
    time.sleep(0.3 * bool("hf_secret"))
    model = torch.nn.Linear(512, 512)
    for _ in range(20):
        model(torch.ones(512, 512)).sum().backward()
"""


@pytest.mark.parametrize("kind", ["advise", "blame", "diagnose", "side_by_side", "xray", "footprint"])
def test_a_file_holds_no_line_that_its_view_does_not_show(kind, tmp_path):
    (tmp_path / "mine.py").write_text(SECRETIVE)
    own = runpy.run_path(str(tmp_path / "mine.py"))
    if kind in ("diagnose", "side_by_side"):
        result = labkit.diagnose(own["train"])
        result = result if kind == "diagnose" else side_by_side(result, result)
    else:
        result = getattr(labkit, kind)(own["broken" if kind == "blame" else "gate"], tracked())
    for name in ("result.json", "page.html"):
        assert "hf_secret" not in save(result, tmp_path / name).read_text("utf-8")
    assert getattr(load(tmp_path / "result.json"), "diff", "") == getattr(result, "diff", "")


@pytest.mark.parametrize(
    "content", [b"PK\x03\x04\xff", b'{"format": 1, "kind": "mine"}', b"<!doctype html><title>Mine"]
)
def test_only_a_saved_result_is_replaced(content, tmp_path):
    (mine := tmp_path / "mine").write_bytes(content)
    with pytest.raises(FileExistsError, match="Choose another name"):
        save(labkit.host(), mine)
    assert main(["show", str(STORED / "host.json"), "--out", str(mine)]) == 1 and mine.read_bytes() == content
    for name in ("ours.json", "ours.html"):
        assert load(
            save(labkit.host(), save(ceilings(torch.device("cpu"), torch.float32), tmp_path / name))
        ).cores


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", ["result.json", "page.html"])
def test_a_file_as_windows_saves_it(encoding, name, tmp_path):
    path = save(result := labkit.footprint(chain, torch.ones(8)), tmp_path / name)
    path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    assert load(path) == result and save(result, path) == path


def test_a_small_change_is_stated_and_not_called_the_same():
    stored = load(STORED / "diagnose.json")
    both = side_by_side(*(dataclasses.replace(stored, step_seconds=seconds) for seconds in (1.0, 1.19)))
    assert both.timed[0].change == "19% longer, too little to tell from noise"


def test_generated_kernels_and_values_that_json_cannot_hold():
    kernel = GeneratedKernel("code")
    vars(kernel).update(name="k", language="cpp", phase="forward")
    assert vars(decode(encode(kernel, GeneratedKernel), GeneratedKernel)) == vars(kernel)
    assert str(decode(encode(range(3), Any), Any)) == "range(0, 3)"


@given(st.floats(), st.floats(allow_nan=False))
def test_every_float_survives(estimate, high):
    text = json.dumps(encode(Speedup(estimate, 0, high), Speedup), allow_nan=False)
    assert repr(dataclasses.astuple(decode(json.loads(text), Speedup))) == repr((estimate, 0, high))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: "[1]", "not a result"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "newer labkit"),
        (lambda text: text.replace('"kind": "diagnose"', '"kind": "os.system"'), "newer labkit"),
        (lambda text: text.replace('"phases"', '"gone"'), "damaged"),
        (lambda text: text.replace('"steps": 9', '"steps": "9"'), "damaged"),
    ],
)
def test_a_bad_file_gets_a_clear_error(damage, message, tmp_path, capsys):
    (path := tmp_path / "run.json").write_text(damage((STORED / "diagnose.json").read_text()))
    with pytest.raises(UnreadableResult, match=message):
        load(path)
    assert main(["show", str(path)]) == 1 and message in capsys.readouterr().err


def test_a_bad_call_of_save_loses_nothing(tmp_path):
    (path := tmp_path / "kept.json").write_text("mine")
    with pytest.raises(TypeError, match="result of an instrument"):
        save({"a": 1}, path)
    with pytest.raises(IsADirectoryError, match="is a folder"):
        save(labkit.host(), tmp_path)
    with pytest.raises(FileNotFoundError, match="no file"):
        load(tmp_path / "missing.json")
    assert path.read_text() == "mine"


def test_side_by_side_is_exact_about_bytes_and_careful_about_times():
    both = side_by_side(diagnosed(), diagnosed(32))
    changes = {row.name: row.change for row in both.exact}
    assert changes["operators in a step"] == "the same" and changes["of that, weights"] == "-8,192 B"
    assert "different runs" in both.caution and [r.change for r in both.findings if "graphs" in r.name] == [
        "still there"
    ]
    with pytest.raises(TypeError, match="two results of diagnose"):
        side_by_side("a.json", "b.json")


@pytest.mark.parametrize(("samples", "change"), [(40, "too few samples to tell"), (4000, "about 3× shorter")])
def test_a_phase_has_changed_only_if_enough_samples_show_it(samples, change):
    stored = load(STORED / "diagnose.json")

    def run(**times):
        phases = dict.fromkeys(stored.phases, 0.0) | times
        return dataclasses.replace(stored, samples=samples, phases=phases, step_seconds=sum(times.values()))

    both = side_by_side(run(backward=8.5, optimizer=1.5), run(backward=4.5, optimizer=0.5))
    changes = {row.name: row.change for row in both.timed}
    assert (changes["a step"], changes["of that, optimizer"]) == ("about 2× shorter", change)
