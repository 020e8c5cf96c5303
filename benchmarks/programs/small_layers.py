"""Many small layers, with anomaly detection left on."""

import time

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
torch.autograd.set_detect_anomaly(True)


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(16))
        self.head = nn.Linear(64, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = x + F.gelu(layer(x)) / 4
        return self.head(x)


model = Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
inputs, labels = torch.randn(4096, 64), torch.randint(10, (4096,))

for step in range(2000):
    if step == 20:
        began = time.perf_counter()
    batch = torch.randint(4096, (32,))
    loss = F.cross_entropy(model(inputs[batch]), labels[batch])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step > 20 and time.perf_counter() > began + 8:
        break
print("seconds a step:", (time.perf_counter() - began) / (step - 19))
