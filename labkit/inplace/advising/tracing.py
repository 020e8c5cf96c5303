"""Watches one call at three levels: Python's torch calls, the dispatcher, and what autograd saves."""

from __future__ import annotations

import gc
import inspect
import itertools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from labkit.core.call import Call
from labkit.core.frames import Line, is_users
from labkit.core.interrupts import raise_if_interrupted
from labkit.core.repeats import Repeats
from labkit.core.trees import tensor_bytes, tensors_in
from labkit.inplace.advising import operators
from labkit.inplace.advising.records import Hazard, Memory, Operand, Run, Trace, Twin, Use
from labkit.inplace.advising.rules import is_ordinary, misfit, stride_change
from labkit.internals.advising import is_checkpoint, is_compile_wrapper, is_relay, is_restricted_view
from labkit.internals.dispatch import DispatchMode, op_name
from labkit.internals.tensors import base

_ACTIVATIONS = inspect.getfile(nn.ReLU)
_CALLERS = Hazard("caller", "is the caller's tensor")
_PARAMETER = Hazard("parameter", "is a parameter")
_BUFFER = Hazard("parameter", "is a module's buffer")
_OUTSIDE = Hazard("outside", "was not allocated by this call (a global, an attribute or NumPy's memory)")
_SPECIAL = Hazard("opaque", "is not an ordinary dense tensor")
_REGIONS = {
    "checkpoint": "is used inside a checkpoint, which runs again during backward",
    "compiled": "is used by compiled or scripted code, which decides for itself what to save",
}
_LIMITS = {
    "checkpoint": "Nothing inside a checkpoint is edited, since it runs again during backward.",
    "compiled": "Part of the call is compiled or scripted. Nothing that it touches is edited: "
    "pass the plain Python function for advice on it.",
}


class _Functions(TorchFunctionMode):
    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.tracer.function(func, args, kwargs or {}, sys._getframe(1))


class _Operators(DispatchMode):
    supports_higher_order_operators = True  # such as `torch.cond`, which would otherwise raise

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.tracer.operator(func, args, kwargs or {})


