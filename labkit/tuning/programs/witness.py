"""Notes what a program's models are given, its losses, its gradients and its updates.

In each optimizer's first updates the real gradients are noted and then replaced, as `updates` explains. So
both programs still have the same weights afterwards, and each of those steps can be compared closely.
"""

from __future__ import annotations

import math
import pickle
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from labkit.core.devices import CPU, about
from labkit.core.trees import device_of, tensors_in
from labkit.edits.proof import Values, values_of
from labkit.internals import dynamo, training
from labkit.internals.nodes import leaves_behind
from labkit.internals.tensors import has_plain_memory, plainly
from labkit.recording.data import Marker
from labkit.recording.frames import Ownership
from labkit.tuning.checking import BUFFERS, GRADIENTS, OUTPUTS, STEPS, WEIGHTS, nudge
from labkit.tuning.programs.evidence import Evidence, Glimpse, Where
from labkit.tuning.programs.stopwatch import Stopwatch, Window
from labkit.tuning.survey import Survey, random_state
from labkit.tuning.updates import SameGradients, gradient_of

CALLS_IN_A_STEP = 4  # whose arguments are noted
CALLS_WITH_OUTPUTS = 16  # of a program that does not train
ELEMENTS = 256  # of each argument
LAST_POSITION = " at its last position"


