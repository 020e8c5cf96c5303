"""Each rule on real inspections. So that no test depends on a time, the fake clock gives each line a share.

`benchmarks/diagnose.py` checks the order of the findings with the real clock.
"""

import pytest
import torch

from labkit.core import limits
from labkit.diagnosis import reporting
from labkit.diagnosis.costs import Cost
from labkit.diagnosis.findings import remainder
from labkit.recording import roofs

LOOP = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.Tanh())
x = torch.randn(32, 64)
{before}
optimizer = torch.optim.SGD([p for m in trained for p in m.parameters()], lr=1e-3)
for step in range(5):
    h = model(torch.randn(32, 64))
    {body}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
KINDS = {
    "oversized temporary": ("c = torch.randn(128, 64)", "loss = (h[:, None] - c).abs().sum(-1).mean()"),
    "needless arithmetic": ("", "loss = (h @ torch.diag(torch.rand(64))).sum()"),
    "unused result": ("", "loss = (h.repeat(4, 1) @ torch.randn(64, 128)).diag().sum()"),
    "order of products": ("", "loss = (h @ torch.randn(64, 512) @ torch.randn(512)).sum()"),
    "repeated constant work": ("", "loss = (h * (x.exp() / x.exp().sum()).sqrt().log()).sum()"),
    "growing tensor": ("all = x", "loss = h.sum(); all = torch.cat([all, h.detach()])"),
    "indexing in a loop": ("", "loss = torch.stack([h[i] for i in range(32)]).sum()"),
    "loop over elements": ("", "loss = h.sum(); n = sum(v.item() for v in torch.rand(40).unbind())"),
    "slow dtype": ("", "loss = (h.double() * 2).exp().sum()"),
    "attention by hand": ("", "q = h.view(1, 1024, 2); loss = (q @ q.mT * 0.1).softmax(-1).amax()"),
    "unfused pointwise operators": (
        "",
        "z = torch.randn(512, 512); loss = h.sum() + (z * z + z).tanh().exp()[0].sum() * (z - 1).sum()",
    ),
    "unused gradients": ("head = nn.Linear(64, 1); trained = [head]", "loss = head(h).sum()"),
    "debugging switch": ("torch.autograd.set_detect_anomaly(True)  # here", "loss = h.sum()"),
    "dense embedding gradient": (
        "table = nn.Embedding(5000, 64)  # here\ntrained = [table, model]",
        "loss = (h * table(torch.randint(5000, (32,)))).sum()",
    ),
    "frequent evaluation": (
        "",
        "loss = h.sum()\n    with torch.no_grad(): model(torch.randn(64, 64))  # here",
    ),
    "graph kept across steps": ("w = nn.Parameter(x); s = 0", "s = s + w; loss = s.sum()"),
    "sorting": ("", "loss = h.sum(); torch.rand(999).sort()"),
    "deep copy": ("", "loss = h.sum()\n    copy.deepcopy(x)"),
    "costly line": ("", "loss = h.sum(); torch.rand(9, 9).cumsum(0)"),
}


@pytest.fixture
def even_times(monkeypatch, spend):
    """Every operator and node takes the same time, but 100 times that if the test's `heavy` picks it."""

    def weigh(heavy):
        def share_out(sampled, others, evidence, *facts):
            for uses in evidence.uses.values():
                for use in uses.values():
                    use.seconds = use.calls * 1e-6
            costs = real(sampled, others, evidence, *facts)
            counted = [cost for cost in costs if cost.operator or cost.node or heavy(cost)]
            return [
                Cost(**vars(c) | {"seconds": 1e-4 if heavy(c) else 1e-8, "inspected": True}) for c in counted
            ]

        real = reporting.share_out
        monkeypatch.setattr(remainder, "LEAST_S", 1e-9)
        monkeypatch.setattr(reporting, "share_out", share_out)

    yield weigh
    torch.set_anomaly_enabled(False)


HEAVY = {
    "oversized temporary": lambda c: c.operator == "sub",
    "needless arithmetic": lambda c: c.operator == "matmul",
    "unused result": lambda c: c.operator == "matmul",
    "order of products": lambda c: c.operator == "matmul",
    "repeated constant work": lambda c: c.operator == "exp",
    "growing tensor": lambda c: c.operator == "cat",
    "indexing in a loop": lambda c: c.node == "SelectBackward0",
    "loop over elements": lambda c: c.operator == "item",
    "slow dtype": lambda c: c.operator == "exp",
    "attention by hand": lambda c: c.operator == "softmax",
    "unfused pointwise operators": lambda c: c.operator == "tanh" and not c.place.module,
    "unused gradients": lambda c: c.node and c.place.module == "model.0",
    "debugging switch": lambda c: c.operator == "isnan",
    "dense embedding gradient": lambda c: c.node == "EmbeddingBackward0",
    "frequent evaluation": lambda c: c.operator == "linear" and "no_grad" in c.line.location.text,
    "graph kept across steps": lambda c: "earlier" in c.node,
    "sorting": lambda c: c.operator == "sort",
    "deep copy": lambda c: not c.operator and c.phase == "other" and "deepcopy" in c.line.location.text,
    "costly line": lambda c: c.operator == "cumsum",
}
LINES = {"unused gradients": "h = model", "graph kept across steps": "loss.backward"}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_found_at_its_line(kind, run, even_times):
    before, body = KINDS[kind]
    even_times(HEAVY[kind])
    result, _ = run(source := LOOP.format(before=f"trained = [model]\n{before}", body=body))
    first = result.findings[0]
    assert first.kind == kind and first.share > 0.5 and first.fix and first.evidence
    assert LINES.get(kind, "# here" if "# here" in source else body[-12:]) in first.location.text


