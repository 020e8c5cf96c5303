"""`forecast`: the footprint of a step that is run on fake tensors, which take no memory."""

from __future__ import annotations

import re
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from labkit.core.call import Call, require_callable
from labkit.core.devices import about
from labkit.core.frames import Line, callable_name, is_users, locate, user_frame
from labkit.core.interrupts import guarded, run_interruptibly
from labkit.core.reach import CACHED_FUNCTION
from labkit.core.settings import preserved_state
from labkit.core.snapshot import restoring
from labkit.core.trees import tensors_in
from labkit.internals import autograd
from labkit.internals.fakes import CannotFake, fake_tensors
from labkit.internals.profiler import AllocatorEvent
from labkit.memory.counting import summed_up
from labkit.memory.inventory import Address, Inventory, address_of, addresses_of, take_inventory
from labkit.memory.recording import Are, Fact, Freed, Ran, saved_behind
from labkit.memory.result import Footprint

WHAT_A_CARD_ADDS = (
    "This counts tensors only. A real card also holds the CUDA context, the workspaces of cuBLAS and cuDNN, "
    "and free pieces that are too small to use (fragmentation). A forecast cannot know those, so leave room."
)
ON_THE_CPU = (
    "The model was built on the CPU, so these are the CPU's operators. A GPU's can keep other tensors. There "
    "an optimizer also makes temporaries for all weights at once, unless it has `fused=True`."
)
_NO_SUCH_DEVICE = (
    "asks for a GPU, and this machine has none. Build on the CPU, where tensors take the same bytes."
)


class CannotForecast(ValueError):
    """The code cannot run on tensors that have no values."""


class _Record:
    """What an allocator would have reported during the step, with the marks that `footprint` makes."""

    def __init__(self) -> None:
        self.events: list[AllocatorEvent | Fact] = []
        self._watching: ExitStack | None = None
        self._thread = threading.get_ident()  # a GPU's backward pass runs on another
        self._live: set[Address] = set()
        self._walked: set[int] = set()

    def allocated(self, operator: str, blocks: list[Tensor]) -> None:
        if blocks[0].is_cuda and not about("cuda").count():
            raise CannotFake(_NO_SUCH_DEVICE)
        if self._watching is None:
            return
        for block in blocks:
            storage, address = block.untyped_storage(), address_of(block)
            if storage.nbytes() and address not in self._live:
                self._live.add(address)
                self.events.append(
                    event := AllocatorEvent(0, address[1], storage.nbytes(), address[0], operator)
                )
                self._watching.callback(weakref.finalize(storage, self._released, event).detach)
        frame = user_frame(sys._current_frames()[self._thread])
        self.events.append(Ran(frame and Line(frame.f_code.co_filename, frame.f_lineno)))

    def _released(self, allocation: AllocatorEvent) -> None:
        self._live.remove((allocation.device, allocation.pointer))
        self.events.append(allocation._replace(nbytes=-allocation.nbytes, operator=""))

    def _note_graph(self, outputs: Any) -> None:
        self.events.append(Are("saved activations", saved_behind(tensors_in(outputs), self._walked)))

    @contextmanager
    def _backward(self, outputs: Any) -> Iterator[None]:
        self._note_graph(outputs)
        yield

    def _gradient(self, leaf: Tensor) -> None:
        self.events.append(Are("gradients", addresses_of(tensors_in(leaf.grad))))

    def run(self, step: Callable[[], Any], before: Inventory) -> Any:
        with ExitStack() as self._watching:
            self._watching.callback(setattr, self, "_watching", None)
            self._watching.enter_context(autograd.around_backward(self._backward))
            before.watch(lambda address: self.events.append(Freed(address)), self._gradient, self._watching)
            self._note_graph(result := run_interruptibly(step))
        return result


def _lines_of(error: BaseException) -> str:
    """The innermost line of the user's, and the outermost if that is in another file, such as a library's."""
    steps = traceback.walk_tb(error.__traceback__)
    lines = [locate(frame.f_code.co_filename, line) for frame, line in steps if is_users(frame)]
    if not lines:
        return "A line inside torch"
    outer = next(line for line in reversed(lines) if line.filename == lines[0].filename)
    called = f", called from {outer.place}," * (outer != lines[-1])
    return f"`{lines[-1].text}` at {lines[-1].place}{called}"


@contextmanager
def _refusing_clearly() -> Iterator[None]:
    try:
        yield
    except CannotFake as error:
        raise CannotForecast(f"{_lines_of(error)} {error}") from None
    except Exception as error:
        # Each build of torch has its own words, and its own kind of error, for a GPU that is not there.
        if not about("cuda").count() and re.search("cuda|nvidia", str(error), re.IGNORECASE):
            raise CannotForecast(f"{_lines_of(error)} {_NO_SUCH_DEVICE}") from error
        error.add_note("This happened on a forecast's fake tensors, where a few operators take fewer dtypes.")
        raise


@contextmanager
def _emptying_caches(reached: list[Any]) -> Iterator[None]:
    """A `functools.cache` cannot be put back, and would hand fake tensors to later real runs."""
    cached = {fn: fn.cache_info().misses for fn in reached if type(fn) is CACHED_FUNCTION}
    try:
        yield
    finally:
        for fn in (fn for fn, misses in cached.items() if fn.cache_info().misses != misses):
            fn.cache_clear()


def _steady_step(call: Call, record: _Record) -> Footprint:
    step = call.run()
    if not callable(step):
        raise TypeError(
            f"{call.name} must return the step, a function that takes no arguments, and it returned a "
            f"{type(step).__name__}. End it with `return step`, and not `return step()`."
        )
    run_interruptibly(step)  # the first step makes the optimizer's state
    before = take_inventory({"": step})
    result = record.run(step, before)
    after = take_inventory({"": step})
    del result
    found = summed_up(f"the step of {callable_name(call.fn)}", record.events, before, after)
    return replace(
        found,
        is_forecast=True,
        notes=(*found.notes, WHAT_A_CARD_ADDS, *[ON_THE_CPU] * (found.device == "cpu")),
    )


@guarded
def forecast(build: Callable[..., Callable[[], Any]], /, *args: Any, **kwargs: Any) -> Footprint:
    """What `footprint` would say of a steady step, with nothing allocated.

    `build(*args, **kwargs)` makes the model, the optimizer and a batch, and returns the step: a function that
    takes no arguments. The second step is counted. Whatever existed before is put back, files included.
    """
    require_callable(build, "forecast")
    call, record = Call(build, args, kwargs), _Record()
    with (
        preserved_state(),
        restoring(build, **call.named_arguments()) as snapshot,
        _emptying_caches([item.obj for item in snapshot.found]),
        _refusing_clearly(),
        fake_tensors(record.allocated),
    ):
        return _steady_step(call, record)
