"""A CUDA recording, from made-up events that have the fields of Kineto's, and a test for a real card."""

from types import SimpleNamespace

import pytest
import torch

from labkit.core.frames import Line
from labkit.diagnosis.costs import share_out
from labkit.diagnosis.evidence import Evidence, Use
from labkit.diagnosis.findings import find
from labkit.diagnosis.findings.case import Case
from labkit.internals.operator_log import outermost_operators
from labkit.recording.inspection import Stretch
from labkit.recording.seconds import Seconds
from labkit.recording.stacks import Place

TAGS = torch._C._profiler._EventType


def node(name, start, length, id=0, children=(), tag=TAGS.TorchOp):
    return SimpleNamespace(
        name=name,
        start_time_ns=start,
        duration_time_ns=length,
        correlation_id=id,
        children=list(children),
        tag=tag,
    )


def raw(name, length, linked, device="CPU", annotation=False):
    fields = {
        "name": name,
        "duration_ns": length,
        "linked_correlation_id": linked,
        "is_user_annotation": annotation,
    }
    fields["device_type"] = SimpleNamespace(name=device)
    return SimpleNamespace(**{key: lambda value=value: value for key, value in fields.items()})


def test_kernels_and_waits_go_to_the_outermost_operator():
    tree = [
        node(
            "aten::linear",
            0,
            30,
            1,
            [node("aten::addmm", 5, 20, 2, [node("cudaLaunchKernel", 6, 3, 4, tag=TAGS.Kineto)])],
        ),
        node("aten::item", 40, 900, 3, [node("aten::_local_scalar_dense", 41, 890, 4)]),
        node("cudaDeviceSynchronize", 1000, 70, tag=TAGS.Kineto),
    ]
    events = [
        *(
            raw("cudaLaunchKernel", 3, 2),
            raw("ampere_sgemm", 800, 2, "CUDA"),
            raw("a range", 5000, 1, "CUDA", True),
        ),
        *(
            raw("cudaMemcpyAsync", 850, 4),
            raw("Memcpy DtoH", 2, 4, "CUDA"),
            raw("cudaStreamSynchronize", 10, 4),
        ),
    ]
    results = SimpleNamespace(experimental_event_tree=lambda: tree, events=lambda: events)
    found = outermost_operators(SimpleNamespace(kineto_results=results), on_gpu=True)
    times = [(op.name, round(op.device_seconds * 1e9), round(op.waited_seconds * 1e9)) for op in found]
    assert times == [("linear", 800, 0), ("item", 2, 860), ("synchronize", 0, 70)]


def diagnosed(uses, seconds):
    evidence, sampled = Evidence(), Seconds()
    for number, ((name, use), spent) in enumerate(zip(uses.items(), seconds, strict=True), 1):
        stretch = Stretch(Place((Line("train.py", number),), "forward" if name == "linear" else "other"))
        evidence.uses[stretch][name], evidence.steps[stretch] = use, 1
        evidence.profiled_seconds[stretch] = sampled[stretch.place, ""] = spent
    costs = share_out(sampled, Seconds(), evidence, True, True)
    return costs, find(Case(costs, [], True, True, True, sum(seconds)), ())


def test_the_wait_for_a_busy_gpu_is_charged_to_its_kernels_and_not_to_item():
    uses = {"linear": Use(1, 0.1, device_seconds=0.95), "item": Use(1, 0.9, waited_seconds=0.89, waits=1)}
    costs, findings = diagnosed(uses, [0.1, 0.9])
    assert {c.operator: c.seconds for c in costs if c.operator} == pytest.approx(
        {"linear": 0.99, "item": 0.01}
    )
    assert findings == ()


@pytest.mark.parametrize(
    ("name", "kind"), [("item", "waiting for the GPU"), ("to", "copies to or from the GPU")]
)
def test_many_waits_for_an_idle_gpu_are_a_finding(name, kind):
    uses = {"linear": Use(1, 0.5, device_seconds=0.4), name: Use(50, 0.5, waited_seconds=0.3, waits=50)}
    (finding,) = diagnosed(uses, [0.5, 0.5])[1]
    assert (finding.kind, finding.location.lineno, finding.share) == (kind, 2, pytest.approx(0.6))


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
    assert any(finding.kind == "waiting for the GPU" for finding in result.findings)