@pytest.mark.parametrize(
    "body",
    [
        "loss = h.sum()",
        "loss = model(x).sum() + model(x).sum()",  # the same batch, but the weights change
        "for _ in range(40): h = model(h)\n    loss = h.sum()",  # a recurrence cannot be batched
    ],
)
def test_the_models_own_arithmetic_is_healthy(body, run, even_times):
    even_times(lambda c: c.operator in ("linear", "mm"))
    result, _ = run(LOOP.format(before="trained = [model]", body=body))
    assert result.findings == () and result.memory.growth == ()


def test_a_comment_is_never_the_cause(run, even_times):
    even_times(HEAVY["slow dtype"])
    result, _ = run(LOOP.format(before="trained = [model]  # slow: x.double()", body=KINDS["slow dtype"][1]))
    assert result.findings[0].location.text.startswith("loss = (h.double()")


def test_one_example_at_a_time(run, even_times):
    even_times(lambda c: c.operator == "linear")
    result, _ = run(
        LOOP.format(before="trained = [model]", body="loss = h.sum()").replace("(32, 64))", "(1, 64))")
    )
    assert result.findings[0].kind == "tiny batches"


def test_an_optimizer_that_loops_over_many_small_weights(run, even_times):
    even_times(lambda c: c.phase == "optimizer")
    before = "trained = nn.ModuleList([nn.ParameterList([torch.ones(2) for _ in range(450)])])"
    result, _ = run(LOOP.format(before=before, body="loss = torch.stack([*trained[0]]).sum()"))
    assert result.findings[0].kind == "optimizer loop" and "optim.SGD" in result.findings[0].location.text


@pytest.mark.parametrize(("ratio", "found"), [(5, ["too many threads"]), (1, [])])
def test_more_threads_than_cores_count_only_if_a_trial_is_slower(ratio, found, run, even_times, monkeypatch):
    even_times(lambda c: c.operator == "linear")
    monkeypatch.setattr(limits, "usable_cores", lambda: 1)
    monkeypatch.setattr(roofs, "_crowding", lambda *_: ratio)
    result, _ = run(LOOP.format(before="trained = [model]; torch.set_num_threads(3)", body="loss = h.sum()"))
    assert [f.kind for f in result.findings if "set_num_threads" in f.location.text] == found


@pytest.mark.parametrize(
    ("before", "body", "variable", "kind", "nbytes"),
    [
        ("total = 0", "total += model(x).sum()", "total", "graphs kept alive", 32 * 64 * 4),
        ("kept = []", "kept.append(torch.ones(300, 256)[0])", "kept", "growing memory", 300 * 256 * 4),
        ("kept = {}", "kept[step] = np.ones(2**16)", "kept", "growing memory", 2**19),
        (
            "class Meter:\n    def add(self, v):\n        self.sum = self.sum + v\nmeter = Meter(); "
            "meter.sum = 0",
            "meter.add(model(x).sum())",
            "meter.sum",
            "graphs kept alive",
            32 * 64 * 4,
        ),
    ],
)
def test_growth_is_counted_and_charged_to_the_line_that_holds_it(
    before, body, variable, kind, nbytes, run, spend
):
    result, _ = run(LOOP.format(before=f"trained = [model]\n{before}", body=f"loss = h.sum()\n    {body}"))
    (growth,), (finding,) = result.memory.growth, result.findings
    assert (growth.variable, growth.bytes_per_step) == (variable, nbytes)
    assert (finding.kind, finding.share) == (kind, None) and finding.location.text in (
        body,
        "self.sum = self.sum + v",
    )


def test_a_buffer_that_has_filled_up_does_not_grow(run, spend):
    source = LOOP.format(
        before="trained = [model]; kept = []",
        body="loss = h.sum(); kept.append(torch.ones(2**17)); del kept[:-3]",
    )
    assert run(source.replace("range(5)", "range(17)"))[0].memory.growth == ()


def test_growth_in_every_fourth_step_is_found_and_batches_that_get_longer_are_none(run, spend):
    body = """loss = model(torch.ones(64 * (step + 1), 64)).sum()
    loss = loss + h.sum()
    if step % 4 == 0: kept.append(torch.ones(2**18))"""
    result, _ = run(
        LOOP.format(before="trained = [model]; kept = []", body=body).replace("range(5)", "range(17)")
    )
    assert [(growth.variable, growth.bytes_per_step) for growth in result.memory.growth] == [("kept", 2**18)]


def test_the_loop_inside_a_recurrent_layer_is_not_the_users_to_replace(run, even_times):
    even_times(lambda c: c.node)
    before = "rnn = nn.RNN(64, 8); trained = [model, rnn]"
    result, _ = run(LOOP.format(before=before, body="loss = rnn(h[:, None])[0].sum()"))
    assert "loop over elements" not in [finding.kind for finding in result.findings]


def test_slices_at_a_tensors_values_get_advice_on_indexing(run, even_times):
    even_times(lambda c: c.operator in ("item", "slice"))
    body = "loss = h.sum(); rows = [x[i : i + 2] for i in torch.randint(8, (40,))]"
    result, _ = run(LOOP.format(before="trained = [model]", body=body))
    assert result.findings[0].kind == "loop over elements" and "tensor of indices" in result.findings[0].fix


def test_a_first_step_that_is_too_long_to_inspect_does_not_cost_the_account(run):
    body = "loss = h.sum(); [x + 1 for _ in range(40_000 * (step == 1))]"
    result, _ = run(LOOP.replace("range(5)", "range(400)").format(before="trained = [model]", body=body))
    assert result.account and result.counts.operators < 100
