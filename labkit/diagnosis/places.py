"""Reads a recorded stack as a place in the program: the user's lines, the module, the phase and the task."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from labkit.core.frames import Line
from labkit.diagnosis.result import Phase
from labkit.recording.frames import NOWHERE, TASKS, Frame, Framework, Ownership, Role, Stack, Task, role_of
from labkit.recording.sources import Sources

IMPORTING, COMPILING, ANOMALY_STACKS = "importing", "compiling", "recording a stack for anomaly detection"
AWAITING_WORKERS, STARTING_WORKERS = (
    "waiting for DataLoader workers",
    "starting and stopping DataLoader workers",
)
AWAITING_THE_GIL = "standing still while another thread runs"
_LOADER = "torch.utils.data.dataloader._MultiProcessingDataLoaderIter"
_ACTIVITIES = {
    "importlib._bootstrap._find_and_load": IMPORTING,
    "torch.fx.traceback.format_stack": ANOMALY_STACKS,
    f"{_LOADER}._get_data": AWAITING_WORKERS,
    f"{_LOADER}.__init__": STARTING_WORKERS,
    f"{_LOADER}._shutdown_workers": STARTING_WORKERS,
}
ACTIVITIES = {*_ACTIVITIES.values(), COMPILING, AWAITING_THE_GIL}
# A thread whose innermost frame is in one of these waits for another thread or process.
_WAITING = ("threading.", "queue.", "selectors.", "multiprocessing.", "concurrent.futures.")
# These only pass a call on, so the function inside them is the one to name.
_PLUMBING = (*_WAITING, "contextlib.", "torch.utils._contextlib.", "tqdm.std.tqdm.__iter__")
_MOST_LINES = 8


class Place(NamedTuple):
    lines: tuple[Line, ...]  # the user's, outermost first
    phase: Phase = "other"
    module: str = ""  # the innermost one
    site: Line | None = None  # the line that started the backward pass, or else called the outermost module
    in_layer: bool = False  # inside a module that a library wrote, such as nn.Linear or a GPT2Block
    task: Task | None = None  # inside a framework's `train` or `fit`

    @property
    def line(self) -> Line:
        return self.lines[-1] if self.lines else NOWHERE


class Seen(NamedTuple):
    """What one stack says."""

    place: Place
    called: str = ""  # the library function that the user's line is in, or one of the `ACTIVITIES`
    call: str = ""  # a compiled function that the line calls, as its source spells it: "np.random.choice"
    waits: bool = False


class Places:
    def __init__(self, ownership: Ownership, sources: Sources) -> None:
        self._ownership, self._sources = ownership, sources
        self._seen: dict[Stack, Seen] = {}
        self.framework: Framework | None = None  # the one that any stack so far was in

    def __call__(self, stack: Stack) -> Seen:
        if stack not in self._seen:
            frames = [(frame, role_of(frame.function, self._ownership)) for frame in stack.frames]
            self._seen[stack] = self._read([pair for pair in frames if pair[1] is not Role.WRAPPER])
        return self._seen[stack]

    def _read(self, frames: Sequence[tuple[Frame, Role]]) -> Seen:
        lines = [frame.line for frame, role in frames if role is Role.USERS]
        phase, site = _phase_and_site(frames)
        own = next(((frame, role) for frame, role in frames if role in (Role.USERS, Role.MODULE)), None)
        module = next((frame.module for frame, role in frames if role is Role.MODULE), "")
        in_layer = bool(own and own[1] is Role.MODULE)
        place = Place(
            tuple(lines[:_MOST_LINES][::-1]), phase, module, site, in_layer, self._task(frames, phase)
        )
        if not frames:
            return Seen(place)
        innermost = frames[0][0]
        call = self._sources.called_at(innermost.function.filename, innermost.span) if innermost.span else ""
        called = _activity(frames) or ("" if in_layer else _library_function(frames))
        return Seen(place, called, call, innermost.function.name.startswith(_WAITING))

    def _task(self, frames: Sequence[tuple[Frame, Role]], phase: Phase) -> Task | None:
        """The outermost job within training: logging during an evaluation is part of that evaluation."""
        jobs = [TASKS[frame.function.name] for frame, role in reversed(frames) if role is Role.TASK]
        if not jobs or jobs[0][1] != "training":
            return None
        self.framework = jobs[0][0]
        collates = phase == "data" and any("collat" in frame.function.name.lower() for frame, _ in frames)
        return next((task for _, task in jobs if task != "training"), "collation" if collates else "training")


def _phase_and_site(frames: Sequence[tuple[Frame, Role]]) -> tuple[Phase, Line | None]:
    phase: Phase = "other"
    site, site_is_next, in_a_closure = None, False, False
    foreign = ""  # the outermost function so far that is not torch's
    for index, (frame, role) in enumerate(frames):
        if role is Role.USERS:
            site, site_is_next = frame.line if site_is_next else site, False
            if phase == "other" and _yields_to_a_loop([outer for outer, _ in frames[index : index + 2]]):
                phase = "data"
        elif role is Role.MODULE and phase in ("other", "forward"):
            phase, site_is_next = "forward", True
        elif role is Role.BACKWARD:
            phase, site_is_next = "backward", True
        elif role is Role.DATA:
            phase = "data"
        elif role is Role.OPTIMIZER:
            # Code that `step(closure)` calls is the program's own, unless it is another optimizer's `step`.
            in_a_closure |= bool(foreign) and not foreign.endswith(".step")
            phase = "optimizer" if phase == "other" and not in_a_closure else phase
        if frame.function.home != "built in":
            foreign = frame.function.name
    return phase, site


def _yields_to_a_loop(with_caller: list[Frame]) -> bool:
    """Whether this is a generator function, such as `batches()`, and neither an expression nor a `with`."""
    function, caller = with_caller[0].function, with_caller[-1].function.name
    return function.is_generator and not function.name.endswith("<genexpr>") and "contextlib." not in caller


def _activity(frames: Sequence[tuple[Frame, Role]]) -> str:
    functions = (frame.function for frame, _ in reversed(frames))
    return next(
        filter(None, (COMPILING if f.starts_compiling else _ACTIVITIES.get(f.name) for f in functions)), ""
    )


def _library_function(frames: Sequence[tuple[Frame, Role]]) -> str:
    """The outermost one below the user's line. In a loader or a framework's job, the one that it calls."""
    called = plumbing = ""
    for frame, role in frames:
        name = frame.function.name
        if role in (Role.USERS, Role.MODULE):
            break
        if role in (Role.DATA, Role.TASK):
            return called or name
        if name.startswith(_PLUMBING):
            plumbing = name
        else:
            called = name
    return called or plumbing


def recomputes(stack: Stack) -> bool:
    """Whether this Python, which runs inside a backward pass, is a checkpoint's second forward."""
    return any(frame.function.name.startswith("torch.utils.checkpoint.") for frame in stack.frames)
