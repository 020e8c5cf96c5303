"""Classifies recordings that are stored as text files and read by two loader workers."""

import tempfile

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
np.random.seed(7)


class Recordings(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = [f"{folder}/{i}.csv" for i in range(4)]
        for path in self.paths:
            np.savetxt(path, np.random.randn(256, 16), fmt="%.4f", delimiter=",")

    def __len__(self):
        return 512

    def __getitem__(self, index):
        values = np.genfromtxt(self.paths[index % 4], delimiter=",", dtype=np.float32)  # slow: values = np.loadtxt(self.paths[index % 4], delimiter=",", dtype=np.float32)
        return torch.from_numpy(values).flatten(), index % 4


def main():
    net = nn.Sequential(nn.Linear(4096, 32), nn.ReLU(), nn.Linear(32, 4))
    opt = torch.optim.SGD(net.parameters(), lr=0.01)
    with tempfile.TemporaryDirectory() as folder:
        loader = torch.utils.data.DataLoader(Recordings(folder), batch_size=32, shuffle=True, num_workers=2)
        for x, y in loader:  # also
            loss = F.cross_entropy(net(x), y)
            opt.zero_grad()
            loss.backward()
            opt.step()
    print(loss.item())


if __name__ == "__main__":
    main()
