"""The diagnosis as a function of a recording."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labkit.recording.data import Operator, Stretch, Work
from labkit.recording.frames import Frame, Function, Ownership, Stack
from tests.diagnosis.recordings import FILE, MODULE, diagnosed, inspected, recording, samples_of, stack

LINEAR = "torch.nn.modules.linear.Linear.forward"
LOADER = "torch.utils.data.dataloader._MultiProcessingDataLoaderIter"
MODEL = stack(1, MODULE, LINEAR)
TRAIN = "transformers.trainer.Trainer.train"
FIT = "lightning.pytorch.trainer.trainer.Trainer.fit"


def test_the_account_sets_a_step_against_the_roof_and_says_what_is_left():
    python, data = stack(2), stack(3, "torch.utils.data.dataloader._BaseDataLoaderIter.__next__")
    product = Operator(Stretch(MODEL), "linear", 0.08, work=Work(flops=2 * 10**9, nbytes=10**6))
    parts = [(MODEL, 0.08), (python, 0.012), (data, 0.008)]
    result = diagnosed(
        recording("model(x)\nlog()\nnext(loader)", lambda _: parts, inspections=(inspected(product),))
    )
    assert result.healthy and result.counts.flops == 2 * 10**9 and result.floor_seconds == pytest.approx(0.02)
    assert result.account.rest == pytest.approx(
        {"kernels below their roof": 0.6, "Python": 0.12, "data": 0.08}
    )
    assert result.summary.startswith("No known cause. The room that is left is 5.00×")
    assert "Healthy" not in str(result) and "2.00 GFLOP" in str(result)


@given(st.lists(st.tuples(st.floats(1e-6, 1), st.integers(0, 10**12), st.integers(0, 10**10)), min_size=1))
def test_the_parts_of_an_account_add_up_to_the_step(operators):
    stacks = [stack(line, MODULE, LINEAR) for line in range(1, len(operators) + 1)]
    log = [
        Operator(Stretch(s), "linear", t, work=Work(*work))
        for s, (t, *work) in zip(stacks, operators, strict=True)
    ]
    parts = [(one.stretch.stack, one.seconds) for one in log]
    result = diagnosed(recording("", lambda _: parts, steps=4, inspections=(inspected(*log),)))
    assert result.account.seconds == pytest.approx(result.step_seconds)
    assert min(result.account.parts.values()) >= -1e-9 and result.floor_seconds <= result.step_seconds * 1.001


@pytest.mark.parametrize(("ran", "kinds"), [(0.001, ["busy thread"]), (0.01, [])])
def test_a_busy_thread_is_a_finding_only_if_the_loop_stands_still(ran, kinds):
    thread = samples_of([(stack("threading.Thread.run", 2), 0.01, 0.009)] * 20)
    source = "model(x)\nbatch = [f(i) for i in rows]"
    result = diagnosed(recording(source, lambda _: [(MODEL, 0.01, ran)], threads={"prefetch": thread}))
    assert [finding.kind for finding in result.findings] == kinds
    assert all(
        f.location.lineno == 2 and "`prefetch`" in f.evidence and f.share > 0.8 for f in result.findings
    )
    assert [lane.kind for lane in result.lanes] == ["steps", "loop", "thread"]


def test_a_wait_for_a_queue_goes_to_the_line_of_the_thread_that_fills_it():
    waiting = stack(2, "queue.Queue.get", "threading.Condition.wait")
    idle = samples_of([(stack("threading.Thread.run", 4, "threading.Event.wait"), 0.1, 0)] * 20)
    reading = samples_of([(stack("threading.Thread.run", 3, "pandas.read_csv"), 0.1, 0.01)] * 20)
    threads = {"reader": reading, "idle": idle}
    result = diagnosed(recording("", lambda _: [(MODEL, 0.01), (waiting, 0.09, 0)], threads=threads))
    (finding,) = result.findings
    assert (finding.location.lineno, finding.share) == (3, pytest.approx(0.9))
    assert "thread `reader`" in finding.evidence and "`pandas.read_csv`" in finding.evidence


@pytest.mark.parametrize(("restarts", "cure"), [(True, "persistent_workers=True"), (False, "num_workers")])
def test_a_wait_for_workers_that_are_still_starting_is_not_slow_loading(restarts, cure):
    waiting = stack(2, f"{LOADER}._get_data", "selectors._PollLikeSelector.select")
    work = samples_of([(stack("torch.utils.data._utils.worker._worker_loop", 3), 0.1)] * 20)
    starts = tuple((0.1 * step, 0.1 * step + 0.095) for step in range(20 if restarts else 1))
    parts = [(waiting, 0.09, 0), (MODEL, 0.01)]
    result = diagnosed(recording("", lambda _: parts, workers={"worker 1": work}, worker_starts=starts))
    assert cure in result.findings[0].fix and result.findings[0].location.lineno == (2 if restarts else 3)


def test_a_line_that_gets_slower_is_named_with_what_it_reads():
    source, mean = "model(x)\naverage = mean(losses)\nlosses.append(loss)", stack(2)
    result = diagnosed(recording(source, lambda step: [(MODEL, 0.01), (mean, 0.002 * step + 1e-4)], steps=32))
    (finding,) = result.findings
    assert (finding.kind, finding.location.lineno) == ("steps slow down", 2) and "`losses`" in finding.fix


def test_a_machine_that_slows_every_line_down_gets_a_note_and_no_finding():
    log = stack(2)
    result = diagnosed(
        recording("", lambda n: [(MODEL, 0.01 + 0.002 * n), (log, 0.001 + 0.0002 * n)], steps=32)
    )
    assert result.healthy and any("get slower" in note for note in result.notes)


@pytest.mark.parametrize(
    ("resident", "grows"), [(lambda n: 2**30 + n * 2**23, True), (lambda n: 2**30 + 2**28 * (n > 15), False)]
)
def test_a_process_that_keeps_growing_is_a_finding_whatever_holds_the_memory(resident, grows):
    plain = recording(
        "model(x)\n@lru_cache(maxsize=None)\ndef read(): ...", lambda _: [(MODEL, 0.01)], steps=40
    )
    samples = tuple(sample._replace(resident=resident(n)) for n, sample in enumerate(plain.samples))
    findings = diagnosed(replace(plain, samples=samples)).findings
    assert [(f.kind, f.location.lineno) for f in findings] == [("growing process", 2)] * grows
    assert all("MiB a step" in finding.evidence for finding in findings)


@pytest.mark.parametrize(
    ("frames", "task", "setting"),
    [
        ((TRAIN, "transformers.trainer.Trainer.evaluate", MODULE), "evaluation", "eval_steps"),
        ((TRAIN, "transformers.trainer.Trainer._save_checkpoint"), "saving", "save_steps"),
        ((TRAIN, "transformers.trainer.Trainer.log"), "logging", "logging_steps"),
        (
            (TRAIN, f"{LOADER}.__next__", "transformers.data.DataCollator.__call__"),
            "collation",
            "data_collator",
        ),
        (
            (FIT, "lightning.pytorch.loops.evaluation_loop._EvaluationLoop.run"),
            "evaluation",
            "val_check_interval",
        ),
        ((FIT, "lightning.pytorch.trainer.trainer.Trainer.save_checkpoint"), "saving", "every_n_train_steps"),
    ],
)
def test_a_frameworks_job_is_found_at_its_setting(frames, task, setting):
    parts = [(stack(2, frames[0], MODULE, LINEAR), 0.01), (stack(2, *frames), 0.03)]
    result = diagnosed(recording(f"arguments = f({setting}=1)\ntrainer.train()", lambda _: parts))
    (finding,) = result.findings
    assert task in finding.kind and finding.location.lineno == 1 and finding.share == pytest.approx(0.75)
    assert result.tasks[task] == pytest.approx(3 * result.tasks["training"])
    assert setting in finding.fix or "dataloader_num_workers" in finding.fix


def test_a_closure_is_not_the_optimizers_time_and_an_optimizer_of_ones_own_is():
    wrapper = "torch.optim.optimizer.Optimizer.profile_hook_step.<locals>.wrapper"
    own = Stack((Frame(Function(FILE, "__main__.Lion.step"), 3), *stack(1, wrapper).frames))
    parts = [(stack(1, wrapper, "torch.optim.adam.Adam.step", 2), 0.03), (own, 0.01)]
    assert diagnosed(recording("", lambda _: parts)).shares["optimizer"] == pytest.approx(0.25)


def test_whose_code_is_whose_can_be_decided_after_the_run():
    vendored = Stack((Frame(Function("/vendor/fast.py", "fast.run"), 7), *stack(1).frames))
    run = recording("", lambda _: [(vendored, 0.1)])
    assert diagnosed(run).lines[0].location.place == "fast.py:7"
    only_work = replace(run, ownership=Ownership(("/work/",), is_complete=True))
    assert diagnosed(only_work).lines[0].location.place == "train.py:1"
