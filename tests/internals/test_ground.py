"""The private names that several instruments share."""

import runpy

import pytest
import torch

from labkit.internals import compiler, dispatch, profiler, tensors
from labkit.internals.base import Unavailable, private


def test_a_moved_name_is_explained():
    with pytest.raises(Unavailable, match="Telepathy does not work on torch"), private("Telepathy"):
        torch._no_such_name()


def test_without_dispatch_modes_only_tracing_fails(monkeypatch):
    monkeypatch.delattr("torch.utils._python_dispatch.TorchDispatchMode")
    mode = runpy.run_path(dispatch.__file__)["DispatchMode"]
    with pytest.raises(Unavailable, match="Tracing operators"):
        mode()


def test_tensor_attributes():
    x = torch.zeros(4)
    view = x[1:].add_(1)
    assert tensors.version(x) == 1 and tensors.base(view) is x
    assert tensors.storage_key(view) == tensors.storage_key(x) != tensors.storage_key(x.clone())


def test_declared_writes_are_found():
    seen = []

    class Watch(dispatch.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append((dispatch.op_name(op), list(map(id, dispatch.written_tensors(op, args, kwargs)))))
            return op(*args, **(kwargs or {}))

    x, out = torch.ones(2), torch.ones(2)
    with Watch():
        torch.neg(x)
        torch.neg(x, out=out)
        torch._foreach_neg_([x, out])
    assert seen == [("aten.neg", []), ("aten.neg", [id(out)]), ("aten._foreach_neg_", [id(x), id(out)])]


def test_allocator_events():
    with profiler.profiling(detailed=True) as profile, profiler.named_range()(profiler.MARK + "mine"):
        kept = torch.zeros(4)
    mark, event = profiler.allocator_events(profile)
    assert mark.name == "mine" and event.pointer == kept.data_ptr()
    assert (event.nbytes, event.operator, event.device.type) == (16, "aten::zeros", "cpu")
    assert not profiler.profiler_is_running()


@pytest.mark.compiler
def test_the_toolchain():
    assert compiler.has_cpp_compiler()
    assert all(issubclass(kind, Exception) for kind in compiler.toolchain_errors())
