"""Weights are no activations, whether or not they learn, in `autograd_graph` and in `xray` alike."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from labkit import autograd_graph, xray
from tests.layers.made_up import CEILINGS

KIB = 1024
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def known_ceilings(monkeypatch):
    monkeypatch.setattr("labkit.layers.examine.ceilings", lambda device, dtype: CEILINGS)


def two_layers(frozen=None):
    model = nn.Sequential(nn.Linear(256, 256, bias=False), nn.ReLU(), nn.Linear(256, 256, bias=False))
    if frozen is not None:
        model[frozen].requires_grad_(False)
    return model


@pytest.mark.parametrize(("frozen", "activations"), [(None, 128), (0, 64), (2, 128)])
def test_freezing_a_layer_adds_no_activations(frozen, activations):
    out = two_layers(frozen)(torch.randn(64, 256))  # the model is gone, and has no name
    assert autograd_graph(out).activation_bytes == activations * KIB


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Parameter(torch.randn(32, 16), requires_grad=False)
        self.learning = nn.Parameter(torch.randn(16, 16))
        self.register_buffer("mask", torch.ones(16, 16))
        self.register_buffer("state", torch.zeros(16, 16))

    def forward(self, x):
        x = functional.linear(x + 1, self.frozen[:16]) @ self.learning.detach() * self.mask.t()
        self.state = x.exp()  # the one activation
        return self.state


def test_buffers_and_views_of_weights_are_no_activations():
    model, x = Mixed(), torch.ones(16, 16, requires_grad=True)
    frontend = xray(model, x, budget_s=0.01).frontend
    graph = autograd_graph(model(x))
    assert (graph.activation_bytes, graph.saved_bytes) == (KIB, 5 * KIB)
    assert (frontend.activation_bytes, frontend.saved_bytes) == (KIB, 5 * KIB)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("frozen", [None, 2])
def test_the_copies_that_autocast_makes_of_weights_are_counted_apart(frozen, device):
    model = two_layers(frozen).to(device)
    x = torch.randn(256, 256, device=device)  # of the weights' shape, so that only its values tell
    forward = torch.autocast(device, torch.bfloat16)(lambda: model(x))
    graph, frontend = autograd_graph(forward()), xray(forward, budget_s=0.01).frontend
    assert (graph.activation_bytes, graph.cast_bytes) == (256 * KIB, 128 * KIB)
    assert (frontend.activation_bytes, frontend.saved_cast_bytes) == (256 * KIB, 128 * KIB)
    assert sum(group.activation_bytes for group in graph.by_module) == graph.activation_bytes
    for text in (graph.summary, frontend.saved_text):
        assert "128 KiB of weights cast to another dtype" in text


def test_other_models_in_the_process_do_no_harm():
    others = [nn.LazyLinear(4), nn.Linear(4, 4, device="meta"), nn.Linear.__new__(nn.Linear), nn.Module()]
    others[-1].register_buffer("sparse", torch.eye(4).to_sparse())
    assert autograd_graph(torch.ones(4, requires_grad=True).exp()).activation_bytes == 16
