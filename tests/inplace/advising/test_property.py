"""Random programs: whatever `advise` offers must keep outputs, gradients and arguments."""

import itertools
from contextlib import suppress
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from labkit import advise
from labkit.inplace.advising.verification import Rehearsal
from tests.inplace.advising.programs import checked_advice, execute, inputs, load

pytestmark = pytest.mark.usefixtures("small_heap")

POINTWISE = ["{} + {}", "{} - {}", "{} * {}", "{} * 2", "3 * {}", "1 - {}", "{} / 2", "-{}", "{} ** 2"]
POINTWISE += ["{}.tanh()", "{}.sin()", "torch.sigmoid({})", "F.relu({})", "{}.clamp(-1, 1)", "shift({})"]
OTHER = ["{} @ {}", "{}.clone()", "{}.detach()", "{}.data", "{}.contiguous()", "{}[:]", "{}.softmax(0)"]
OTHER += ["{}.sum(0).expand(4, 4)", "{}.chunk(1)[0]", "{}.float().double()"]
TRANSPOSING = ["{}.t()", "{}.t().clone()", "{}.reshape(-1).view(4, 4)"]
STATEMENTS = ["{name} = {value}"] * 5 + ["kept.append({value})", "for _ in range(2): {name} = {value}"]
NAMES = ["a", "b", "c", "x"]


def generate(random, forms):
    def expression(depth):
        if depth == 0:
            return random.choice(NAMES)
        form = random.choice(random.choice([POINTWISE, POINTWISE, forms]))
        return f"({form.format(*(expression(random.randrange(depth)) for _ in range(2)))})"

    lines = ["a, b, c = x @ y, y @ x, y.clone()"]
    for _ in range(random.randint(2, 5)):
        lines.append(random.choice(STATEMENTS).format(name=random.choice(NAMES), value=expression(3)))
    lines.append(f"return {expression(2)}, {expression(1)}")
    return "kept = []\ndef shift(t): return t + 1\ndef f(x, y):\n    " + "\n    ".join(lines)


def run_programs(folder, forms, training):
    counts = []

    @settings(max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.randoms(use_true_random=True))
    def holds(random):
        advice = checked_advice(folder, generate(random, forms), inputs, training)
        counts.append((len(advice.edits), len(advice.refusals)))

    holds()
    # Refusing everything would pass as well, so both outcomes have to be common.
    assert min(map(sum, zip(*counts, strict=True))) > len(counts)


@pytest.mark.parametrize("training", [True, False])
def test_rewritten_programs_behave_the_same(tmp_path, training):
    run_programs(tmp_path, OTHER + TRANSPOSING * 2, training)


@pytest.mark.parametrize("training", [True, False])
def test_the_rules_are_sound_without_the_rehearsal(tmp_path, training):
    """Only strides are left to the rehearsal, so it must not be covering for a faulty rule."""
    with mock.patch.object(Rehearsal, "objection", return_value=None):
        run_programs(tmp_path, OTHER, training)


LAYERS = [
    "self.drop({})",
    "self.layer({})",
    "self.act({})",
    "self.same({})",
    "{}.contiguous()",
    "{}.double()",
]
LAYERS += ["{}.flatten().view(4, 4)", "{} if self.training else {} * 1", "F.dropout({}, 0.5, self.training)"]
LAYERS += ["{}.data", "{}.to(y)"]
MODULE = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop, self.act, self.same = nn.Linear(4, 4), nn.Dropout(), nn.ReLU(), nn.Identity()

    def forward(self, x, y):
        {}
"""
OTHER_INPUTS = [lambda t: t, lambda t: t.t().contiguous().t(), lambda t: t.float()]


def outcome(source, training, change):
    """The outputs and the caller's inputs afterwards, or None if the program does not take such inputs."""
    torch.manual_seed(0)
    namespace, given = execute(source, "<check>"), [change(t) for t in inputs(grad=False)]
    net = namespace["Net"]().to(given[0].dtype).train(training)
    with suppress(RuntimeError), torch.no_grad():
        return net(*given), namespace["kept"], given


@pytest.mark.parametrize("training", [True, False])
def test_edits_hold_in_the_other_mode_and_for_other_inputs(tmp_path, training):
    edits = []

    @settings(max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.randoms(use_true_random=True))
    def holds(random):
        start, _, body = generate(random, LAYERS).partition("def f(x, y):\n    ")
        namespace, filename, text = load(tmp_path, start + MODULE.format(body.replace("\n", "\n    ")))
        advice = advise(namespace["Net"]().double().train(training), *inputs(), training=training)
        edits.extend(advice.edits)
        for condition in itertools.product([True, False], OTHER_INPUTS) if advice.edits else ():
            if expected := outcome(text, *condition):
                actual = outcome(advice.rewritten[filename], *condition)
                torch.testing.assert_close(actual, expected, equal_nan=True)

    holds()
    assert len(edits) > 20


@pytest.mark.parametrize("copy", ["self.drop(x)", "x.contiguous()", "x.double()", "x.reshape(-1)"])
def test_a_copy_that_may_be_the_callers_own_tensor_is_never_overwritten(copy, tmp_path):
    namespace, _, _ = load(tmp_path, MODULE.format(f"return F.relu({copy})"))
    advice = advise(namespace["Net"](), torch.randn(4, 4).t(), None)
    assert not advice.edits and advice.refusals