class _Tracer:
    def __init__(self, repeats: Repeats) -> None:
        self.snapshot, self.trace = repeats.snapshot, Trace()
        # A weak reference frees the data but keeps the address, so that no two storages share a key.
        self.memories: dict[StorageWeakRef, Memory] = {}
        self.borrowed: dict[int, Tensor] = {}  # arguments and views of the user's, which need no backup
        self.tick = 0
        self.line: Line | None = None
        self.in_function = self.busy = False

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        before, self.busy = self.busy, True
        try:
            yield
        finally:
            self.busy = before

    def memory(self, t: Tensor, owner: Hazard | None = _OUTSIDE) -> Memory:
        """The record of `t`'s storage. `owner` counts only if the storage is new to the trace."""
        if not is_ordinary(t, or_subclass=True):
            return Memory(_SPECIAL)
        key = StorageWeakRef(t.untyped_storage())
        if key not in self.memories:
            self.memories[key] = Memory(_PARAMETER if isinstance(t, nn.Parameter) else owner)
        return self.memories[key]

    def use(self, tensors: list[Tensor]) -> None:
        for t in tensors:
            memory = self.memory(t)
            if memory.owner is None:
                memory.uses.append(Use(self.tick, self.line, id(t)))
            elif memory.owner is not _SPECIAL and id(t) not in self.borrowed and not self.snapshot.has(t):
                self.snapshot.add({"a tensor": t})  # one that no walk has found

    def hide(self, tensors: list[Tensor], kind: Any, text: str) -> None:
        for memory in map(self.memory, tensors):
            memory.hidden = memory.hidden or Hazard(kind, text, self.line)

    def look_around(self, frame: FrameType | None) -> tuple[FrameType | None, str | None]:
        """Move on to the next call. Returns the user's innermost frame and the special region it is in."""
        user = region = None
        while frame is not None and frame.f_code is not trace_call.__code__:
            code = frame.f_code
            if is_compile_wrapper(code):
                region = "compiled"
            elif is_checkpoint(code):
                region = region or "checkpoint"
            elif user is None and is_users(frame):
                user = frame
            frame = frame.f_back
        self.tick += 1
        raise_if_interrupted()
        self.line = Line(user.f_code.co_filename, user.f_lineno) if user else None
        return user, region

    def enter_region(self, region: str, tensors: list[Tensor]) -> None:
        self.hide(tensors, "opaque", _REGIONS[region])
        self.trace.notes[_LIMITS[region]] = None

    def function(self, func: Any, args: Any, kwargs: dict[str, Any], caller: FrameType) -> Any:
        name = operators.name_of(func)
        if self.busy or self.in_function or name in operators.METADATA:
            return func(*args, **kwargs)
        with self.unwatched():
            user, region = self.look_around(caller)
            inputs = tensors_in((args, kwargs))
            self.use(inputs)
            self.mark(name, inputs, bool(kwargs.get("inplace")))
            self.trace.ran_backward |= name == "backward" or func is torch.autograd.grad
        self.in_function = True
        try:
            result = func(*args, **kwargs)
        finally:
            self.in_function = False
        with self.unwatched():
            outputs = tensors_in(result)
            given = set(map(self.memory, inputs))
            shares = any(self.memory(t) in given for t in outputs)
            self.borrowed.update((id(t), t) for t in outputs if self.memory(t).owner not in (None, _SPECIAL))
            if (
                not shares
                and inputs
                and isinstance(result, Tensor)
                and operators.MAY_RETURN_INPUT.fullmatch(name)
            ):
                self.join(name, inputs[0], result)
            self.trace.recorded_graph |= any(not t.is_leaf for t in outputs)
            if region:
                self.enter_region(region, inputs + outputs if region == "compiled" else inputs)
            if not all(map(is_ordinary, outputs)):
                self.hide(inputs, "opaque", "may share memory with the special tensor made at {line}")
            if not operators.is_pointwise(name.removesuffix("_")):
                if outputs:
                    self.trace.outline.append((name, shares, self.line))
            elif user and operators.is_pointwise(name) and isinstance(result, Tensor) and not shares:
                self.record(func, name, args, kwargs, result, caller, user)
        return result

    def join(self, name: str, source: Tensor, copy: Tensor) -> None:
        """This call made a copy, and another might not. So either may be overwritten only if both may."""
        original, twin = self.memory(source), self.memory(copy)
        original.twins.append(Twin(twin, name, self.line))
        twin.twins.append(Twin(original, name, self.line))
        if is_ordinary(source) and (0 in source.stride() or is_restricted_view(source)):
            self.hide([copy], "alias", f"may be a view that cannot be written, since `{name}` need not copy")

    def mark(self, name: str, inputs: list[Tensor], flagged: bool) -> None:
        if name in operators.EXPORTS:
            self.hide(inputs, "alias", f"has a live alias outside torch, made by {name} at {{line}}")
        elif name in operators.GRAPH_TIES:
            self.hide(inputs, "autograd", f"has its gradient watched through {name} at {{line}}")
        elif name in operators.RESHAPES and inputs:
            text = "would be the same object as the result, whose shape or flags change at {line}"
            self.memory(inputs[0]).reshaped = Hazard("alias", text, self.line)
        elif inputs and (name.endswith("_") or flagged) and operators.is_pointwise(name.removesuffix("_")):
            self.trace.writes_to_saved += self.memory(inputs[0]).saved is not None

    def record(
        self, func: Any, name: str, args: Any, kwargs: Any, result: Tensor, caller: Any, user: FrameType
    ) -> None:
        while is_relay(caller.f_code):
            caller = caller.f_back
        in_module = caller.f_code.co_filename == _ACTIVATIONS
        if caller is not user and not in_module:
            return
        operands = tuple(
            Operand(
                self.memory(t),
                id(t),
                misfit(t, [*args, *kwargs.values()], result),
                stride_change(t, result),
                base(t) is not None and result.requires_grad,
                is_ordinary(t)
                and 1 in t.shape[:2]
                and sum(isinstance(a, Tensor) and a.dim() > 0 for a in args) > 1,
            )
            if isinstance(t, Tensor)
            else None
            for t in args[:2]
        )
        size = tensor_bytes(result)
        run = Run(
            self.tick,
            func,
            name,
            len(args),
            frozenset(kwargs),
            operands,
            self.memory(result),
            size,
            in_module,
        )
        self.trace.runs.setdefault((user.f_code.co_filename, user.f_code, user.f_lasti), []).append(run)

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.busy:
            return func(*args, **kwargs)
        with self.unwatched():
            inputs = tensors_in((args, kwargs))
            if not self.in_function:
                self.look_around(sys._getframe())
            if op_name(func) == "aten.lift_fresh" and inputs[0].untyped_storage().resizable():
                self.memory(inputs[0], owner=None)  # `torch.tensor` allocates unseen; `from_numpy` borrows
            self.use(inputs)
            result = func(*args, **kwargs)
            outputs = tensors_in(result)
            given = set(map(self.memory, inputs))
            made = [t for t in outputs if self.memory(t, owner=None) not in given]
            self.borrowed.update((id(t), t) for t in outputs if self.memory(t).owner not in (None, _SPECIAL))
            if made and not self.in_function:  # no Python call asked for this, so TorchScript or C++ did
                self.enter_region("compiled", inputs + outputs)
        return result

    def save(self, t: Tensor) -> Tensor:
        with self.unwatched():
            if not self.in_function:  # a custom Function saves after its forward has returned
                self.look_around(sys._getframe())
            memory = self.memory(t)
            memory.saved = memory.saved or Hazard("saved", "is saved for backward by {line}", self.line)
            return t.detach()  # holding `t` itself would make a cycle through its own grad_fn

    def find_survivors(self) -> None:
        operands = itertools.chain.from_iterable(r.operands for rs in self.trace.runs.values() for r in rs)
        open_cases = {o.memory for o in operands if o and not (o.memory.owner or o.memory.saved)}
        open_cases |= {twin.memory for memory in open_cases for twin in memory.possible_aliases()}
        if any(memory in open_cases and not key.expired() for key, memory in self.memories.items()):
            gc.collect()
        for key, memory in self.memories.items():
            memory.survives = not key.expired()


def trace_call(repeats: Repeats, other: Call | None = None, *, watch_saving: bool = True) -> Trace:
    call, tracer = repeats.fresh(other), _Tracer(repeats)
    for t in tensors_in(call.arguments):
        tracer.memory(t, _CALLERS)
        tracer.borrowed[id(t)] = t
    for module in repeats.modules:
        for t in module.buffers(recurse=False):
            tracer.memory(t, _BUFFER)
    with ExitStack() as watching:
        if watch_saving:
            watching.enter_context(torch.autograd.graph.saved_tensors_hooks(tracer.save, lambda t: t))
        with _Functions(tracer), _Operators(tracer):
            result = call.run()
    tracer.find_survivors()  # while all that the call returned or stored is still alive
    del result
    return tracer.trace
