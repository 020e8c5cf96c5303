"""Two strategies for `train_in_parallel`. The ranks import them from here."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


def data_parallel(model):
    """Each rank takes a share of the batch, and the gradients are averaged."""
    replica = nn.parallel.DistributedDataParallel(model)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def backward(x, y):
        # A mean of the shares' means would be wrong when they differ in size.
        total = F.cross_entropy(replica(x[rank::ranks]), y[rank::ranks], reduction="sum")
        (total * ranks / len(x)).backward()

    return backward


def model_parallel(model):
    """Rank 0 runs the first half of the layers and rank 1 the rest. Activations cross the cut."""
    front, back = model[: len(model) // 2], model[len(model) // 2 :]
    width = next(layer for layer in back.modules() if isinstance(layer, nn.Linear)).in_features

    def first(x, y):
        h = front(x)
        dist.send(h.detach(), dst=1)
        dist.recv(gradient := torch.empty_like(h), src=1)
        h.backward(gradient)

    def second(x, y):
        dist.recv(h := x.new_empty(len(x), width), src=0)
        F.cross_entropy(back(h.requires_grad_()), y).backward()
        assert h.grad is not None
        dist.send(h.grad, dst=0)

    return second if dist.get_rank() else first