def _spaced(t: Tensor) -> Tensor:
    """The stride shares no factor with the shape, or it might meet only the black border of each image."""
    stride = max(t.numel() // ELEMENTS, 1)
    while math.gcd(stride, t.numel()) > 1:
        stride += 1
    return t.reshape(-1)[::stride].clone()


def _as_array(t: Tensor) -> np.ndarray:
    return (t.float() if t.is_floating_point() else t).cpu().resolve_conj().numpy()


def _digest(states: list[Any]) -> int:
    return zlib.crc32(pickle.dumps([s.numpy().tobytes() if isinstance(s, Tensor) else s for s in states]))


class Witness(Stopwatch):
    """`sizes` are the plain run's. With `is_nudged`, each model's weights first move by a rounding error."""

    def __init__(self, window: Window, sizes: dict[str, float], is_nudged: bool = False) -> None:
        super().__init__(window)
        self._sizes, self._is_nudged = sizes, is_nudged

    def listens_for(self) -> set[Marker]:
        return {Marker.MODEL, Marker.BACKWARD, Marker.OPTIMIZER}

    def start(self, outside: FrameType, ownership: Ownership, end: Callable[[], NoReturn]) -> None:
        super().start(outside, ownership, end)
        self.models: dict[nn.Module, str] = {}  # with the names that messages give them
        self.updates: Counter[Optimizer] = Counter()
        self.device = CPU
        self._same = SameGradients({}, noted_updates=STEPS)
        self._same.sizes |= self._sizes
        self._found = Evidence(first_steps={aspect: {} for aspect in (OUTPUTS, GRADIENTS, BUFFERS, WEIGHTS)})
        self._calls: Counter[int] = Counter()
        self._by_hand: list[Tensor] = []  # the weights of a program that has no optimizer
        # These stay on their device until the end, since reading one would make the program wait for it.
        self._data: dict[Where, tuple[tuple[int, ...], Tensor, Tensor | None]] = {}
        self._losses: dict[int, list[Tensor]] = defaultdict(list)
        self.hooks.enter_context(
            training.before_optimizer_steps(lambda *a: self.look(self._before_update, *a))
        )

    @property
    def _running_step(self) -> int:
        """A model call that marks a step has been counted already. Any other marker is yet to come."""
        return self.step + (self.window.marker is not Marker.MODEL)

    @plainly()
    def before_call(self, model: nn.Module, caller: FrameType, arguments: dict[Any, Any]) -> None:
        if (model := dynamo.uncompiled(model)) not in self.models:
            self._meet(model)
        self._calls[step := self._running_step] += 1
        for name, value in arguments.items() if self._calls[step] <= CALLS_IN_A_STEP else ():
            for number, t in enumerate(tensors_in(value)[:4]):
                if t.grad_fn is None and has_plain_memory(t) and t.numel():
                    newest = None if t.is_floating_point() or not t.dim() else _spaced(t[..., -1])
                    where = Where(step, self._calls[step], f"{name}" + f"[{number}]" * bool(number))
                    self._data[where] = tuple(t.shape), _spaced(t.detach()), newest

    def _meet(self, model: nn.Module) -> None:
        kind = type(model).__name__
        namesakes = sum(name.partition("#")[0] == kind for name in self.models.values())
        self.models[model] = kind + f"#{namesakes + 1}" * bool(namesakes)
        self.device = device_of(model) if self.device == CPU else self.device
        if self._is_nudged:
            kind = self.device.type
            is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
            step = Survey(
                [model], device=self.device, autocast_to=torch.get_autocast_dtype(kind) if is_cast else None
            )
            nudge([weight for weight in model.parameters() if not nn.parameter.is_lazy(weight)], step)

    def after_call(self, model: nn.Module, caller: FrameType, output: Any) -> None:
        found = self._found
        # Asking is slow, and a step may make thousands of calls. So ask after calls 1, 2, 4, 8 and so on.
        if self._calls[self._running_step].bit_count() == 1:
            found.peak_bytes = max(found.peak_bytes, about(self.device).bytes_in_use())
        if self.window.marker is Marker.MODEL and (call := self._calls.total()) <= CALLS_WITH_OUTPUTS:
            for number, t in enumerate(tensors_in(output)[:4]):
                label = f"output {number + 1} of call {call}"
                found.first_steps[OUTPUTS] |= values_of(label, t)
                if t.dim() == 3:
                    found.first_steps[OUTPUTS] |= values_of(label + LAST_POSITION, t.detach()[:, -1:])

    def before_backward(self, outputs: Any) -> None:
        roots = tensors_in(outputs)
        self._losses[self.step + 1] += [t.detach().float().sum() for t in roots if t.numel() == 1]
        if self.window.marker is Marker.BACKWARD and self.step == 0 and not self._by_hand:
            self._by_hand = [w for model in self.models for w in model.parameters()] or list(
                leaves_behind(roots)
            )
            self._found.start |= self._weights(self._by_hand)
        elif self.window.marker is Marker.BACKWARD and self.step == STEPS:
            self._found.first_steps[WEIGHTS] = self._weights(self._by_hand)

    def after_backward(self) -> None:
        for weight in self._by_hand if self.step == 0 else ():
            self._found.first_steps[GRADIENTS] |= gradient_of(self._same.labels[id(weight)], weight.grad)

    def _weights(self, weights: Iterable[Tensor]) -> Values:
        """A weight whose name the plain run did not have takes that of the weight in its position."""
        names = {
            id(weight): f"`{name}.{path}`".replace("_orig_mod.", "")
            for model, name in reversed(self.models.items())
            for path, weight in model.named_parameters()
        }
        labels, plain, found = self._same.labels, list(self._sizes), Values()
        for weight in weights:
            label = names.get(id(weight), f"weight {len(labels) + 1}")
            is_renamed = label not in self._sizes and len(labels) < len(plain)
            label = labels.setdefault(id(weight), plain[len(labels)] if is_renamed else label)
            found |= values_of(f"the update of {label}", weight)
        return found

    def _weights_of(self, optimizer: Optimizer) -> Values:
        return self._weights(
            w for group in optimizer.param_groups for w in group["params"] if w.requires_grad
        )

    def _before_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rates = self._found.rates.setdefault(self.step + 1, set())
        rates.update(
            float(f"{float(group['lr']):.5g}") for group in optimizer.param_groups if group.get("lr")
        )
        if self.updates[optimizer] >= STEPS:
            return None
        if not callable(closure := kwargs.get("closure", args[1] if len(args) > 1 else None)):
            self._note_start(optimizer)
            return self._same.before_step(optimizer, args, kwargs)

        def closure_then_note() -> Any:  # the model is first met in the closure, as under Lightning
            loss = closure()
            self._note_start(optimizer)
            return loss

        if isinstance(optimizer, torch.optim.LBFGS):  # its line search needs the real gradients
            return (optimizer,), {"closure": closure_then_note}
        return self._same.before_step(optimizer, (optimizer,), {"closure": closure_then_note})

    def _note_start(self, optimizer: Optimizer) -> None:
        if not self.updates[optimizer]:
            self._found.start = self._weights_of(optimizer) | self._found.start

    def after_update(self, optimizer: Optimizer) -> None:
        self.updates[optimizer] += 1
        if self.updates[optimizer] > STEPS:
            return
        self._found.first_steps[WEIGHTS] |= self._weights_of(optimizer)
        for model, name in self.models.items() if self.step < STEPS else ():
            for path, buffer in model.named_buffers():
                label = f"the buffer `{name}.{path}`".replace("_orig_mod.", "")
                self._found.first_steps[BUFFERS] |= values_of(label, buffer)

    def finish(self) -> Any:
        found = self._found
        found.times, found.random_state = super().finish(), _digest(random_state())
        found.first_steps[GRADIENTS] |= self._same.real
        found.sizes = {label: self._same.sizes.get(label, 0.0) for label in self._same.labels.values()}
        found.losses = {step: sum(map(float, own)) for step, own in self._losses.items() if own}
        for step in filter(found.losses.__contains__, range(1, STEPS + 1)):
            found.first_steps[OUTPUTS] |= values_of(f"the loss of step {step}", found.losses[step])
        for where, (shape, elements, newest) in self._data.items():
            found.data[where] = Glimpse(
                shape, _as_array(elements), None if newest is None else _as_array(newest)
            )
        return found
