import logging

import pytest
import torch
from torch import nn

from labkit import compiled_graph
from labkit.graphs import CannotCompile
from labkit.machine import Feature
from labkit.machine.processes import run_python
from tests.graphs.models import conv_net, is_in_flow_order, lstm, transformer


def affine(x, w):
    return torch.relu(x * w + 1)


def noisy(x):
    print("halfway")
    return x.cos()


def branchy(x):
    y = noisy(x.sin())
    if y.sum() > 0:
        y = y * 2
    return y + 1


def looping(x):
    for _ in range(2):
        x = x + x.max().item()
    return x


def graphs_of(fn, *args, **options):
    return compiled_graph(fn, *args, backend="eager", **options)


def pair(size, **options):
    return torch.randn(size, **options), torch.randn(size, **options)


class Counting:
    def __init__(self):
        self.count = 0

    def __call__(self, module, inputs):
        self.count += 1
        return module.forward


def test_one_graph_with_its_guards():
    result = graphs_of(affine, *pair(3))
    (graph,) = result.graphs
    assert graph.operators == ("mul", "add", "relu")
    assert graph.nodes[2].location.text == "return torch.relu(x * w + 1)"
    assert (result.breaks, result.recompiles, result.kernels) == ((), (), ())
    checks = [guard.text for guard in result.guards if guard.on_arguments]
    assert len(checks) == 2
    assert all("torch.float32" in check and "size=[3]" in check for check in checks)


def test_each_break_once_with_its_reason_and_innermost_line(capfd):
    result = graphs_of(branchy, torch.ones(3))
    assert [found.location.text for found in result.breaks] == ['print("halfway")', "if y.sum() > 0:"]
    assert "print" in result.breaks[0].explanation
    assert "Data-dependent" in result.breaks[1].reason
    assert len(result.graphs) == 4
    assert tuple(capfd.readouterr()) == ("", "")


@pytest.mark.parametrize("fn", [branchy, looping])
def test_the_answer_does_not_depend_on_what_was_compiled_before(fn):
    first = graphs_of(fn, torch.ones(3))
    for size in (3, 4):
        torch.compile(fn, backend="eager")(torch.ones(size))
    second = graphs_of(fn, torch.ones(3))
    assert first.breaks
    assert repr(second) == repr(first)
    assert [graph.nodes for graph in second.graphs] == [graph.nodes for graph in first.graphs]


def test_recompiles_name_the_call_and_the_guard_that_failed():
    result = graphs_of(affine, *pair(3), then=[pair(3), pair(4), pair(5), pair(5, dtype=torch.float64)])
    assert [recompile.call for recompile in result.recompiles] == [2, 4]
    assert "size mismatch" in result.recompiles[0].reason
    assert "dtype mismatch" in result.recompiles[1].reason
    assert [graph.call for graph in result.graphs] == [0, 2, 4]


def test_dynamic_shapes_and_the_recompile_limit():
    later = [pair(size) for size in range(3, 13)]
    assert not graphs_of(affine, *pair(2), then=later, dynamic=True).recompiles
    assert "recompile limit" in graphs_of(affine, *pair(2), then=later, dynamic=False).notes[0]


def test_the_users_compiled_function_keeps_its_cache_and_its_limit():
    def double(x):
        return x * 2

    backend, code = Counting(), double.__code__
    mine = torch.compile(double, backend=backend, dynamic=False)
    mine(torch.ones(2))
    for fn in (double, mine):
        result = graphs_of(fn, torch.ones(2), then=[(torch.ones(n),) for n in range(3, 9)], dynamic=False)
        assert len(result.graphs) == 7
    mine(torch.ones(2))
    assert backend.count == 1
    mine(torch.ones(3))
    assert backend.count == 2
    assert double.__code__ is code


def test_torchs_own_modules_can_be_inspected_any_number_of_times():
    assert all(graphs_of(nn.Linear(size, 2), torch.ones(size)).graphs for size in range(1, 11))


def test_takes_a_module_that_is_already_compiled():
    backend = Counting()
    wrapped, in_place = torch.compile(nn.Tanh(), backend=backend), nn.Tanh()
    in_place.compile(backend=backend)
    for module in (wrapped, in_place):
        assert graphs_of(module, torch.ones(2)).graphs[0].operators == ("tanh",)
    assert backend.count == 0


def test_mutation_touches_neither_arguments_nor_buffers():
    x, y, (model, image) = torch.zeros(3), torch.zeros(4), conv_net()
    graphs_of(lambda t: t.add_(1), x, then=[(y,)])
    graphs_of(model, image, backward=True)
    assert not x.any()
    assert not y.any()
    assert model[1].num_batches_tracked == 0
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_codes_own_error_comes_out_plainly():
    with pytest.raises(RuntimeError, match="^The size of tensor a"):
        graphs_of(affine, torch.ones(2), torch.ones(3))


