"""Trains a bag-of-words classifier and drops blocked tokens from each batch."""

import random

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
random.seed(7)
blocked = random.sample(range(20000), 2500)  # slow: blocked = set(random.sample(range(20000), 2500))
documents = [[random.randrange(20000) for _ in range(40)] for _ in range(896)]


def encode(docs):
    kept = [[0 if token in blocked else token for token in doc] for doc in docs]  # also
    return torch.tensor(kept), torch.tensor([doc[0] % 3 for doc in docs])


net = nn.Sequential(nn.EmbeddingBag(20000, 8), nn.Linear(8, 3))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for first in range(0, len(documents), 32):
    tokens, labels = encode(documents[first : first + 32])
    loss = F.cross_entropy(net(tokens), labels)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
