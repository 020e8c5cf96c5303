"""The edit that each remedy makes to a program, and that the edited program agrees with the plain one."""

import os
from dataclasses import replace

import pytest

from labkit.core.frames import Location
from labkit.diagnosis.result import Finding
from labkit.publish.files import notebooks_folder
from labkit.publish.notebook import read_notebook

HEAD = """\
import copy, gc
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
data = TensorDataset(torch.randn(32, 3, 8, 8), torch.randint(4, (32,)))
def network():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)
    return nn.Sequential(*layers)
"""
LOOP = (
    HEAD
    + """\
model = network()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
loader = DataLoader(data, batch_size=8, shuffle=True)
kept = []
# train
for epoch in range(5):
    for x, y in loader:
        out = model(x)
        loss = F.cross_entropy(out, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        pass
"""
)
LAST_LINE = LOOP.count("\n")


def finding(kind, lineno=LAST_LINE):
    """Whether a finding about time is made depends on the clock, so it is put in."""

    def with_it(diagnosis):
        location = Location(os.path.realpath("train.py"), lineno, "")
        return replace(diagnosis, findings=(Finding(kind, location, 0.5, "", "", ""),))

    return with_it


def test_the_usual_remedies_on_a_plain_loop(surveyed):
    program = surveyed(LOOP)
    assert program.lines("2 workers", "fused optimizer", "channels-last") == [
        "-optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)",
        "-loader = DataLoader(data, batch_size=8, shuffle=True)",
        "+optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)",
        "+loader = DataLoader(data, batch_size=8, shuffle=True, num_workers=2)",
        "+model.to(memory_format=torch.channels_last)",
    ]
    autocast = program.search.patch((program.candidates["autocast"],)).diff
    assert (
        '+        with torch.autocast("cpu", torch.bfloat16):\n+            out = model(x)\n+            loss'
        in autocast
    )


def test_a_loop_in_a_method_is_edited_where_the_model_has_a_name(surveyed):
    text = """
class Runner:
    def __init__(self):
        self.net = network()
        self.opt = torch.optim.SGD(self.net.parameters(), lr=0.01, foreach=True)
    def step(self, x, y):
        self.opt.zero_grad()
        F.cross_entropy(self.net(x), y).backward()
        self.opt.step()
    def fit(self):
        for _ in range(20):
            self.step(*data[:8])
for fold in range(2):
    Runner().fit()
"""
    assert surveyed(HEAD + text).lines("fused optimizer", "channels-last")[1:] == [
        "+        self.opt = torch.optim.SGD(self.net.parameters(), lr=0.01, foreach=False, fused=True)",
        "+        self.net.to(memory_format=torch.channels_last)",
    ]


@pytest.mark.parametrize(
    ("line", "kind", "name", "lines"),
    [
        ("gc.collect(0)", "forced clean-up", "no forced clean-up", []),
        ("torch.autograd.set_detect_anomaly(True)", "debugging switch", "no anomaly detection", []),
        ("kept.append(loss * 2)", "graphs kept alive", "detach", ["kept.append((loss * 2).detach())"]),
        (
            "score = model(x).argmax(1)",
            "",
            "no gradients in evaluation",
            ["with torch.no_grad():", "    score = model(x).argmax(1)"],
        ),
    ],
)
def test_a_finding_with_a_mechanical_cure(surveyed, line, kind, name, lines):
    program = surveyed(LOOP.replace("pass", line), finding(kind))
    assert program.lines(name) == [f"-        {line}", *(f"+        {new}" for new in lines)]


@pytest.mark.parametrize(
    ("line", "name", "why"),
    [
        (
            "extra = model(x)\n        if epoch > 3: extra.sum().backward()",
            "no gradients in evaluation",
            "later step",
        ),
        ("kept.append(loss)\n        if epoch > 3: sum(kept).backward()", "detach", "later step"),
        pytest.param(
            "if epoch > 3: best = copy.deepcopy(model)",
            "torch.compile",
            "whole model",
            marks=pytest.mark.compiler,
        ),
        ("if epoch > 3: model[0].weight.view(-1)", "channels-last", "views a weight"),
        ("data.reads = getattr(data, 'reads', 0) + 1", "2 workers", "changes as it is read"),
    ],
)
def test_an_edit_that_would_break_a_step_after_the_trial_is_not_offered(surveyed, line, name, why):
    candidate = surveyed(LOOP.replace("pass", line), finding("graphs kept alive")).candidates[name]
    assert why in candidate.obstacle and not candidate.edits


@pytest.mark.compiler
def test_a_compiled_model_keeps_its_dropout_masks_and_its_checkpoints_names(surveyed):
    text = """
class Net(nn.Linear):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.5)
model = Net(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(20):
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
"""
    assert surveyed(HEAD + text).lines("torch.compile") == [
        '+model.compile(options={"fallback_random": True})'
    ]


def test_generation_keeps_its_tokens_with_a_cache_and_another_layout(surveyed):
    text = """
        import torch
        from transformers import GPT2Config, GPT2LMHeadModel
        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=9000)).eval()
        with torch.no_grad():
            model.generate(torch.arange(20)[None], min_new_tokens=14, max_new_tokens=14, use_cache=False)
    """
    program = surveyed(text, finding("prefix computed again"))
    added = "\n".join(program.lines("key-value cache", "transposed weights", "inference mode"))
    for words in (
        "use_cache=True",
        "model.lm_head.weight.t().contiguous().t()",
        "with torch.inference_mode():",
    ):
        assert words in added
    assert (
        "+    model.to(torch.bfloat16)"
        in program.search.patch((program.candidates["bfloat16 weights"],)).diff
    )


def test_a_trainer_gets_its_own_arguments(surveyed):
    text = """
        import torch
        from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
        sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
        model = BertForSequenceClassification(BertConfig(vocab_size=50, **sizes))
        data = [{"input_ids": torch.randint(50, (8,)), "labels": i % 2} for i in range(160)]
        arguments = TrainingArguments(
            "out",
            optim="adamw_torch",
            gradient_checkpointing=True,
        )
        Trainer(model, arguments, train_dataset=data).train()
    """
    lines = surveyed(text, finding("needless recomputation")).lines(
        "no checkpointing", "2 workers", "fused optimizer"
    )
    assert lines[2:] == [
        '+    optim="adamw_torch_fused",',
        "+    gradient_checkpointing=False,",
        "+    dataloader_num_workers=2,",
    ]


def test_lightning_gets_its_own_arguments(surveyed):
    text = """
import lightning as L
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()
    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
module = Module()
trainer = L.Trainer(max_epochs=5, detect_anomaly=True, logger=False, enable_checkpointing=False)
trainer.fit(module, DataLoader(data, batch_size=8))
"""
    program = surveyed(HEAD + text, finding("debugging switch"))
    added = "\n".join(program.lines("no anomaly detection", "fused optimizer", "channels-last"))
    for words in ("detect_anomaly=False", "self.parameters(), fused=True", "+module.net.to(memory_format"):
        assert words in added
    assert 'precision="bf16-mixed"' in program.search.patch((program.candidates["autocast"],)).diff


def test_the_script_of_lesson_13_agrees_after_its_edits(surveyed):
    cells = read_notebook(notebooks_folder() / "13-your-own-script.ipynb").cells
    text = next(cell.source for cell in cells if cell.source.startswith("%%writefile")).partition("\n")[2]
    program = surveyed(text, finding("debugging switch"))
    assert (
        "-torch.autograd.set_detect_anomaly(True)"
        in program.lines("no anomaly detection", "fused optimizer")[0]
    )
