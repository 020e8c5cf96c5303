"""Live GPU runs, from recordings that hold a trace in Kineto's terms, and a test for a real card."""

import pytest
import torch

from labkit.internals.operator_log import TensorSeen
from labkit.recording.data import Operator, Stretch
from labkit.recording.frames import Frame, Stack
from labkit.recording.trace import Trace
from labkit.recording.trace_events import Builder
from tests.diagnosis.recordings import MODULE, diagnosed, inspected, recording, stack

MS = 10**6
SOURCE = "y = model(x)\ntotal += y.item()\nprint(loss)"
MODEL, READING = stack(1, MODULE, "torch.nn.modules.linear.Linear.forward"), stack(2)


class Step:
    """An inspected step, one operator after another. Times are in milliseconds."""

    def __init__(self):
        self.builder, self.log, self.marks, self.host, self.device = Builder(), [], [], 0, 0

    def run(self, at, name, host, call, event, device, waits=False, **fields):
        number, start = len(self.log) + 1, self.host
        begins = max(self.device, start + round(host * MS))
        self.device = begins + round(device * MS)
        self.host = self.device if waits else start + round(host * MS)
        ids = {"External id": number, "correlation": number}
        self.builder.add("cpu_op", f"aten::{name}", 1, 1, start, self.host, {"External id": number})
        self.builder.add("cuda_runtime", call, 1, 1, start + 1, self.host - 1, ids)
        self.builder.add(
            "gpu_memcpy" if "Memcpy" in event else "kernel", event, 0, 7, begins, self.device, ids
        )
        self.log.append(Operator(Stretch(at), name, (self.host - start) / 1e9, start, **fields))
        self.marks.append((self.host, Stretch(at)))
        return self

    def launch(self, host, device):
        return self.run(MODEL, "linear", host, "cudaLaunchKernel", "gemm", device)

    def read(self):
        copy = "Memcpy DtoH (Device -> Pageable)"
        return self.run(READING, "item", 0.01, "cudaMemcpyAsync", copy, 0.002, waits=True)

    def diagnosed(self, step):
        done = inspected(*self.log, trace=Trace(*self.builder.finish()), marks=tuple(self.marks))
        return diagnosed(recording(SOURCE, step, steps=42, inspections=(done,)))


def test_the_wait_for_a_busy_gpu_is_charged_to_its_kernels_and_not_to_item():
    result = Step().launch(1, 99).read().diagnosed(lambda _: [(MODEL, 0.001), (READING, 0.099)])
    assert result.healthy and result.lines[0].location.lineno == 1 and result.lines[0].share > 0.98
    assert result.gpu.kernels == 1 and result.gpu.by_line[0].location.lineno == 1
    assert "gpu" in [lane.kind for lane in result.lanes]


@pytest.mark.parametrize(("printing", "found"), [(0.99, []), (3, ["printing"])])
def test_logging_every_tenth_step_is_a_wait_for_as_long_as_the_kernels_need(printing, found):
    logging = Stack((Frame(stack(3).frames[0].function, 3, span=(3, 0, 3, 11)),))
    result = (
        Step().launch(1, 100).diagnosed(lambda n: [(MODEL, 0.001), *[(logging, printing)] * (n % 10 == 5)])
    )
    assert [finding.kind for finding in result.findings] == found


def test_a_copy_within_the_device_is_no_wait():
    step = (
        Step().launch(1, 1).run(READING, "clone", 5, "cudaMemcpyAsync", "Memcpy DtoD (Device -> Device)", 1)
    )
    result = step.diagnosed(lambda _: [(MODEL, 0.001), (READING, 0.005)])
    assert result.lines[0].location.lineno == 2 and result.gpu.idle["waits"] == 0


@pytest.mark.parametrize(("step_seconds", "found"), [(0.02, True), (0.0021, False)])
def test_launches_are_a_finding_only_if_an_ordinary_step_is_slow_too(step_seconds, found):
    step = Step()
    for _ in range(200):
        step.launch(0.1, 0.01)
    findings = step.diagnosed(lambda _: [(MODEL, step_seconds)]).findings
    assert any("graph" in finding.fix and finding.location.lineno == 1 for finding in findings) == found


def test_a_buffer_that_is_sent_to_the_gpu_again_is_not_taken_for_a_constant():
    step, buffer = Step().launch(1, 1), (TensorSeen(64, (512, 512), torch.float32, 512 * 512),)
    for block in (128, 256):
        upload = "cudaMemcpyAsync", "Memcpy HtoD (Pinned -> Device)"
        step.run(READING, "to", 5, *upload, 5, inputs=buffer, outputs=((block, 2**20),))
    findings = step.diagnosed(lambda _: [(MODEL, 0.001), (READING, 0.01)]).findings
    assert "repeated constant work" not in [finding.kind for finding in findings]


@pytest.mark.gpu
def test_on_a_real_card(run):
    result, _ = run(
        """
        model = nn.Linear(1024, 1024).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(20):
            y = model(torch.randn(64, 1024, device="cuda"))
            total = sum(v.item() for v in y[0, :200].detach())
            y.sum().backward()
            optimizer.step()
        """
    )
    assert result.steps == 20 and result.memory.device.startswith("cuda")
    assert result.memory.by_kind["weights"] >= 4 * 1024 * 1024
    assert result.gpu.kernels > 0 and result.gpu.idle["waits"] > 0 and result.floor_seconds > 0
    assert "v.item()" in result.findings[0].location.text
