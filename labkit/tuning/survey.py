"""What a step runs: its models and optimizers, its device, and the modes that it has switched on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from labkit.core.devices import CPU
from labkit.core.frames import is_labkit
from labkit.core.reach import instances
from labkit.core.repeats import Repeats
from labkit.core.settings import random_generators
from labkit.core.trees import device_of, tensors_in
from labkit.core.values import identical
from labkit.internals import autograd

if TYPE_CHECKING:
    from labkit.tuning.programs.source import Source

_LOSSES = nn.MSELoss.__module__


@dataclass
class Survey:
    models: list[nn.Module] = field(default_factory=list)  # the outermost modules that ran, without losses
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)  # those that stepped
    device: torch.device = CPU
    trains: bool = False  # a backward pass ran
    draws: bool = False  # it took numbers from a global random generator
    returns_a_loss: bool = False  # a single number that backward could start from
    is_compiled: bool = False
    in_inference_mode: bool = False
    autocast_to: torch.dtype | None = None
    codes: list[CodeType] = field(default_factory=list)  # of every function that it runs
    program: Source | None = None  # if the step is one of a whole program

    @property
    def work(self) -> str:
        """What one call does, in words."""
        if not self.trains:
            whole = ", so a whole training step will gain another amount" * self.returns_a_loss
            return f"a forward pass alone, with no backward pass or optimizer step{whole}"
        return (
            "forward, backward and the optimizer's step"
            if self.optimizers
            else "forward and backward, with no optimizer step"
        )

    def layers(self, kind: Any = nn.Module) -> list[Any]:
        found = dict.fromkeys(layer for model in self.models for layer in model.modules())
        return [layer for layer in found if isinstance(layer, kind)]

    def models_with(self, kind: Any) -> list[nn.Module]:
        return [model for model in self.models if any(isinstance(layer, kind) for layer in model.modules())]


def outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {id(part) for module in modules for part in module.modules() if part is not module}
    return [module for module in modules if id(module) not in inner and type(module).__module__ != _LOSSES]


def random_state() -> list[Any]:
    return [generator.read() for generator in random_generators()]


def survey(repeats: Repeats) -> Survey:
    """Run the step once, and watch."""
    step, module_call = Survey(), autograd.module_call_code()
    step.device = device_of(repeats.call.arguments, repeats.tensors)
    known = repeats.modules  # one that the step builds anew each time is out of any remedy's reach
    called: set[int] = set()
    codes: dict[int, CodeType] = {}

    def notice(frame: FrameType) -> None:
        if not is_labkit(frame.f_code.co_filename):
            codes[id(frame.f_code)] = frame.f_code
        step.is_compiled |= autograd.is_compiled_call(frame)
        if frame.f_code is module_call:
            called.add(id(frame.f_locals["self"]))
            step.in_inference_mode |= torch.is_inference_mode_enabled()
            if torch.amp.is_autocast_available(kind := step.device.type) and torch.is_autocast_enabled(kind):
                step.autocast_to = torch.get_autocast_dtype(kind)
        elif (optimizer := autograd.stepping_optimizer(frame)) and optimizer not in step.optimizers:
            step.optimizers.append(optimizer)

    @contextmanager
    def backward(_: object) -> Iterator[None]:
        step.trains = True
        yield

    repeats.snapshot.restore()
    before = random_state()
    with autograd.around_backward(backward):
        result = repeats.learn(also=notice)
    step.draws = not identical(random_state(), before)
    step.returns_a_loss = any(t.requires_grad and t.dim() == 0 for t in tensors_in(result))
    # Compiled code hides its calls, and runs in place of the functions that it was made from.
    codes |= {id(fn.__code__): fn.__code__ for fn in instances(FunctionType, repeats.snapshot.found)}
    step.codes = [code for code in codes.values() if not is_labkit(code.co_filename)]
    step.models = outermost([module for module in known if step.is_compiled or id(module) in called])
    return step
