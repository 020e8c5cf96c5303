"""Random programs: whatever `advise` offers must keep outputs, gradients and arguments."""

from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from labkit.inplace.advising.verification import Rehearsal
from tests.inplace.advising.programs import checked_advice, inputs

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
