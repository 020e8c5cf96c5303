"""A stack as plain data, and whose code each function is."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

from labkit.core.frames import Line

NOWHERE = Line("<unknown>", 0)

# "built in" is torch, NumPy, the standard library and generated code. "local" is any file outside a package.
Home = Literal["labkit's own work", "labkit", "built in", "package", "local"]


class Function(NamedTuple):
    filename: str
    name: str  # with its module, as in "torch.optim.adam.Adam.step"
    home: Home = "local"
    is_generator: bool = False
    starts_compiling: bool = False


class Frame(NamedTuple):
    function: Function
    lineno: int
    module: str = ""  # the path of the nn.Module that this frame calls, as in "model.blocks.3"
    # The expression that is running, for the innermost frame: its first line and column, and its last ones.
    span: tuple[int, int, int, int] | None = None

    @property
    def line(self) -> Line:
        return Line(self.function.filename, self.lineno)


@dataclass(frozen=True, eq=False, slots=True)
class Stack:
    """Samples share equal stacks, so one is known by its identity, which is quick to look up."""

    frames: tuple[Frame, ...] = ()  # innermost first


class Role(enum.Enum):
    """What a function means for a stack that it is on."""

    LIBRARY = enum.auto()
    USERS = enum.auto()
    MODULE = enum.auto()
    BACKWARD = enum.auto()
    OPTIMIZER = enum.auto()
    DATA = enum.auto()
    TASK = enum.auto()  # one of a framework's jobs: see `TASKS`
    WATCHING = enum.auto()  # labkit's own work, whose time is not the program's
    WRAPPER = enum.auto()  # a frame of labkit's that only passes a call on


Task = Literal["training", "evaluation", "saving", "logging", "collation"]
Framework = Literal["Trainer", "Lightning"]

_LOGGER_CONNECTOR = "trainer.connectors.logger_connector.logger_connector._LoggerConnector"
# The functions in which a training framework does each of its jobs.
TASKS: dict[str, tuple[Framework, Task]] = {
    **{
        f"transformers.{name}": ("Trainer", task)
        for name, task in dict[str, Task](
            {
                "trainer.Trainer.train": "training",
                "trainer.Trainer.evaluate": "evaluation",
                "trainer.Trainer._save_checkpoint": "saving",
                "trainer.Trainer.save_model": "saving",
                "trainer.Trainer.log": "logging",
            }
        ).items()
    },
    **{
        f"{package}.{name}": ("Lightning", task)
        for package in ("lightning.pytorch", "pytorch_lightning")
        for name, task in dict[str, Task](
            {
                "trainer.trainer.Trainer.fit": "training",
                "loops.evaluation_loop._EvaluationLoop.run": "evaluation",
                "trainer.trainer.Trainer.save_checkpoint": "saving",
                "core.module.LightningModule.log": "logging",
                f"{_LOGGER_CONNECTOR}.log_metrics": "logging",
                "callbacks.progress.tqdm_progress.TQDMProgressBar.on_train_batch_end": "logging",
                "callbacks.progress.rich_progress.RichProgressBar.on_train_batch_end": "logging",
            }
        ).items()
    },
}
_OPTIMIZING = ("torch.optim.", "torch.amp.grad_scaler", "torch.nn.utils.clip_grad")
_NAMED_ROLES = {
    "torch.nn.modules.module.Module._call_impl": Role.MODULE,
    "torch.nn.modules.module.Module.zero_grad": Role.OPTIMIZER,
    "torch.autograd.backward": Role.BACKWARD,
    "torch.autograd.grad": Role.BACKWARD,
    **dict.fromkeys(TASKS, Role.TASK),
}


class Ownership(NamedTuple):
    """Which code is the user's. Whatever lies under one of `paths` is, even in an installed package."""

    paths: tuple[str, ...] = ()
    is_complete: bool = False  # otherwise all local files are the user's too

    def owns(self, function: Function) -> bool:
        if function.home not in ("package", "local"):
            return False
        return function.filename.startswith(self.paths) or function.home == "local" and not self.is_complete


@functools.lru_cache(maxsize=50_000)
def role_of(function: Function, ownership: Ownership) -> Role:
    if function.home.startswith("labkit"):
        return Role.WRAPPER if function.home == "labkit" else Role.WATCHING
    if ownership.owns(function):
        return Role.USERS
    if function.name in _NAMED_ROLES:
        return _NAMED_ROLES[function.name]
    if function.name.startswith(_OPTIMIZING):
        return Role.OPTIMIZER
    return Role.DATA if function.name.startswith("torch.utils.data.") else Role.LIBRARY
