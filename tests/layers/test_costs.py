import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from labkit import xray
from labkit.layers.kernel_stats import layout_of

pytestmark = pytest.mark.usefixtures("known_ceilings")


def flops_of(picture, *words):
    return sum(k.flops for k in picture.backend.kernels if any(word in k.name for word in words))


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (lambda: nn.Linear(6, 5), (2, 3, 6)),
        (lambda: nn.Conv1d(4, 6, 3, dilation=2), (2, 4, 11)),
        (lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 0)), (2, 4, 9, 7)),
        (lambda: nn.Conv3d(2, 3, 2), (1, 2, 4, 5, 6)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2), (2, 4, 5, 5)),
    ],
)
def test_forward_and_backward_agree_with_torchs_counter(module, shape):
    layer, x = module(), torch.randn(shape, requires_grad=True)

    def step(x):
        layer(x).sum().backward()

    with FlopCounterMode(display=False) as counter:
        step(x)
    assert flops_of(xray(step, x), "mm", "conv") == counter.get_total_flops()


def test_grouped_convolution():
    picture = xray(nn.Conv2d(8, 8, 3, groups=8), torch.randn(2, 8, 6, 6))
    assert flops_of(picture, "conv") == 2 * (2 * 8 * 4 * 4) * 9


def test_fused_attention_is_counted():
    q, k = torch.randn(2, 3, 8, 4), torch.randn(2, 3, 16, 4)
    with FlopCounterMode(display=False) as counter:
        (q @ k.mT) @ k
    assert flops_of(xray(F.scaled_dot_product_attention, q, k, k), "attention") == counter.get_total_flops()
    causal = xray(lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), k)
    assert flops_of(causal, "attention") == counter.get_total_flops()  # twice the queries, half the scores


N = 4 * 1000


@pytest.mark.parametrize(
    ("fn", "nbytes"),
    [
        (lambda x, y: x + y, 3 * N),
        (lambda x, y: x.add_(y), 3 * N),
        (lambda x, y: torch.neg(y, out=x), 2 * N),
        (lambda x, y: torch.neg(x, out=x), 2 * N),
        (lambda x, y: x * x, 2 * N),
        (lambda x, y: torch.cat([x.view(torch.float16), y.view(torch.float16)]), 4 * N),
        (lambda x, y: x.copy_(y), 2 * N),
        (lambda x, y: x.clone(), 2 * N),
        (lambda x, y: x + y[:1].expand(1000), 2 * N + 4),
        (lambda x, y: x.sum(), N + 4),
        (lambda x, y: torch.cat([x, y]), 4 * N),
        (lambda x, y: x.view(10, 100).t().unsqueeze(0).detach().float(), 0),
    ],
)
def test_bytes(fn, nbytes):
    picture = xray(fn, torch.randn(1000), torch.randn(1000))
    assert picture.hardware.nbytes == nbytes
    assert picture.hardware.uncounted == ()


def test_a_lookup_reads_only_its_rows():
    picture = xray(nn.Embedding(10_000, 8), torch.arange(4))
    assert picture.hardware.nbytes == 2 * 4 * 8 * 4 + 4 * 8


def test_layouts():
    x = torch.empty(2, 3, 4, 5)
    for t, name in [
        (x, "contiguous"),
        (x.to(memory_format=torch.channels_last), "channels-last"),
        (x.transpose(0, 3), "permuted"),
        (x[..., ::2], "strided"),
        (x[:1].expand(7, -1, -1, -1), "broadcast"),
    ]:
        assert layout_of(t.shape, t.stride()) == name


@given(st.lists(st.integers(0, 3), min_size=4, max_size=4), st.permutations(range(4)), st.integers(1, 2))
def test_contiguous_means_what_torch_means(shape, order, step):
    t = torch.empty(shape).permute(order)[::step]
    assert (layout_of(t.shape, t.stride()) == "contiguous") == t.is_contiguous()
