"""A wide network under Lightning, with anomaly detection left on."""

import time

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ends = []


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        hidden = [layer for _ in range(6) for layer in (nn.Linear(512, 512), nn.ReLU())]
        self.net = nn.Sequential(*hidden, nn.Linear(512, 10))

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        ends.append(time.perf_counter())
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


L.seed_everything(0)
data = TensorDataset(torch.randn(6400, 512), torch.randint(10, (6400,)))
model = Classifier()
trainer = L.Trainer(max_epochs=1, detect_anomaly=True)
trainer.fit(model, DataLoader(data, batch_size=16, shuffle=True))
print("seconds a step:", (ends[-1] - ends[9]) / (len(ends) - 10))
