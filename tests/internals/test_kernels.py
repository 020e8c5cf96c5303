import torch

from labkit.internals import dynamo, kernels, profiler
from labkit.internals.kernels import TensorSpec

CPU = torch.device("cpu")


def test_events_nest_and_carry_shapes_and_allocations(capfd):
    x = torch.ones(2, 3, dtype=torch.int64).T
    with profiler.profiling(detailed=True) as profile, profiler.named_range()("outer"):
        result = x.sum(0, True)
    (outer,) = kernels.event_tree(profile, CPU)
    (event,) = outer.children
    assert (outer.name, event.name, event.kept) == ("outer", "aten::sum", result.nbytes)
    tensors, values = event.arguments()
    assert tensors[0] == [TensorSpec((3, 2), (1, 3), torch.int64)] and values[1:3] == [[0], True]
    spans = kernels.outermost_spans(profile, lambda name: name.startswith("aten::"))
    assert [name for name, _, _ in spans] == ["outer", "aten::sum"]
    assert capfd.readouterr().err == ""


def test_recording_can_pause():
    x, switch = torch.ones(2), kernels.recording_switch()
    with profiler.profiling(detailed=False) as profile:
        switch(False)
        x.sin()
        switch(True)
        x.cos()
    assert [event.name for event in kernels.event_tree(profile, CPU)] == ["aten::cos"]


def test_schemas():
    assert kernels.schema_of("aten::add").pointwise and kernels.schema_of("aten::add").has_kernel
    assert kernels.schema_of("aten::t").view and kernels.schema_of("aten::linear").decomposes
    assert kernels.schema_of("aten::convolution").arguments[3] == "stride"
    assert kernels.schema_of("aten::no_such_operator") == kernels.Schema()


def test_hidden_code_is_not_compiled():
    def hidden(x):
        return x.sin()

    def refuse(graph, inputs):
        raise AssertionError("Dynamo compiled it")

    dynamo.hide_from_dynamo(hidden.__code__)
    assert torch.compile(hidden, backend=refuse)(torch.zeros(1)) == 0


def test_saved_tensor_hooks_allowed():
    assert kernels.saved_tensor_hooks_allowed()
    with torch.autograd.graph.disable_saved_tensors_hooks("not here"):
        assert not kernels.saved_tensor_hooks_allowed()
