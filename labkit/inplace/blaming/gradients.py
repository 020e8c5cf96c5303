"""Writes to an incoming gradient that another branch shares.

The backward of `a + b` hands the very same tensor to both branches. If a custom backward or a hook writes to
it, the other branch gets the new values too. Autograd does not tell who else holds a gradient. So what the
writing node passes on is replaced by a copy, and whatever uses the old memory afterwards is another branch.
A node can also be handed one tensor for two of its outputs, and is then its own other branch.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from labkit.core.frames import variables_of
from labkit.core.trees import map_tensors, tensors_in
from labkit.inplace.blaming.evidence import Damage
from labkit.inplace.blaming.write_log import Held, Window, memory_of
from labkit.internals import autograd, nodes
from labkit.internals.tensors import base


def _lies_in(held: Held, t: Tensor) -> bool:
    return (
        held.window is not None and memory_of(t) is held.log.memory() and held.window.overlaps(Window.of(t))
    )


def _arguments_from_the_engine(frame: FrameType) -> list[Any]:
    """Those of the hook or the backward method that the engine has called."""
    while frame.f_back is not None and not autograd.runs_the_engine(frame.f_back):
        frame = frame.f_back
    code, variables = frame.f_code, variables_of(frame)
    count = code.co_argcount + bool(code.co_flags & inspect.CO_VARARGS)
    return [variables.get(name) for name in code.co_varnames[:count]]


def _is_or_views(t: Tensor, other: Tensor) -> bool:
    return t is other or base(t) is other


def _with_a_copy(slot: int, gradients: Sequence[Any]) -> tuple[Any, ...]:
    with autograd.unwatched():
        return tuple(g.clone() if n == slot and g is not None else g for n, g in enumerate(gradients))


class SharedGradients:
    def __init__(self, report: Callable[[Damage], None]) -> None:
        self._report = report
        self._written: list[Held] = []  # by the node that is running
        self.left_behind: list[Held] = []  # by nodes that have finished
        self._hooks = ExitStack()
        self._finished: Any = None  # the node whose hook made those writes, if the node itself had ended
        self._twins: list[Tensor] = []  # the running custom backward's gradients that share their memory
        self._written_twins: list[Tensor] = []

    def is_first_write_to_an_incoming(self, t: Tensor) -> bool:
        if autograd.current_node() is None or memory_of(t) is t or (t.is_leaf and t.requires_grad):
            return False
        if any(held.window == Window.of(t) and held.log.memory() is memory_of(t) for held in self._written):
            return False
        given = tensors_in(_arguments_from_the_engine(sys._getframe()))
        return any(memory_of(gradient) is memory_of(t) for gradient in given)

    def before_write(self, held: Held, t: Tensor) -> None:
        self._written.append(held)
        self._written_twins += [twin for twin in self._twins if _is_or_views(t, twin)]
        node, arguments = autograd.current_node(), _arguments_from_the_engine(sys._getframe())
        pair = [value for value in arguments if type(value) is tuple]
        if len(pair) == 2 and not autograd.serves_module_hooks(node):
            self._after_the_end(node, held, pair[0])
        elif not autograd.is_python_node(node):
            self._part_after(node)

    def _after_the_end(self, node: Any, held: Held, passed_on: Sequence[Any]) -> None:
        """A hook from `grad_fn.register_hook` writes. No later hook of that node can make the copies."""
        self._finished = node
        receivers = zip(node.next_functions, passed_on, strict=False)
        for (receiver, slot), gradient in receivers:
            if receiver is not None and gradient is not None and _lies_in(held, gradient):
                self._hooks.enter_context(receiver.register_prehook(functools.partial(_with_a_copy, slot)))
                break  # the hook meant this one, and any further receiver is another branch

    @property
    def has_writes(self) -> bool:
        return bool(self._written)

    def before_operator(self, tensors: Sequence[Tensor]) -> None:
        if self._finished is not None and autograd.current_node() is not self._finished:
            self._part(())
        others = [twin for twin in self._twins if all(twin is not other for other in self._written_twins)]
        for held in self._written if self._written_twins else ():
            with autograd.unwatched():
                is_read = any(_is_or_views(t, twin) and _lies_in(held, t) for t in tensors for twin in others)
                if is_read and held.changed():
                    self._twins = []
                    self._report(Damage("gradient", held, held.changed_by()))
                    return

    def _part_after(self, node: Any) -> None:
        self._hooks.enter_context(node.register_hook(lambda passed_on, _: self._part(passed_on)))

    def _part(self, passed_on: Any) -> Any:
        """A node has finished. Give the nodes after it copies of what it wrote to."""
        written, self._written, self._finished = self._written, [], None
        if not written:
            return passed_on
        with autograd.unwatched():
            changed = [held for held in written if held.changed()]
            alive = [held for held in self.left_behind if held.log.memory() is not None]
            self.left_behind = alive + changed
            return map_tensors(lambda t: t.clone() if any(_lies_in(h, t) for h in changed) else t, passed_on)

    def around_custom_backward(self, node: Any, incoming: Sequence[Any], run: Callable[..., Any]) -> Any:
        if self._finished is not None:
            self._part(())
        self.used(tensors_in(incoming))
        if autograd.serves_module_hooks(node):  # those run after the node itself
            self._part_after(node)
        incoming, memories = list(incoming), [id(memory_of(t)) for t in tensors_in(incoming)]
        if len(set(memories)) < len(memories) and not torch.is_grad_enabled():
            with autograd.unwatched():  # each gets an object of its own, so that their uses can be told apart
                incoming = map_tensors(Tensor.detach, incoming)
            self._twins = [t for t in tensors_in(incoming) if memories.count(id(memory_of(t))) > 1]
        try:
            passed_on = run(*incoming)
            self.before_operator(tensors_in(passed_on))
        finally:
            self._twins, self._written_twins = [], []
        return self._part(passed_on)

    def holders_of(self, tensors: Sequence[Tensor]) -> list[Held]:
        with autograd.unwatched():
            return [held for held in self.left_behind if any(_lies_in(held, t) for t in tensors)]

    def used(self, tensors: Sequence[Tensor]) -> None:
        for held in self.holders_of(tensors) if self.left_behind else ():
            self.left_behind.remove(held)
            self._report(Damage("gradient", held, held.changed_by()))

    @contextmanager
    def backward_pass(self, outputs: object) -> Iterator[None]:
        try:
            yield
            self._part(())
            if self.left_behind:  # a leaf may have kept the memory as its `.grad` before the write
                self.used(tensors_in([leaf.grad for leaf in nodes.leaves_behind(tensors_in(outputs))]))
        finally:
            self._written, self.left_behind, self._finished = [], [], None
            self._hooks.close()
