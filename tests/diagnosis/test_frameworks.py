"""The real Trainer and the real Lightning. A sleep makes each job long enough to be seen on any machine."""

import pytest

from labkit.recording.frames import TASKS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks"), pytest.mark.filterwarnings("ignore")]

TRAINER = """
from transformers import Trainer, TrainerCallback, TrainingArguments, default_data_collator
class Model(nn.Linear):
    def forward(self, x, labels):
        time.sleep(0.2 * (not self.training))
        return {"loss": F.mse_loss(super().forward(x), labels)}
    def state_dict(self, *args, **kwargs):
        time.sleep(0.08)
        return super().state_dict(*args, **kwargs)
class Tracker(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        time.sleep(0.12 * ("loss" in logs))
def collate(rows):
    time.sleep(0.12 * (len(rows) == 2))  # collator
    return default_data_collator(rows)
rows = [{"x": torch.ones(4), "labels": torch.ones(4)}] * 64
arguments = TrainingArguments(
    "out", max_steps=6, per_device_train_batch_size=2, report_to=[], use_cpu=True, disable_tqdm=True,
    eval_strategy="steps", eval_steps=1,
    save_steps=1,
    logging_steps=1,
)
Trainer(Model(4, 4), arguments, collate, rows, rows[:1], callbacks=[Tracker()]).train()
"""
LIGHTNING = """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
    def training_step(self, x):
        time.sleep(0.1)  # in the closure
        return self.layer(x).sum()
    def validation_step(self, x):
        time.sleep(0.2)
    def on_save_checkpoint(self, checkpoint):
        time.sleep(0.1)
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
saving = lightning.pytorch.callbacks.ModelCheckpoint("out", every_n_train_steps=1)
trainer = lightning.Trainer(
    accelerator="cpu", max_steps=6, logger=False, num_sanity_val_steps=0, callbacks=[saving],
    val_check_interval=1,
)
trainer.fit(Model(), *(torch.utils.data.DataLoader(torch.ones(n, 4)) for n in (64, 1)))
"""


def by_kind(result):
    return {finding.kind: finding for finding in result.findings}


def test_the_jobs_of_a_trainer(run, work_in_tmp_path):
    pytest.importorskip("accelerate")
    result, _ = run(TRAINER)
    assert result.steps == 6 and result.tasks.keys() >= {"evaluation", "saving", "logging", "collation"}
    found = by_kind(result)
    for kind, setting in ("frequent evaluation", "eval_steps"), ("frequent saving", "save_steps"):
        assert kind not in found or setting in found[kind].location.text and setting in found[kind].fix
    assert found.keys() & {"frequent evaluation", "frequent saving", "frequent logging", "slow collation"}
    assert "slow collation" not in found or found["slow collation"].location.text.endswith("# collator")


def test_the_jobs_of_lightning(run, work_in_tmp_path):
    pytest.importorskip("lightning")
    result, _ = run(LIGHTNING)
    assert result.steps == 6 and result.tasks.keys() >= {"training", "evaluation", "saving"}
    assert "val_check_interval" in by_kind(result)["frequent evaluation"].location.text
    assert {line.location.place.partition(":")[0] for line in result.lines} == {"train.py"}
    (closure,) = (line for line in result.lines if line.location.text.endswith("# in the closure"))
    assert result.phases["optimizer"] < closure.seconds


@pytest.mark.parametrize("name", [name for name in TASKS if not name.startswith("pytorch_lightning")])
def test_each_job_is_a_function_of_its_framework(name):
    module, owner, method = name.rsplit(".", 2)
    assert method in vars(getattr(pytest.importorskip(module), owner))


@pytest.fixture
def work_in_tmp_path(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
