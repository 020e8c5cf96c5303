"""Every patch is applied and run, and its gradients are held against an out-of-place reference."""

import importlib
import linecache
import textwrap
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd.graph import saved_tensors_hooks

from labkit import blame
from labkit.inplace.blaming.liveness import still_read
from labkit.internals import autograd, nodes
from labkit.internals.dynamo import is_being_traced
from tests.inplace.blaming.test_cases import NAMES

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

BY_INTENT = {"gan_step", "gan_step_fused", "rnn_hidden_retain_graph", "forward_hook_ablation"}
HEADER = "import numpy as np\nimport torch\nimport torch.nn.functional as F\nfrom torch import nn\n\n"


def defined(path, source):
    path.write_bytes(source.encode())
    linecache.checkcache(str(path))
    namespace = {"__name__": path.stem, "__file__": str(path)}
    exec(compile(source, str(path), "exec"), namespace)
    return namespace


def gradients_of(run):
    """The losses, and the gradient that each of their leaves has after each backward pass."""
    found = []

    @contextmanager
    def record(losses):
        outermost = autograd.backward_id() < 0 and not is_being_traced()
        yield
        if outermost:
            found.append([losses[0].item(), *(leaf.grad.clone() for leaf in nodes.leaves_behind(losses))])

    torch.manual_seed(0)
    with autograd.around_backward(record):
        run()
    assert found and all(len(step) > 1 for step in found)
    return found


def out_of_place(run):
    """Autograd keeps a copy of whatever it saves, so no later write can reach it."""
    with saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        return gradients_of(run)


def assert_cures(finding, reference, tmp_path):
    (source,) = finding.patch.values()
    cured = defined(tmp_path / "cured.py", source)["run"]
    torch.testing.assert_close(gradients_of(cured), reference)
    assert blame(cured).status == "clean"


@pytest.mark.parametrize("name", NAMES)
def test_the_corpus(name, tmp_path):
    case = importlib.import_module(f"tests.inplace.cases.{name}")
    for finding in blame(case.run).findings:
        assert bool(finding.patch) == (name not in BY_INTENT), finding
        if finding.patch:
            assert list(finding.patch) == [case.__file__] and finding.diff.splitlines()[3] in str(finding)
            reference = gradients_of(case.fixed) if hasattr(case, "fixed") else out_of_place(case.run)
            assert_cures(finding, reference, tmp_path)


def test_most_of_the_corpus_gets_a_patch():
    broken = [n for n in NAMES if importlib.import_module(f"tests.inplace.cases.{n}").KIND != "clean"]
    assert 1 - len(BY_INTENT) / len(broken) >= 0.7


def program(body, before=""):
    lines = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    start = "def run():\n    w = torch.randn(4, 4, requires_grad=True)\n"
    return f"{HEADER}{textwrap.dedent(before)}\n{start}{lines}\n"


BLOCK = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.other = nn.Sigmoid(), nn.ReLU(inplace=True)
        self.act = nn.ReLU(True)

    def forward(self, x):
        return self.act(self.gate(x))
