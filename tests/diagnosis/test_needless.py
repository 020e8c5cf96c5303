"""Needless work in real programs. The fake clock gives the model all the time, so no test depends on one."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from labkit import diagnose
from labkit.recording import session
from labkit.recording.calls import padding_in

MODEL = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)
    def mix(self, h):
        spend(1)
        return h.tanh()
    def forward(self, ids, attention_mask=None, again=False):
        h = self.embed(ids)
        h = torch.utils.checkpoint.checkpoint(self.mix, h, use_reentrant=False) if again else self.mix(h)
        return self.head(h)
import torch.utils.checkpoint
model = Model()
"""
TRAINING = """
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(8):
    ids = torch.randint(1, 50, (4, 32))
    {before}
    model({arguments}).sum().backward()
    optimizer.step()
"""
DECODING = """
ids = torch.randint(50, (1, 20))
with torch.no_grad():
    for step in range(10):
        new = model({given})[:, -1:].softmax(-1)[0].multinomial(1)
        ids = torch.cat([ids, new], 1)
"""


def kinds(result):
    """Less the finding about `spend` itself, which takes its time outside operators."""
    return [finding.kind for finding in result.findings if finding.location.text != "spend(1)"]


@pytest.mark.parametrize(
    ("before", "arguments", "cure"),
    [
        ("ids[:, 4:] = 0", "ids, attention_mask=(ids != 0).long()", "longest row"),
        ("ids[:, :28] = 7", "ids", "longest row"),
        ("ids[1:, 2:] = 0", "ids", "buckets"),
    ],
)
def test_padding(before, arguments, cure, run, spend):
    result, _ = run(MODEL + TRAINING.format(before=before, arguments=arguments), spend=spend)
    (finding,) = result.findings
    assert finding.kind == "padding" and cure in finding.fix and 0.65 < finding.share < 0.9


@pytest.mark.parametrize("before", ["", "ids[:, 28:] = 0", "ids[:] = 1", "ids[:, ::2] = 0"])
def test_batches_that_are_not_mostly_padding(before, run, spend):
    assert kinds(run(MODEL + TRAINING.format(before=before, arguments="ids"), spend=spend)[0]) == []


@given(st.lists(st.integers(1, 16), min_size=1, max_size=9), st.booleans())
def test_the_share_of_padding_is_that_of_the_mask(lengths, on_the_left):
    mask = (np.arange(16) < np.array(lengths)[:, None]).astype(int)[:, :: -1 if on_the_left else 1]
    found = padding_in("attention_mask", mask)
    assert found.share == pytest.approx(1 - mask.mean()) and found.in_every_row == 1 - max(lengths) / 16


@pytest.mark.parametrize(("given", "found"), [("ids", True), ("ids[:, -16:]", True), ("ids[:, -1:]", False)])
def test_a_prefix_that_is_computed_again(given, found, run, spend):
    result, _ = run(MODEL + DECODING.format(given=given), spend=spend)
    assert ("prefix computed again" in kinds(result)) == found


@pytest.mark.parametrize(("memory", "found"), [(2**34, True), (2**16, False)])
def test_recomputation_is_needless_only_if_the_step_would_fit_without_it(
    memory, found, run, spend, monkeypatch
):
    measure = session.measure_machine
    monkeypatch.setattr(session, "measure_machine", lambda *a: measure(*a)._replace(memory_bytes=memory))
    result, _ = run(MODEL + TRAINING.format(before="", arguments="ids, again=True"), spend=spend)
    assert kinds(result) == ["needless recomputation"] * found
    for finding in (finding for finding in result.findings if finding.kind == "needless recomputation"):
        assert "checkpoint(" in finding.location.text and finding.share == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("switch", "found"), [("model.eval()", True), ("torch.set_grad_enabled(False)", False)]
)
def test_a_graph_that_no_backward_uses(switch, found, run, spend):
    source = f"""
    model = nn.Sequential(nn.Linear(8, 1024), nn.Tanh(), nn.Linear(1024, 2))
    {switch}
    for _ in range(4):
        model(torch.ones(2048, 8)).argmax(1)
    """
    result, _ = run(source)
    assert kinds(result) == ["graph that no backward uses"] * found
    assert result.memory.by_kind["saved activations"] >= 2**23 * found


def test_hooks_that_pile_up(run, spend):
    adding = "model.head.register_forward_hook(lambda *_: spend(1))"
    result, _ = run(MODEL + TRAINING.format(before=adding, arguments="ids"), spend=spend)
    (finding,) = result.findings
    assert finding.kind == "hooks pile up" and finding.location.text == adding
    assert "2 hooks after step 2 and 8 after step 8" in finding.evidence and finding.share > 0.8


def test_growth_in_texts_and_bytes(run, spend):
    source = f"{MODEL}kept = []" + TRAINING.format(before="kept.append(bytes(2**19 + step))", arguments="ids")
    (finding,) = (finding for finding in run(source, spend=spend)[0].findings if finding.share is None)
    assert finding.kind == "growing memory" and "`kept` grows by 512 KiB" in finding.evidence


def test_the_call_that_takes_the_time_is_named(run):
    source = """
    model = nn.Linear(2, 2)
    for _ in range(6):
        rows = len(np.ones(3)) + np.random.choice(1_000_000, 4, replace=False)
        model(torch.ones(2)).sum().backward()
    """
    (finding,) = (finding for finding in run(source)[0].findings if finding.location.lineno == 4)
    assert "`np.random.choice`" in finding.evidence and "less often" not in finding.fix


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (torch.nn.Linear(256, 512), (64, 256)),
        (torch.nn.Conv2d(16, 32, 5, stride=2, padding=1), (4, 16, 33, 33)),
    ],
)
def test_a_steps_flops_are_those_that_torch_counts(layer, shape):
    x = torch.randn(shape, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        layer(x).sum().backward()
    result = diagnose(lambda: [layer(x).sum().backward() for _ in range(5)])
    assert result.counts.flops == pytest.approx(counter.get_total_flops(), rel=0.02)
    assert 0 < result.floor_seconds <= result.step_seconds
