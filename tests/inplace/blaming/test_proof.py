"""A patch is offered only if the patched step was run, and "clean" is said only of what was watched."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from labkit import blame
from labkit.internals import nodes
from tests.inplace.blaming.test_patches import HEADER, defined
from tests.witness import Witness

NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop, self.act = nn.Linear(3, 3), nn.Dropout(0.3), nn.ReLU(inplace=True)

    def forward(self, x):
        a, b, c, kept = self.layer(x), self.layer(x).tanh(), x.sin(), []
"""
X = torch.linspace(-1, 1.3, 9, dtype=torch.float64).view(3, 3)


def net_of(path, source):
    torch.manual_seed(0)
    return defined(path, source)["Net"]().double()


def output(net, training, x=X):
    torch.manual_seed(1)
    return net.train(training)(x.clone())


def checked_report(folder, lines):
    """Blames the program, and holds its patch to the three promises with torch's own `gradcheck`."""
    source = HEADER + NET + "".join(f"        {line}\n" for line in lines)
    net = net_of(folder / "net.py", source)
    report = blame(lambda: net(X.clone().requires_grad_().clone()).cos().sum().backward())
    assert net.act.inplace and len({finding.diff for finding in report.findings}) <= 1
    for text in report.findings[0].patch.values() if report.findings else ():
        patched = net_of(folder / "patched.py", text)
        for training in (True, False):
            with torch.no_grad():
                assert torch.equal(output(patched, training), output(net, training))
        assert torch.autograd.gradcheck(
            lambda x, net=patched: output(net, True, x), X.clone().requires_grad_()
        )
        assert "was run" in str(report)
    return report


CASES = {
    "a shared layer": (["c = self.layer(self.act(a)) + a", "return self.act(b) + c"], True),
    "a layer with one use": (["return self.act(b)"], True),
    "an alias in the last of many turns": (
        ["for turn in range(40):", "    b = a.sigmoid()", "    kept = [b] * (turn == 39)", "    b *= 2",
         "    c = c + b", "return c + kept[0]"],
        True,
    ),
    "rows in a loop": (["for i in range(3):", "    a[i] = a[i] / a[i].norm()", "return a"], True),
    "two findings": (["b += 1", "c = a.exp()", "c += 1", "return b * c"], True),
    "an alias in eval mode only": (["c = self.drop(a)", "d = c.sin()", "c += 1", "return a + c + d"], True),
    "a column through .data": (["b.data[:, 0] = 0", "return b @ a"], False),
}  # fmt: skip


@pytest.mark.parametrize(("lines", "has_a_cure"), CASES.values(), ids=CASES)
def test_a_patch_keeps_its_promises(lines, has_a_cure, tmp_path):
    report = checked_report(tmp_path, lines)
    assert report.findings and (not has_a_cure or report.findings[0].patch)


STATEMENTS = [
    *("{0} = self.layer({1})", "{0} = {1}.sigmoid()", "{0} = {1} * {2}", "kept.append({0})"),
    *("{0} = self.act({1})", "{0} = self.layer(self.act({1})) + {2}"),  # a shared layer
    *(
        "{0} = self.drop({1})",
        "{0} = {1} if self.training else {2}",
        "{0} = F.dropout({1}, 0.2, self.training)",
    ),
    *("{0}.data.mul_(2)", "{0}.data[0] = 0.5"),
    *("{0} = {1}.contiguous()", "{0} = {1}.double()", "{0} = {1}.t().reshape(3, 3)"),  # may return the input
    *("{0} += {1}.sin()", "{0}.mul_(0.5)", "{0}[1] *= 2", "{0} += 1"),
]
statements = st.builds(str.format, st.sampled_from(STATEMENTS), *[st.sampled_from("abc")] * 3)


