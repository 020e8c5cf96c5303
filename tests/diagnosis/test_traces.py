"""Traces that real cards wrote. They are other people's data, so they are read where they lie."""

import functools
import json
import os
from pathlib import Path

import pytest

from labkit import diagnose, load, save

FOLDER = Path(os.environ.get("LABKIT_TRACES") or Path(__file__).parents[3] / "shared/traces")
FACTS = json.loads((FOLDER / "facts.json").read_bytes()) if (FOLDER / "facts.json").exists() else {}

pytestmark = [
    pytest.mark.skipif(not FACTS, reason="needs the traces in ../shared/traces or in LABKIT_TRACES"),
    pytest.mark.xdist_group("traces"),
]


@functools.cache
def run_of(*names):
    return diagnose(*(FOLDER / f"{name}.json.gz" for name in names))


@pytest.mark.parametrize("name", FACTS)
def test_the_figures_are_the_known_ones_and_survive_saving(name, tmp_path):
    run, facts = run_of(name), FACTS[name]
    assert (run.steps or 0) == facts["steps"] and (run.gpu is None) == (not facts["kernels"])
    if gpu := run.gpu:
        assert gpu.kernels == facts["kernels"]
        assert gpu.kernel_seconds * 1e3 == pytest.approx(facts["kernel_ms"], abs=6e-4)
        assert gpu.busy == pytest.approx(facts["busy"], abs=6e-4)
        assert gpu.busy + sum(gpu.idle_shares.values()) == pytest.approx(1)
        assert gpu.by_line or not facts["stacks"]
    page = save(run, tmp_path / "run.html")
    assert run.lanes and str(load(page)) == str(run) and page.stat().st_size < 2**20


def test_workers_are_advised_only_where_there_are_none():
    before, after = run_of("v100_resnet50_workers_0"), run_of("v100_resnet50_workers_4")
    assert "Add workers" in before.findings[0].fix
    assert not any("workers" in finding.fix for finding in after.findings)
    assert [round(run.phases["data"] * 1e3) for run in (before, after)] == [416, 9]
    assert before.gpu.by_line[0].location.place.startswith("resnet.py:")


def test_tiny_kernels_get_cuda_graphs_and_a_replay_does_not():
    first = run_of("h100_bert_forward").findings[0]
    assert first.kind == "launch-bound" and "CUDA graphs" in first.fix
    assert run_of("cuda_graph_replay").healthy


def test_the_waits_are_those_of_a_copy_and_not_the_reads_of_a_scalar():
    first = run_of("a100_scalar_reads").findings[0]
    assert (first.kind, first.call) == ("waiting for the GPU", "aten::to")
    assert "None of the 945 reads" in first.evidence


@pytest.mark.parametrize("name", ["v100_training", "h100_qwen_forward"])
def test_a_gpu_that_sets_the_pace_is_said_to(name):
    assert run_of(name).healthy and "GPU-bound" in run_of(name).summary


def test_a_gpu_that_is_busy_with_collectives_is_not_bound():
    run = run_of("mi300_resnet_training")
    assert run.findings[0].kind == "communication" and not run.gpu.is_bound


def test_two_ranks():
    run = run_of("ranks_1", "ranks_0")
    assert [rank.rank for rank in run.ranks] == [0, 1] and run.straggler.rank == 1
    assert "take turns" in run.findings[0].evidence
