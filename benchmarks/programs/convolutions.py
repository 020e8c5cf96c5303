"""A small convolutional network, with its loop in a function."""

import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def block(inputs: int, outputs: int) -> nn.Module:
    depthwise = nn.Conv2d(inputs, inputs, 3, padding=1, groups=inputs)
    return nn.Sequential(depthwise, nn.Conv2d(inputs, outputs, 1), nn.BatchNorm2d(outputs), nn.ReLU())


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 3, padding=1)
        self.body = nn.Sequential(block(32, 32), nn.MaxPool2d(2), block(32, 64), nn.MaxPool2d(2))
        self.head = nn.Linear(64, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(self.stem(x)).mean((2, 3)))


def train(model: nn.Module, loader: DataLoader, optimizer: torch.optim.Optimizer, ends: list[float]) -> None:
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ends.append(time.perf_counter())


def main() -> None:
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(960, 3, 32, 32), torch.randint(10, (960,)))
    loader = DataLoader(data, batch_size=32, shuffle=True)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    ends = []
    for _ in range(6):
        train(model, loader, optimizer, ends)
    print("seconds a step:", (ends[-1] - ends[9]) / (len(ends) - 10))


if __name__ == "__main__":
    main()
