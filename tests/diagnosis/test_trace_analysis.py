"""The analysis of a trace is a pure function, so these tests write the trace and need no clock."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from labkit import diagnose
from labkit.core.frames import Location
from labkit.diagnosis.gpu import gpu_findings, gpu_of
from labkit.diagnosis.gpu.account import Account
from labkit.diagnosis.lanes import MOST_BARS, MOST_LANES, Bar, Lane, few_steps
from labkit.diagnosis.traces.reporting import report
from tests.diagnosis.written import LOADER, Written, loading


def run_of(written):
    return report(Account(written.trace()), "trace.json")


@pytest.mark.parametrize(
    ("fetches", "workers", "advice"),
    [
        ([9000] * 4, "SingleProcess", "Add workers"),
        ([9000] * 4, "MultiProcessing", "Raise `num_workers`"),
        ([90_000, 50, 50, 50], "MultiProcessing", "persistent_workers=True"),
        ([9000], "SingleProcess", "Add workers"),  # before the only kernel, so `busy` is 100%
    ],
)
def test_the_advice_for_a_loader_fits_its_workers(fetches, workers, advice):
    trace = loading(fetches, workers).trace()
    (finding,) = gpu_findings(trace)
    assert finding.kind == "slow data loading" and advice in finding.fix
    assert gpu_of(trace).idle["loader"] == pytest.approx(sum(fetches[1:]) / 1e6)
    assert not gpu_of(trace).is_bound


def test_a_loader_without_workers_is_left_alone_if_the_gpu_has_work_meanwhile():
    written = Written()
    for step in range(4):
        written.range(LOADER.format("SingleProcess"), 10_000 * step + 20, 9000)
        written.operator("aten::mm", 10_000 * step, 10_000 * step + 10, 10_000)
    run = run_of(written)
    assert run.healthy and run.shares["data"] > 0.8
    assert run.summary.startswith("No known cause. The run is GPU-bound") and "aten::mm (100%)" in run.summary


def with_copies(call, copy, operator="aten::to"):
    """After each long kernel the host stays in a copy, and then launches short kernels slowly."""
    written = Written()
    for start in range(0, 12_000, 4000):
        written.operator("aten::mm", start, start + 10, 2000)
        written.span("cpu_op", operator, start + 20, 2000)
        written.queue(call, start + 22, 1995, "gpu_memcpy", f"Memcpy {copy}", start + 2010, 2)
        for later in range(start + 2100, start + 4000, 100):
            written.operator("aten::add", later, later + 10, 5)
    return written.trace()


@pytest.mark.parametrize(
    ("call", "copy", "operator", "advice"),
    [
        ("cudaMemcpyAsync", "DtoH (Device -> Pageable)", "aten::item", ".item()"),
        ("cudaMemcpyAsync", "DtoH (Device -> Pageable)", "aten::nonzero", "shape fixed"),
        ("cudaMemcpyAsync", "HtoD (Pageable -> Device)", "aten::to", "pin_memory=True"),
        ("hipMemcpyWithStream", "DtoH (Device -> Host)", "aten::to", "fetch them less often"),
    ],
)
def test_a_wait_gets_the_gaps_after_it_and_names_its_operator(call, copy, operator, advice):
    (finding,) = gpu_findings(with_copies(call, copy, operator))
    assert (finding.kind, finding.call) == ("waiting for the GPU", operator)
    assert advice in finding.fix and call in finding.evidence


@pytest.mark.parametrize("copy", ["DtoD (Device -> Device)", "HtoD (Pinned -> Device)"])
def test_a_copy_within_the_device_or_from_pinned_memory_is_no_wait(copy):
    assert gpu_of(with_copies("cudaMemcpyAsync", copy)).idle["waits"] == 0


def test_a_wait_is_no_finding_while_the_gpu_stays_busy():
    written = Written()
    for start in range(0, 200_000, 50_000):
        written.operator("aten::mm", start, start + 10, 49_900)
        written.span("cuda_runtime", "cudaDeviceSynchronize", start + 20, 49_900)
    assert gpu_findings(written.trace()) == () and gpu_of(written.trace()).is_bound


@pytest.mark.parametrize(
    ("call", "around", "kind", "advice"),
    [
        ("cudaLaunchKernel", "forward", "launch-bound", "CUDA graphs"),
        ("urEnqueueKernelLaunch", "forward", "launch-bound", "Fuse the kernels"),
        ("cudaLaunchKernel", "Optimizer.step#Adam.step", "optimizer loop", "fused=True"),
    ],
)
def test_short_kernels_with_gaps_are_the_fault_of_launches(call, around, kind, advice):
    written = Written()
    written.range(around, 0, 1000)
    for start in range(0, 1000, 20):
        written.operator("aten::add", start, start + 10, 2, call=call)
    (finding,) = gpu_findings(written.trace())
    assert finding.kind == kind and advice in finding.fix


def test_a_long_call_on_the_host_is_named_and_is_no_launch():
    written = Written()
    for start in range(0, 120_000, 10_000):
        written.operator("aten::mm", start, start + 10, 1000)
        written.span("python_function", "train.py(7): plot", start + 20, 9900)
    (finding,) = gpu_findings(written.trace())
    assert (finding.kind, finding.place) == ("work on the host", "train.py:7") and "plot" in finding.fix


def with_backward():
    written = Written()
    for number, start in ((1, 0), (2, 100)):
        written.span("python_function", f"model.py({number}): forward", start, 50)
        written.span("python_function", "torch/nn/functional.py(9): linear", start + 1, 40)
        written.operator("aten::linear", start + 5, start + 20, 10, **{"Sequence number": number})
    node = {"Sequence number": 1, "Fwd thread id": 1}
    written.span("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 200, 30, 2, **node)
    written.operator("aten::mm", 205, 220, 70, thread=2)
    return written


def test_a_backward_kernel_goes_to_its_forward_line():
    rows = gpu_of(with_backward().trace()).by_line
    assert [(row.location.place, row.name, row.calls) for row in rows] == [
        ("model.py:1", "aten::mm", 2),
        ("model.py:2", "aten::linear", 1),
    ]


def test_the_caller_can_say_which_line_ran_at_a_time():
    rows = gpu_of(with_backward().trace(), lambda time: Location("live.py", time // 100_000, "")).by_line
    assert [(row.location.place, row.calls) for row in rows] == [("live.py:0", 2), ("live.py:1", 1)]


def test_a_runtime_call_under_another_thread_number_finds_its_operator():
    written = Written()
    written.span("cpu_op", "aten::mm", 0, 10, **{"External id": 5})
    written.span("cuda_runtime", "cudaLaunchKernel", 2, 5, -99, correlation=1, **{"External id": 5})
    written.span("kernel", "gemm", 12, 5, 7, correlation=1)
    assert gpu_of(written.trace()).by_operator[0].name == "aten::mm"


def test_a_closure_is_not_the_optimizers_time():
    written = Written()
    written.range("Optimizer.step#LBFGS.step", 0, 1000)
    written.span("cpu_op", "aten::mm", 0, 300)
    written.span("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 300, 600)
    run = run_of(written)
    assert run.gpu is None and gpu_findings(written.trace()) == () and run.steps == 1
    assert run.shares == pytest.approx(
        {"data": 0, "forward": 0.3, "backward": 0.6, "optimizer": 0.1, "other": 0}
    )
    assert (
        run.summary == "No known cause. The time goes to backward (60%), forward (30%) and optimizer (10%)."
    )


def test_a_main_thread_that_rests_during_backward_is_not_outside_operators():
    written = Written()
    written.span("cpu_op", "aten::mm", 0, 1000)
    written.span("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 1000, 9000, 2)
    assert run_of(written).healthy


def test_the_straggler_is_the_rank_that_spends_least_in_collectives(tmp_path):
    for rank in range(3):
        written, late, clock = Written(rank), 6000 * (rank == 1), 10**9 * rank
        for step in range(3):
            start = clock + 10_000 * step
            written.range(f"ProfilerStep#{step}", start, 10_000)
            written.range(LOADER.format("SingleProcess"), start, late + 10)
            written.operator("aten::mm", start + late + 10, start + late + 20, 3000)
            begins = start + late + 3020
            written.operator("c10d::allreduce_", start + late + 30, begins, 6900 - late, kernel="ncclKernel")
        written.save(tmp_path / f"worker{2 - rank}.pt.trace.json")
    run = diagnose(tmp_path)
    assert [(r.rank, r.came_last) for r in run.ranks] == [(0, 0), (1, 3), (2, 0)]
    assert run.straggler.rank == 1 and run.straggler.delayed_seconds == pytest.approx(0.018)
    assert [f.kind for f in run.findings] == ["straggler", "slow data loading"]
    assert "waiting for data" in run.findings[0].evidence


def test_one_rank_twice_is_refused(tmp_path):
    written = loading([10])
    written.rank = 0
    with pytest.raises(ValueError, match="both of rank 0"):
        diagnose(written.save(tmp_path / "a.json"), written.save(tmp_path / "b.json"))


HOST = [
    ("user_annotation", LOADER.format("SingleProcess")),
    ("user_annotation", "Optimizer.step#SGD.step"),
    ("user_annotation", "gloo:all_reduce"),
    ("user_annotation", "ProfilerStep#1"),
    ("user_annotation", "ProfilerStep#2"),
    ("cuda_runtime", "cudaStreamSynchronize"),
    ("cpu_op", "aten::item"),
    ("cpu_op", "autograd::engine::evaluate_function: MmBackward0"),
    ("python_function", "train.py(3): step"),
]
DEVICE = [("kernel", "gemm"), ("kernel", "ncclKernel"), ("gpu_memcpy", "Memcpy HtoD (Pageable -> Device)")]
TIMES, THREADS = st.integers(0, 60).map(lambda time: 100 * time), st.integers(1, 2)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(HOST), TIMES, TIMES, THREADS), max_size=10),
    st.lists(st.tuples(st.sampled_from(DEVICE), TIMES, TIMES, st.integers(0, 900), THREADS), max_size=12),
)
def test_busy_and_idle_by_cause_are_the_whole_span(spans, launches):
    written, busy = Written(), set()
    for (category, name), start, length, thread in spans:
        written.span(category, name, start, length, thread)
    for (category, name), launched, begins, takes, thread in launches:
        written.queue("cudaLaunchKernel", launched, 5, category, name, begins, takes, thread)
        busy |= set(range(begins, begins + takes))
    run = run_of(written)
    assert str(run) and sum(finding.share for finding in run.findings) <= 1 + 1e-9
    assert all(
        a.end <= b.start + 1e-8 for lane in run.lanes for a, b in zip(lane.bars, lane.bars[1:], strict=False)
    )
    if gpu := run.gpu:
        assert gpu.busy * gpu.seconds == pytest.approx(len(busy) / 1e6)
        assert len(busy) / 1e6 + sum(gpu.idle.values()) == pytest.approx(gpu.seconds)
        assert min(gpu.idle.values()) >= 0


def test_a_long_run_is_cut_to_a_few_steps_of_bounded_size():
    steps = Lane("steps", "steps", tuple(Bar(n, 1, f"step {n}", "step") for n in range(9)))
    workers = [Lane(f"worker {n}", "worker", (Bar(0, 9, "x" * 999, "data"),)) for n in range(30)]
    gpu = Lane("GPU", "gpu", tuple(Bar(n / 1000, 0.00025, "gemm", "kernel") for n in range(9000)))
    lanes = few_steps([steps, *workers, gpu])
    assert [(bar.start, bar.label) for bar in lanes[0].bars] == [(0, "step 3"), (1, "step 4"), (2, "step 5")]
    assert len(lanes) == MOST_LANES and len(lanes[1].bars[0].label) < 100
    assert lanes[-1].name == "GPU" and len(lanes[-1].bars) <= MOST_BARS
    assert sum(bar.seconds for bar in lanes[-1].bars) == pytest.approx(0.75, rel=0.01)