def test_random_programs_get_a_true_patch_or_none(tmp_path_factory):
    outcomes = []

    @settings(max_examples=80)
    @given(st.lists(statements, min_size=3, max_size=7))
    def holds(lines):
        folder = tmp_path_factory.mktemp("random")
        report = checked_report(folder, [*lines, "return a + b * c + sum(kept)"])
        outcomes.append("patched" if report.findings and report.findings[0].patch else report.status)
        if report.status == "clean":
            net = net_of(folder / "net.py", (folder / "net.py").read_text())
            assert torch.autograd.gradcheck(lambda x: output(net, True, x), X.clone().requires_grad_())

    holds()
    assert min(outcomes.count("patched"), outcomes.count("clean")) > 10


def test_a_write_that_autograd_never_hears_of_is_not_clean():
    w = torch.ones(3, requires_grad=True)

    def step():
        gate = w.sigmoid().clone()
        gate.data *= 2
        gate.sum().backward()

    (finding,) = blame(step).findings
    assert finding.kind == "silent" and "gate.data *= 2" in finding.write.text and not finding.patch


def test_a_hook_of_a_node_that_writes_to_a_shared_gradient():
    def hook(grad_inputs, grad_outputs):
        grad_outputs[0].neg_()

    def step(w):
        a, b = w * 2, w * 3
        b.grad_fn.register_hook(hook)
        ((a + b) * torch.arange(3)).sum().backward()

    (finding,) = blame(step, torch.ones(3, requires_grad=True)).findings
    assert "neg_()" in finding.write.text


def test_a_function_whose_two_gradients_are_one_tensor():
    class Fork(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w):
            return w + 1, w * 5

        @staticmethod
        def backward(ctx, first, second):
            return second.mul_(5) + first

    def step(w):
        (torch.add(*Fork.apply(w)) * torch.arange(3)).sum().backward()

    (finding,) = blame(step, torch.ones(3, requires_grad=True)).findings
    assert "mul_(5)" in finding.write.text


def test_a_cache_that_was_filled_in_inference_mode():
    with torch.inference_mode():
        table = torch.ones(2)
    (finding,) = blame(lambda w: (w * table).sum().backward(), torch.ones(2, requires_grad=True)).findings
    assert finding.kind == "inference" and "no_grad" in finding.fix


def test_a_forward_pass_that_was_not_watched_is_not_called_clean():
    loss = torch.ones(2, requires_grad=True).exp().sum()
    assert blame(loss.backward).status == "unchecked"


def test_a_clean_step_runs_once_and_a_broken_one_counts_once(tmp_path):
    source = (
        f"{HEADER}def step(w, seen, add):\n    seen.note(1)\n    a = w.exp()\n    if add:\n        a += 1\n"
    )
    step = defined(tmp_path / "mine.py", source + "    a.sum().backward()\n")["step"]
    report = blame(step, torch.zeros(2, requires_grad=True), seen := Witness(), False)
    assert (len(seen.notes), report.proof_runs) == (1, 0)
    report = blame(step, w := torch.zeros(2, requires_grad=True), seen, True)
    assert report.proof_runs and report.findings[0].patch and w.grad.tolist() == [1, 1]


@pytest.mark.parametrize("is_an_argument", [True, False])
@pytest.mark.parametrize("has_a_history", [True, False])
def test_a_step_that_overwrites_its_input_gets_a_patch(has_a_history, is_an_argument, tmp_path):
    source = f"{HEADER}def step(x, layer):\n    x += layer(x)\n    x += layer(x)\n    x.sum().backward()\n"
    step, layer = defined(tmp_path / "mine.py", source)["step"], torch.nn.Linear(3, 3)
    x = torch.ones(3, requires_grad=has_a_history).clone()
    report = blame(step, x, layer) if is_an_argument else blame(lambda: step(x, layer))
    assert len(report.findings) == 2 and report.findings[0].diff.count("layer(x.clone())") == 2
    assert x._version == 2 and len(list(nodes.nodes_behind([x.grad_fn]))) < 20
