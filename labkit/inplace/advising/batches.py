"""Which edits are safe only at the traced batch size.

With one example, `position + x` fits into `position`, and with two it does not. A `reshape` can copy at one
size and be a view at another. So the call is traced again at another size, and the same rules are applied.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from labkit.core.call import Call
from labkit.core.devices import accelerators_of
from labkit.core.trees import map_tensors, tensors_in
from labkit.inplace.advising.expressions import Expression, Option
from labkit.internals.tensors import has_plain_memory


def _resized(call: Call, dim: int, old: int, new: int) -> Call:
    def resize(t: Tensor) -> Tensor:
        if not has_plain_memory(t) or t.dim() <= dim or t.shape[dim] != old:
            return t
        rows = torch.arange(new, device=t.device) % old
        return t.detach().index_select(dim, rows).requires_grad_(t.requires_grad)

    args, kwargs = map_tensors(resize, call.arguments)
    return replace(call, args=args, kwargs=kwargs)


def at_other_sizes(call: Call) -> Iterator[tuple[int, Call]]:
    """Batch sizes to try in turn, each with the call on its examples repeated or cut to that many."""
    tensors = [t for t in tensors_in(call.arguments) if has_plain_memory(t) and t.dim() and t.numel()]
    if not tensors:
        return
    first = max(tensors, key=lambda t: t.dim() > 1)
    dim = int(first.dim() > 2 and first.shape[0] > 1 and first.shape[1] == 1)  # sequences may come first
    old = first.shape[dim]
    # Cutting rows can leave an index that points past the end, which on a GPU would stop the device for good.
    for new in [1, old + 1] if old > 1 and not accelerators_of(tensors) else [old + 1]:
        yield new, _resized(call, dim, old, new)


def may_broadcast(expression: Expression, option: Option) -> bool:
    """Without a second trace: whether the other operand could widen a dimension of size 1."""
    return any(operand.narrow for operand in expression.seen(option))
