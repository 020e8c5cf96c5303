import copy
import linecache
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from labkit.inplace.advising import advise
from labkit.memory import footprint
from labkit.workloads import residual
from tests.inplace.advising.programs import checked_advice, execute, inputs, load


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.f = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        x = self.f(self.norm(x)) + x
        return x + self.f(self.norm(x))


def test_finds_the_residual_edit():
    advice = advise(Block(), torch.randn(2, 4, 8))
    assert [edit.after for edit in advice.edits] == ["self.f(self.norm(x)).add_(x)"] * 2
    assert advice.edits[0].location.text == "x = self.f(self.norm(x)) + x"
    assert advice.sources == {__file__: Path(__file__).read_bytes().decode()}
    assert "+        return self.f(self.norm(x)).add_(x)" in advice.diff
    assert "traced path" in str(advice) and "compare" in str(advice)


def test_saved_bytes_are_what_the_allocator_sees(tmp_path):
    namespace, filename, _ = load(tmp_path, "def f(x, y): return (x @ y + x).tanh() - y")
    advice = advise(namespace["f"], *inputs())
    edited = execute(advice.rewritten[filename], "<edited>")["f"]
    saved = (
        footprint(namespace["f"], *inputs()).allocated_bytes - footprint(edited, *inputs()).allocated_bytes
    )
    assert advice.saved_bytes == saved == 2 * 16 * 8


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.calls, self.log, self.total = 0, {"losses": []}, torch.zeros(())

    def forward(self, x):
        self.calls += 1
        x.mul_(2)
        loss = (nn.functional.dropout(self.norm(self.linear(x))) + self.calls).square().mean()
        self.total += loss
        self.log["losses"].append(loss.item())
        return loss


