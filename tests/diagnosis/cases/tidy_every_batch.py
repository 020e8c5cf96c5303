"""Scores batches with a network and tidies up memory after each one."""

import gc

import torch
from torch import nn

torch.manual_seed(7)


@torch.inference_mode()
def score(net, batches):
    results = []
    for batch in batches:
        output = net(batch)
        results.append(output.softmax(1).amax(1).mean().item())
        del output
        gc.collect()  # slow: pass
    return sum(results) / len(results)


net = nn.Sequential(nn.Linear(256, 768), nn.SiLU(), nn.Linear(768, 768), nn.SiLU(), nn.Linear(768, 20)).eval()
print(score(net, torch.randn(12, 512, 256)))