"""
HALVE = "def halve(x):\n    x.mul_(0.5)\n    return x\n"
PROGRAMS = {
    "a slice": ("a = w.softmax(-1)\na[:, 0] *= 0.5\na.square().sum().backward()", "", "a = a.clone()"),
    "a slice from itself": (
        "a = w + 1\na[:, 0] = a[:, 0] * a[:, 1]\na.square().sum().backward()",
        "",
        "a[:, 0].clone() * a[:, 1].clone()",
    ),
    "brackets": ("a = w.exp()\na *= w + 1  # größer\na.sum().backward()", "", "a = a * (w + 1)  # größer"),
    "several lines": ("a = w.exp()\na -= (\n    w - 1\n)\na.square().sum().backward()", "", "a = a - ("),
    "another name reads it": (
        "a = w.exp()\nb = a\na += 1\n(a * b).sum().backward()",
        "",
        "a = w.exp().clone()",
    ),
    "a list reads it": (
        "a = w + 1\nkept = [a]\nb = a.sin()\na += 1\n(b * kept[0]).sum().backward()",
        "",
        "a.clone().sin()",
    ),
    "its base reads it": (
        "a = w + 1\nb = a.sin()\nrow = a[0]\nrow += 1\n(a * b).sum().backward()",
        "",
        "a.clone().sin()",
    ),
    "the caller reads it": (
        "a = w + 1\nb = a.sin()\nhalve(a)\n(a * b).sum().backward()",
        HALVE,
        "a.clone().sin()",
    ),
    "the caller is half way": (
        "a = w + 1\nb = a.sin()\n((a + halve(a)) * b).sum().backward()",
        HALVE,
        "a.clone().sin()",
    ),
    "another caller needs the effect": (
        "c = torch.ones(4)\nhalve(c)\na = w + 1\nb = a.sin()\n(halve(a) * b * c).sum().backward()",
        HALVE,
        "a.clone().sin()",
    ),
    "the next turn reads it": (
        "a, loss = w + 1, 0\nfor _ in range(2):\n    loss = loss + a.sin().sum()\n    b = a\n    b += 1\n"
        "loss.backward()",
        "",
        "a.clone().sin()",
    ),
    "under no_grad": (
        "a = w.exp()\nwith torch.no_grad():\n    a *= 2\na.square().sum().backward()",
        "",
        None,  # a clone would end the error, and leave the doubling out of the gradient
    ),
    "a wider dtype": (
        "a = w.exp()\na += w.double()\n(a @ w).sum().backward()",
        "",
        "a = a.clone()",
    ),
    "a chain": ("w.sigmoid().mul_(2).square().sum().backward()", "", "w.sigmoid().mul(2)"),
    "one of two layers": ("Block()(w).square().sum().backward()", BLOCK, "self.act = nn.ReLU(False)"),
    "through .data": (
        "a = w + 1\nb = a.sin()\na.data.mul_(2)\n(a * b).sum().backward()",
        "",
        None,
    ),
    "one line": ("a = w.exp(); a[0] = 1\na.square().sum().backward()", "", None),
    "an update by hand": (
        "w.sum().backward()\ny = w.sin().sum()\nwith torch.no_grad():\n    w -= w.grad\ny.backward()",
        "",
        None,
    ),
    "a leaf": ("w[0] = 0", "", None),
    "a chunk whose base is read": (
        "a = w + 1\nb, _ = a.chunk(2)\nb.mul_(2)\na.sum().backward()",
        "",
        None,
    ),
}


@pytest.mark.parametrize(("body", "before", "expected"), PROGRAMS.values(), ids=PROGRAMS)
def test_a_patch_keeps_every_value(body, before, expected, tmp_path):
    run = defined(path := tmp_path / "mine.py", source := program(body, before))["run"]
    (finding,) = blame(run).findings
    assert path.read_text(encoding="utf-8") == source
    if expected is None:
        assert (finding.patch, finding.diff) == ({}, "")
    else:
        assert expected in finding.diff
        assert_cures(finding, out_of_place(run), tmp_path)


STATEMENTS = [
    *("{0} = {1}.sigmoid()", "{0} = {1} * {2}", "{0} = {1} + 1", "{0} = {1}", "{0} = {1}.t()"),
    *("{0} += {1}.sin()", "{0}.mul_(0.5)", "{0}[0] = 0", "{0}[1] *= 2", "{0} = {1}.add_(1)", "halve({0})"),
    *("{0} = halve({1})", "kept.append({0})"),
]
statements = st.builds(str.format, st.sampled_from(STATEMENTS), *[st.sampled_from("abc")] * 3)


@settings(max_examples=100)
@given(st.lists(statements, min_size=2, max_size=7), st.sampled_from("abc"))
def test_no_patch_changes_a_random_program(tmp_path_factory, lines, result):
    folder = tmp_path_factory.mktemp("random")
    loss = f"({result} + sum(kept)).square().sum().backward()"
    body = "\n".join(["a = w.exp()", "b = w.cos()", "c = w.tanh()", "kept = []", *lines, loss])
    run = defined(folder / "mine.py", program(body, HALVE))["run"]
    reference = out_of_place(run)
    for number, finding in enumerate(blame(run).findings):
        for source in finding.patch.values():
            patched = defined(folder / f"patched{number}.py", source)["run"]
            torch.testing.assert_close(out_of_place(patched), reference)
            pair = finding.write.text, finding.saved.text
            if len(set(lines)) == len(lines):  # so that a text names one line
                assert pair not in [(f.write.text, f.saved.text) for f in blame(patched).findings]


def test_line_endings_are_kept(tmp_path):
    source = program(PROGRAMS["a slice"][0]).replace("\n", "\r\n")
    (new,) = blame(defined(tmp_path / "mine.py", source)["run"]).findings[0].patch.values()
    assert new.replace("    a = a.clone()\r\n", "") == source


def test_a_file_that_was_edited_since_gets_no_patch(tmp_path):
    source = program("a = w.exp()\na += 1\na.sum().backward()")
    run = defined(tmp_path / "mine.py", source)["run"]
    (tmp_path / "mine.py").write_text(source.replace("a += 1", "a *= 3"))
    assert blame(run).findings[0].patch == {}


def test_an_argument_of_the_step_is_still_written_to(tmp_path):
    source = f"{HEADER}def step(x, w):\n    y = x * w\n    x += 1\n    y.sum().backward()\n"
    step = defined(tmp_path / "mine.py", source)["step"]
    (finding,) = blame(step, torch.ones(2), torch.ones(2, requires_grad=True)).findings
    assert "y = x.clone() * w" in finding.diff


def test_variables_that_are_still_read():
    seen = []

    def probe(*_):
        import sys

        frame = sys._getframe(1)
        seen.append(still_read(frame.f_code, frame.f_lasti) - {"probe", "range"})
        return 0

    def function(a, b, c, d):
        for _ in range(1):
            a = c + probe(a, c)
            b += 1
        return a, d

    function(0, 0, 0, 0)
    assert seen == [{"b", "c", "d"}]
