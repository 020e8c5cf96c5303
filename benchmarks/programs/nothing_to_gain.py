"""Large matrix products with plain SGD, which no remedy speeds up. A step takes about 50 ms on two cores."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x, y = torch.randn(640, 1024), torch.randn(640, 1024)

for _ in range(1000):
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
