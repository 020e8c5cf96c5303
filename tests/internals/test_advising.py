import sys

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from labkit.internals import advising, tensors
from labkit.internals.tensors import version


def stack_inside(wrap):
    codes = []

    def inner(x):
        frame = sys._getframe()
        while frame:
            codes.append(frame.f_code)
            frame = frame.f_back
        return x

    with torch.compiler.set_stance("force_eager"):
        wrap(inner, torch.ones(1))
    return codes


def test_restricted_views():
    h = torch.ones(4, requires_grad=True) * 2
    assert advising.is_restricted_view(h.chunk(2)[0])
    assert not advising.is_restricted_view(h[:2]) and not advising.is_restricted_view(h)


def test_set_version():
    t = torch.ones(1).add_(1)
    tensors.set_version(t, 0)
    assert version(t) == 0


def test_transformed_tensors():
    seen = []
    torch.vmap(lambda t: seen.append(advising.is_transformed(t)) or t)(torch.ones(2))
    assert seen == [True] and not advising.is_transformed(torch.ones(2))


def test_relays():
    assert advising.is_relay(F.relu.__code__) and advising.is_relay(torch.Tensor.__rsub__.__code__)
    assert not advising.is_relay(torch.nn.ReLU.forward.__code__)


def test_regions_show_on_the_stack():
    compiled = stack_inside(lambda f, x: torch.compile(f, backend="eager")(x))
    recomputed = stack_inside(lambda f, x: checkpoint(f, x, use_reentrant=False))
    assert any(map(advising.is_compile_wrapper, compiled)) and not any(map(advising.is_checkpoint, compiled))
    assert any(map(advising.is_checkpoint, recomputed)) and not any(
        map(advising.is_compile_wrapper, recomputed)
    )