def test_uncompilable_code_gets_the_reason_and_the_line_and_leaves_nothing_behind():
    def lopsided(x):
        return torch.ops.labkit_tests.twice(x)

    @torch.library.custom_op("labkit_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def logger_state():
        loggers = logging.root.manager.loggerDict.items()
        return {
            name: (logger.level, logger.propagate, list(logger.handlers))
            for name, logger in loggers
            if name.endswith(("__graph_breaks", "__recompiles"))
        }

    graphs_of(affine, *pair(2))
    code, before = lopsided.__code__, logger_state()
    with pytest.raises(CannotCompile, match="fake impl") as caught:
        graphs_of(lopsided, torch.ones(2))
    assert caught.value.location.text == "return torch.ops.labkit_tests.twice(x)"
    assert lopsided.__code__ is code
    assert logger_state() == before


def test_bad_arguments():
    x = torch.ones(2)
    with pytest.raises(TypeError, match=r"then=\[\(x,\), \(y,\)\]"):
        graphs_of(torch.sin, x, then=(x,))
    with pytest.raises(ValueError, match="no backend called 'fast'"):
        compiled_graph(torch.sin, x, backend="fast")
    with pytest.raises(TypeError, match="needs a function"):
        compiled_graph(x)


def test_says_when_nothing_was_captured():
    assert "no tensor operation" in graphs_of(lambda n: n + 1, 1).notes[0]


@pytest.mark.parametrize(("build", "operator"), [(transformer, "layer_norm"), (conv_net, "conv2d")])
def test_real_models(build, operator):
    result = graphs_of(*build())
    assert operator in result.graphs[0].operators
    assert is_in_flow_order(result.graphs[0].nodes)
    assert not result.breaks


def test_an_lstm_is_a_break_at_the_users_line():
    (found,) = graphs_of(*lstm()).breaks
    assert "LSTM" in found.reason
    assert found.location.filename == __file__


@pytest.mark.compiler
def test_kernels_come_back_from_a_warm_cache_too():
    def layer(x, w):
        return torch.sin(x @ w) + 1

    args = torch.ones(4, 4), torch.ones(4, 4, requires_grad=True)
    both = compiled_graph(layer, *args, backward=True)
    assert [kernel.phase for kernel in both.kernels] == ["forward", "backward"]
    assert "cos" in both.kernels[1]
    again = compiled_graph(layer, *args)
    assert again.kernels == both.kernels[:1]
    assert (again.kernels[0].language, again.library_calls) == ("cpp", ("mm",))


def test_without_a_compiler_it_still_shows_graphs_and_breaks(tmp_path):
    code = "import torch, labkit; print(labkit.compiled_graph(lambda x: print(x + 1), torch.ones(3)))"
    env = {"CXX": "/nonexistent", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    printed = run_python(code, env=env, timeout_s=300)
    assert "1 graph, 1 break" in printed
    assert "no working C++ compiler" in printed


def test_a_compiler_that_fails_on_everything_is_a_note(monkeypatch):
    def fail(graph, inputs):
        raise RuntimeError("fatal error: Python.h: No such file or directory")

    broken = Feature("torch.compile", False, "Python.h is missing", "Install the Python headers.")
    monkeypatch.setattr("labkit.internals.dynamo.find_backend", lambda name: fail)
    monkeypatch.setattr("labkit.graphs.compiled.probe_compile", lambda device: broken)
    result = compiled_graph(lambda x: x.sin(), torch.ones(2))
    assert result.graphs[0].operators == ("sin",) and "Install the Python headers" in result.notes[0]


@pytest.mark.gpu
def test_triton_kernels_on_a_gpu():
    result = compiled_graph(affine, *pair(1024, device="cuda"))
    assert result.notes or [kernel.language for kernel in result.kernels] == ["triton"]
    assert result.graphs[0].operators == ("mul", "add", "relu")


def test_a_whole_training_step_can_be_inspected_twice_and_trains_nothing():
    model, x = nn.Linear(2, 1), torch.ones(2)
    optimizer, weight = torch.optim.SGD(model.parameters(), lr=1), model.weight.clone()

    def step():
        model(x).sum().backward()
        optimizer.step()

    first, second = graphs_of(step), graphs_of(step)
    assert repr(first) == repr(second)
    assert {found.location.text for found in first.breaks} == {
        "model(x).sum().backward()",
        "optimizer.step()",
    }
    assert torch.equal(model.weight, weight)
