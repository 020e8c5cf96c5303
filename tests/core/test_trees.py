from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from labkit.core.trees import describe, device_of, map_tensors, tensors_in
from labkit.core.values import clone_tree

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Box:
    content: object


@given(st.permutations(range(3)), st.integers(0, 2), st.integers(1, 3), st.booleans())
def test_a_clone_has_the_same_values_and_strides_in_other_memory(order, start, step, expanded):
    x = torch.arange(120.0).view(4, 5, 6).permute(order)[start::step]
    x = x[:, :1].expand(x.shape) if expanded else x
    twin = clone_tree(x)
    assert torch.equal(twin, x) and twin.stride() == x.stride()
    assert twin.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


def test_aliases_stay_aliases():
    x = torch.zeros(100)
    a, b, c = clone_tree([x, x, x[90:]])
    a += 1
    assert a is b and c.all() and not x.any()


def test_a_small_slice_does_not_copy_its_whole_storage():
    assert clone_tree(torch.zeros(10_000)[5000:5002]).untyped_storage().nbytes() < 100


def test_leaves_stay_leaves_and_intermediates_can_be_overwritten():
    leaf = torch.ones(2, requires_grad=True)
    twin, middle = clone_tree((leaf, leaf * 2))
    (twin + middle.mul_(3)).sum().backward()
    assert twin.grad is not None and leaf.grad is None


def test_containers_keep_their_types():
    x = torch.ones(1)
    tree = map_tensors(torch.neg, {"a": Pair(x, [Box(x)]), "b": "text"})
    assert tree["a"].right[0].content == -1 and tree["b"] == "text"
    assert len(tensors_in(tree)) == 2


@pytest.mark.parametrize("x", [torch.eye(2).to_sparse(), torch.empty(0, 2), torch.ones(2, device="meta")])
def test_unusual_tensors(x):
    twin = clone_tree(x)
    assert (describe(twin), twin.layout, device_of([twin])) == (describe(x), x.layout, x.device)
