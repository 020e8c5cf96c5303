"""What a trial's process is asked to do, and what it answers. Both travel as pickles in a private folder."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol

if TYPE_CHECKING:
    from labkit.recording.frames import Ownership

FOLDER_VARIABLE = "LABKIT_TRIAL"  # names that folder, and marks every process of the trial


class Command(NamedTuple):
    """A program, as it is written after `python`."""

    target: str  # a script's path, or a module's name
    arguments: tuple[str, ...] = ()
    is_module: bool = False
    own_folders: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.target if self.is_module else Path(self.target).name


class Task(Protocol):
    """What is done with the running program."""

    def start(self, outside: FrameType, ownership: Ownership, end: Callable[[], NoReturn]) -> None:
        """The program has just imported torch. Call `end` once it has run for long enough."""

    def finish(self) -> Any:
        """The result, which must be fit to pickle."""


class Order(NamedTuple):
    command: Command
    task: bytes  # pickled apart, since to unpickle it imports torch
    sources: dict[str, bytes]  # the content that the program sees in place of these files'
    free_folders: tuple[str, ...]  # where it writes for real: its temporary files, and libraries' caches


class Outcome(NamedTuple):
    result: Any = None  # None if the program failed, or never imported torch
    failure: str = ""  # what follows the program's name, as in "failed at train.py:3 with KeyError: 'x'"
    files: tuple[str, ...] = ()  # the user's Python files that it loaded
    refusals: tuple[str, ...] = ()  # what it tried and was not allowed
    seconds: float = 0.0


class Folder(NamedTuple):
    """The parts of a trial's private folder."""

    path: Path

    @property
    def order(self) -> Path:
        return self.path / "order"

    @property
    def outcome(self) -> Path:
        return self.path / "outcome"

    @property
    def refusals(self) -> Path:
        return self.path / "refusals"

    @property
    def errors(self) -> Path:
        return self.path / "errors"

    @property
    def copies(self) -> Path:
        return self.path / "copies"

    @property
    def temporary(self) -> Path:
        return self.path / "tmp"

    @property
    def start_up(self) -> Path:
        """On PYTHONPATH, with a `sitecustomize` that puts every new interpreter into the sandbox."""
        return self.path / "start-up"
