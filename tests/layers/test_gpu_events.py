"""Reading a CUDA profile, on made-up events that have the fields of Kineto's."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from labkit.core.frames import Line
from labkit.internals import kernels
from labkit.internals.profiler import MARK
from labkit.layers.interpreter import LineMarker
from labkit.layers.kernel_stats import KernelStats
from labkit.layers.measuring import CALL, fastest_call

GPU = torch.device("cuda", 0)
LINE = Line("model.py", 3)


class Recording:
    """Launches and kernels link to their operator's id. A launch and its kernel share another id."""

    def __init__(self):
        self.raw, self.ids, self.launch_ids = [], itertools.count(1), itertools.count(1)

    def event(self, name, start, length, id, linked=0, device="CPU", thread=1, annotation=False):
        fields = {
            "name": name,
            "start_ns": start,
            "duration_ns": length,
            "start_thread_id": thread,
            "correlation_id": id,
            "linked_correlation_id": linked,
            "is_user_annotation": annotation,
            "device_type": SimpleNamespace(name=device),
            "concrete_inputs": [],
        }
        self.raw.append(SimpleNamespace(**{key: lambda value=value: value for key, value in fields.items()}))
        return id

    def range(self, name, start, length, **more):
        return self.event(name, start, length, next(self.ids), **more)

    def launch(self, owner, start, nanoseconds):
        """With `nanoseconds` None, the profiler has dropped the kernel."""
        id = self.event("cudaLaunchKernel", start, 2, next(self.launch_ids), owner)
        if nanoseconds is not None:
            self.event("ampere_sgemm_128x64_nn", start + 5, nanoseconds, id, owner, "CUDA")

    def product(self, start, nanoseconds, **more):
        self.launch(self.range("aten::mm", start, 10, **more), start + 1, nanoseconds)

    def stats(self, marker=None):
        matrices = [
            SimpleNamespace(sizes=[64, 64], strides=[64, 1], dtype=torch.float32, impl_ptr=n) for n in (1, 2)
        ]
        node = {
            "tag": torch._C._profiler._EventType.TorchOp,
            "children": [],
            "extra_fields": SimpleNamespace(inputs=matrices),
        }
        tree = [SimpleNamespace(correlation_id=raw.correlation_id(), **node) for raw in self.raw]
        results = SimpleNamespace(events=lambda: self.raw, experimental_event_tree=lambda: tree)
        profile = SimpleNamespace(kineto_results=results)
        stats = KernelStats(GPU, input_bytes=0)
        stats.add_call(fastest_call(kernels.event_tree(profile, GPU)), marker or LineMarker(100))
        return stats


@pytest.fixture
def recording():
    return Recording()


def seconds_by_name(stats):
    return {kernel.name: round(kernel.seconds * 1e9) for kernel in stats.kernels()}


def test_an_operator_has_its_kernels_time_also_on_the_backward_thread(recording):
    call = recording.range(CALL, 0, 1000)
    recording.event(CALL, 0, 900, call, device="CUDA", annotation=True)
    recording.product(10, 300)
    recording.range("autograd::engine::evaluate_function: MmBackward0", 90, 100, thread=2)
    recording.product(100, 400, thread=2)
    stats = recording.stats()
    (kernel,) = stats.kernels()
    assert (kernel.library, kernel.calls, kernel.flops) == ("cuBLAS", 2, 4 * 64**3)
    assert seconds_by_name(stats) == {"mm": 700} and stats.ran_backward and not stats.lost_kernels


def test_a_call_with_all_of_its_kernels_is_preferred_to_a_quicker_one_without(recording):
    recording.range(CALL, 0, 100)
    recording.product(10, None)
    assert recording.stats().lost_kernels == 1
    recording.range(CALL, 1000, 500)
    recording.product(1010, 300)
    assert not recording.stats().lost_kernels and seconds_by_name(recording.stats()) == {"mm": 300}


def test_a_sampled_loop_counts_once(recording):
    call, marker = recording.range(CALL, 0, 10_000), LineMarker(most_visits=2)
    marker.visits[LINE], marker.lines[MARK + "line"] = 10, LINE
    recording.range(MARK + "line", 1, 1)
    for visit in range(10):
        if visit < 2:
            recording.product(100 * visit + 10, 50)
        else:  # no operator is recorded, so the kernel belongs to the range around it
            recording.launch(call, 100 * visit + 10, 51)
    assert seconds_by_name(recording.stats(marker)) == {"mm": 500}


def test_a_kernel_that_no_operator_launched_is_kept(recording):
    recording.launch(recording.range(CALL, 0, 1000), 50, 200)
    recording.product(100, 300)
    assert seconds_by_name(recording.stats()) == {"mm": 300, "kernels outside operators": 200}
