"""The tensor memory that a call can reach, and what each block of it is for."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from labkit.core.devices import CPU
from labkit.core.reach import Found, Walk, instances, names_of_tensors
from labkit.core.trees import describe, tensor_bytes, tensors_in
from labkit.core.values import grad_of
from labkit.internals import nodes
from labkit.internals.base import replaced
from labkit.internals.tensors import blocks_of, is_fake, is_imaginary, packed_tensors, plainly, storage_key
from labkit.memory.result import Block, Kind
from labkit.units import format_bytes, listed

Address = tuple[torch.device, int]

DATA_OBJECTS = 10_000  # in long collections. Each takes about 0.1 ms


class Known(NamedTuple):
    block: Block
    storage: Callable[[], torch.UntypedStorage | None]  # a weak reference


class Inventory(NamedTuple):
    """`blocks` keeps no memory alive. `trainable` does, so `watch` empties it before the call."""

    blocks: dict[Address, Known]
    trainable: list[Tensor]
    left_out: list[str]  # collections that were too long to look into
    imaginary: list[str]  # tensors that have no memory

    def watch(
        self,
        released: Callable[[Address], object],
        has_gradient: Callable[[Tensor], None],
        watching: ExitStack,
    ) -> None:
        """`on_release`, and call `has_gradient` with each trainable tensor whose gradient has come."""
        self.on_release(released, watching)
        while self.trainable:
            watching.enter_context(self.trainable.pop().register_post_accumulate_grad_hook(has_gradient))

    def on_release(self, released: Callable[[Address], object], watching: ExitStack) -> None:
        """Until `watching` is closed, call `released` when one of the blocks is freed."""
        addresses: weakref.WeakKeyDictionary[Any, Address] = weakref.WeakKeyDictionary()
        for address, known in self.blocks.items():
            if (storage := known.storage()) is not None:
                addresses[storage] = address
                watching.callback(weakref.finalize(storage, released, address).detach)

        def wrap(resize: Any) -> Any:
            def resize_(storage: torch.UntypedStorage, size: int) -> Any:
                """This is how sharded training frees weights. Any new size gets a new block."""
                resized = resize(storage, size)
                if (address := addresses.pop(storage, None)) is not None:
                    released(address)
                return resized

            return resize_

        watching.enter_context(replaced(torch.UntypedStorage, "resize_", wrap))


def address_of(block: Tensor) -> Address:
    """A fake tensor has no memory, so a negative number that is its storage's own stands in."""
    return block.device, -storage_key(block) if is_fake(block) else block.untyped_storage().data_ptr()


def addresses_of(tensors: Iterable[Tensor]) -> list[Address]:
    with plainly():
        return [address_of(block) for t in tensors for block in blocks_of(t)]


def take_inventory(roots: dict[str, Any]) -> Inventory:
    with plainly():
        return inventory_of(Walk(data_objects=DATA_OBJECTS).from_roots(roots))


def inventory_of(found: list[Found]) -> Inventory:
    with plainly():
        tensors = instances(Tensor, found)
        modules, optimizers = instances(nn.Module, found), instances(torch.optim.Optimizer, found)
        graph = nodes.nodes_behind(nodes.roots_of(tensors))
        # A block has the first of these kinds that fits: a weight that is saved for backward is a weight.
        kinds: dict[Kind, list[Tensor]] = {
            "weights": [
                *(t for t in tensors if isinstance(t, nn.Parameter)),
                *(t for module in modules for t in module.buffers(recurse=False)),
                *tensors_in([optimizer.param_groups for optimizer in optimizers]),
            ],
            "gradients": tensors_in([grad_of(t) for t in tensors]),
            "optimizer state": tensors_in([optimizer.state for optimizer in optimizers]),
            "inputs and others": [t for t in tensors if t.is_leaf],
            "saved activations": [t for node in graph for t in nodes.saved_by(node)],
        }
        blocks: dict[Address, Known] = {}
        names = names_of_tensors(found)
        views: dict[Address, dict[int, Tensor]] = defaultdict(dict)  # the block is named after the first
        for kind, members in [*kinds.items(), ("inputs and others", tensors)]:
            for t in members:
                for part in blocks_of(t):
                    storage, address = part.untyped_storage(), address_of(part)
                    if storage.nbytes() and part is t:
                        views[address][id(t)] = t
                    if storage.nbytes() and address not in blocks:
                        name = f"{names.get(id(t), '')} {describe(t)}".strip()
                        blocks[address] = Known(Block(kind, storage.nbytes(), name), weakref.ref(storage))
        for address, sharing in views.items():
            known, (first, *others) = blocks[address], sharing.values()
            remark = _remark(first, known.block.nbytes, [names[id(t)] for t in others if names.get(id(t))])
            blocks[address] = known._replace(block=replace(known.block, remark=remark))
        _count_overlaps_once(blocks)
        for item in found:
            if packed := tensors_in(packed_tensors(item.obj)):
                block = Block("weights", sum(map(tensor_bytes, packed)), f"{item.path} {describe(packed[0])}")
                blocks[CPU, id(item.obj)] = Known(block, lambda: None)
        return Inventory(
            blocks,
            trainable=[t for t in tensors if t.is_leaf and t.requires_grad and not nn.parameter.is_lazy(t)],
            left_out=[item.path for item in found if item.nature == "too large to look into"],
            imaginary=[names.get(id(t), "") for t in tensors if is_imaginary(t)],
        )


def _remark(t: Tensor, storage_bytes: int, others: list[str]) -> str:
    """Why a storage has another size than the tensor that it is named after. `others` share it."""
    own = tensor_bytes(t)
    if own == storage_bytes:
        return ""
    if own > storage_bytes:
        return f"a view that repeats these bytes, and would take {format_bytes(own)} as a copy"
    if not others:
        return f"a view of {format_bytes(own)}, which keeps this whole storage alive"
    named = others if len(others) <= 3 else [*others[:2], f"{len(others) - 2:,} more"]
    return f"a view of {format_bytes(own)}, which shares this storage with {listed(named)}"


def _count_overlaps_once(blocks: dict[Address, Known]) -> None:
    """Tensors made from views of one NumPy array each have a storage of their own over its memory."""
    end = 0
    for address in sorted(address for address in blocks if address[0] == CPU and address[1] > 0):
        known, start = blocks[address], address[1]
        if start < end:
            own = max(start + known.block.nbytes - end, 0)
            remark = "the rest of it is memory that another tensor shares, and counts there"
            blocks[address] = known._replace(block=replace(known.block, nbytes=own, remark=remark))
        end = max(end, start + known.block.nbytes)