@pytest.mark.parametrize("whole_step", [False, True])
def test_leaves_everything_as_it_was(whole_step):
    model, x = Stateful(), torch.randn(3, 4)
    model.linear.weight.grad = grad = torch.ones(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    pending = (model.linear.weight**2).sum()

    def step(x):
        loss = model(x)
        loss.backward()
        optimizer.step()
        return loss

    state, original, rng = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    code = Stateful.forward.__code__
    assert len(advise(step if whole_step else model, x).edits) == 1
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(x, original) and torch.equal(torch.get_rng_state(), rng)
    assert model.linear.weight.grad is grad and grad.eq(1).all() and model.linear.bias.grad is None
    assert (model.calls, model.log, model.total.item(), model.total.grad_fn) == (0, {"losses": []}, 0, None)
    assert not optimizer.state and Stateful.forward.__code__ is code
    pending.backward()  # a graph recorded before the call is still valid


def test_restores_what_only_the_run_reveals():
    class Registry:
        norm, count = nn.BatchNorm1d(4), torch.zeros(())

    def f(x):
        Registry.count.add_(1)
        return Registry.norm(x) + 1

    assert len(advise(f, torch.randn(3, 4)).edits) == 1
    assert (
        Registry.count == 0 and Registry.norm.running_mean.eq(0).all() and Registry.norm.weight.grad is None
    )


def test_the_history_of_an_input_is_untouched():
    weight = torch.ones(4, requires_grad=True)
    argument, captured = weight.exp(), weight.sin()
    assert advise(lambda x: (x + captured) * 2, argument).edits
    assert weight.grad is None
    (argument + captured).sum().backward()


def test_a_closure_made_during_a_rehearsal_keeps_the_original_code(tmp_path):
    source = """
    made = []
    def f(x, y):
        made.append(lambda t: t + 1)
        return made[-1](x @ y)
    """
    namespace, _, _ = load(tmp_path, source)
    assert advise(namespace["f"], *inputs()).edits
    zero = torch.zeros(())
    assert all(closure(zero) == 1 for closure in namespace["made"]) and zero == 0


@pytest.mark.parametrize("error", [KeyError("mine"), KeyboardInterrupt()])
def test_an_exception_passes_through(error):
    norm = nn.BatchNorm1d(4)

    def f(x):
        norm(x)
        raise error

    with pytest.raises(type(error)) as caught:
        advise(f, torch.randn(3, 4), training=False)
    assert caught.value is error and torch.is_grad_enabled() and norm.running_mean.eq(0).all()


def test_bad_input():
    with pytest.raises(TypeError, match="not the result"):
        advise(torch.ones(2))
    with pytest.raises(TypeError, match="True or False"):
        advise(torch.relu, torch.ones(2), training="no")
    with pytest.raises(ValueError, match="Call it once"):
        advise(nn.LazyLinear(2), torch.ones(2))


def test_without_source_the_operation_is_still_listed():
    advice = advise(eval("lambda x: x.exp() + 1"), torch.ones(2))
    assert [r.expression for r in advice.refusals] == ["exp", "add"]
    assert "source cannot be read" in advice.notes[0]


def test_a_file_that_changed_since_import_is_not_edited(tmp_path):
    namespace, filename, text = load(tmp_path, "def f(x, y): return x @ y + 1")
    Path(filename).write_text(text.replace("+ 1", "- 1"))
    linecache.checkcache(filename)
    advice = advise(namespace["f"], *inputs())
    assert not advice.edits and "differs from the code that ran" in advice.notes[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("wrap", ["torch.jit.script(inner)", "torch.compile(inner, backend='aot_eager')"])
def test_compiled_regions_are_left_alone(tmp_path, wrap):
    source = f"""
    def inner(t): return t @ t + 1
    region = {wrap}
    def f(x, y): return region(x) + 2, x @ y + 3
    """
    advice = advise(load(tmp_path, source)[0]["f"], *inputs())
    assert [edit.after for edit in advice.edits] == ["(x @ y).add_(3)"]
    assert "compiled or scripted" in advice.notes[0]


@pytest.mark.parametrize("call", ["torch.func.grad(inner)(x)", "torch.vmap(inner)(x)"])
def test_function_transforms_are_refused(tmp_path, call):
    advice = checked_advice(
        tmp_path, f"def inner(t): return (t.cumsum(0) + 1).sum()\ndef f(x, y): return {call}"
    )
    assert [refusal.kind for refusal in advice.refusals] == ["opaque"]


def test_a_call_that_does_not_repeat_gets_no_edit(tmp_path):
    source = "import itertools; calls = itertools.count()\ndef f(x, y): return x @ y + next(calls)"
    assert "from call to call" in checked_advice(tmp_path, source).refusals[0].reason


def test_a_cache_that_fills_on_the_first_call(tmp_path):
    source = "import functools; eye = functools.cache(torch.eye)\ndef f(x, y): return x @ y + eye(4)"
    f = load(tmp_path, source)[0]["f"]
    advice = advise(f, *inputs())
    assert len(advice.edits) == 1 and not advice.refusals


def test_the_course_block_in_its_stage():
    stage, *args = residual.make_stage(16, 32)
    edits = [edit.after for edit in advise(stage, *args).edits]
    assert "block.attn1(block.norm1(x)).add_(x)" in edits and "block.ff(block.norm3(x)).add_(x)" in edits


def test_a_program_that_is_already_broken_is_sent_to_blame(tmp_path):
    advice = checked_advice(tmp_path, "def f(x, y): return (x @ y).softmax(0).add_(1), x @ y + 1")
    assert not advice.edits and "blame" in advice.notes[0]


def test_says_when_training_was_not_exercised(tmp_path):
    advice = checked_advice(tmp_path, "def f(x, y): return (x @ y) * y", lambda: inputs(grad=False))
    assert "requires_grad=True" in advice.notes[0]


def test_stock_modules_have_no_source_of_the_user():
    advice = advise(nn.TransformerEncoderLayer(8, 2, 16), torch.randn(3, 2, 8))
    assert not advice.edits and not advice.refusals and "No out-of-place" in advice.summary


def test_nested_arguments_and_results():
    def f(batch):
        h = batch["x"][0].cumsum(0)
        batch["seen"].append(h)
        return {"a": [h + 1], "b": batch["x"][0].cumsum(0) + 2}

    batch = {"x": [torch.ones(3)], "seen": []}
    advice = advise(f, batch)
    assert len(advice.edits) == 1 and advice.refusals[0].kind == "escapes" and batch["seen"] == []


def test_notebook_cells():
    script = """
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
cell = "import torch\\ndef f(x):\\n    return torch.relu(x @ x) + x\\n"
shell.run_cell(cell, store_history=True).raise_error()
shell.run_cell("import labkit; advice = labkit.advise(f, torch.eye(2), training=False)").raise_error()
advice = shell.user_ns["advice"]
assert list(advice.rewritten.values()) == [cell.replace("torch.relu(x @ x) + x", "(x @ x).relu_().add_(x)")]
assert advice.edits[0].location.place == "cell 1, line 3"
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


def positioned(x, table):
    shifted = table.cumsum(0)[None] + x
    return shifted.cumsum(1) + 1


def flattened(x):
    return x.transpose(0, 1).contiguous() + 1


def test_an_edit_that_depends_on_the_batch_size_is_marked():
    marked, sound = advise(positioned, torch.ones(1, 3), torch.ones(3)).edits
    assert "With a batch of 2" in marked.batch_caution and "too small" in str(marked)
    assert not sound.depends_on_batch_size
    (refusal,) = advise(flattened, torch.ones(4, 3)).refusals  # with one row, `contiguous` makes no copy
    assert "caller's" in refusal.reason and "`contiguous`" in refusal.reason


def test_without_a_batch_among_the_arguments_the_shapes_decide():
    x, table = torch.ones(1, 3), torch.ones(3)
    assert [e.depends_on_batch_size for e in advise(lambda: positioned(x, table)).edits] == [True, False]


def test_an_edit_in_an_installed_library_is_marked(tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    source = "def f(x, y): return x @ y + 1"
    (theirs,), (ours,) = (
        advise(load(where, source)[0]["f"], *inputs()).edits for where in (folder, tmp_path)
    )
    assert theirs.in_library and "installed library" in str(theirs) and not ours.in_library


def two_temporaries(x):
    return x.cumsum(0) + x


def peak_elsewhere(x):
    return x.repeat(8).sum(), x.cumsum(0) + x


def test_says_what_happens_to_the_peak():
    lower, level = (advise(f, torch.ones(2**18)) for f in (two_temporaries, peak_elsewhere))
    assert lower.peak_bytes == (2**21, 2**20) and "peak falls from 2 MiB to 1 MiB" in str(lower)
    assert level.saved_bytes == 2**20 and "peak stays at 8" in str(level)
