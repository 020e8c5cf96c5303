"""An autoencoder whose trainer keeps a snapshot of the latest weights on disk."""

import tempfile

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
np.random.seed(7)


class Trainer:
    def __init__(self, folder):
        self.path = f"{folder}/latest.npz"
        self.net = nn.Sequential(nn.Linear(400, 256), nn.ReLU(), nn.Linear(256, 400))
        self.opt = torch.optim.Adam(self.net.parameters())

    def fit(self, batches):
        for step, batch in enumerate(batches, 1):
            loss = F.mse_loss(self.net(batch), batch)
            self.opt.zero_grad()
            loss.backward()
            self.opt.step()
            weights = {name: value.numpy() for name, value in self.net.state_dict().items()}
            np.savez_compressed(self.path, **weights)  # slow: if step == len(batches): np.savez_compressed(self.path, **weights)
        return loss.item()


with tempfile.TemporaryDirectory() as folder:
    print(Trainer(folder).fit(torch.randn(32, 128, 400)))
