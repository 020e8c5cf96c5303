"""What a trial's processes may not do. It guards against a program's habits, and not against an attacker."""

from __future__ import annotations

import functools
import os
import re
import shlex
import socket
import subprocess  # noqa: F401  # so that it is among the modules to wrap
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType
from typing import Any, NoReturn

import psutil

from labkit.core.file_guard import FileGuard
from labkit.core.file_guard.copies import Overlay
from labkit.core.file_guard.patching import Around, wrapped
from labkit.core.imports import after_importing
from labkit.trials import landlock
from labkit.trials.order import FOLDER_VARIABLE, Folder, Order

#: With these a library does without the network, where it would otherwise try for a while and then fail.
OFFLINE = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",  # in a transformers Trainer
    "HF_HUB_OFFLINE": "1",
}

_ONLY_REPORTS = re.compile(
    r"(git (rev-parse|describe|status)|uname|lscpu|nproc|free|ls|cat|wc|echo|pwd|which|whoami|clear)"
    r"( [^;&|<>`$\n]*)?"
    r"|hostname|date|nvidia-smi( (-L|-q|--query\S*|--format\S*))*"
)
# These start compilers, or ask the system what it is.
_MAY_START_COMMANDS = ("torch", "triton", "platform", "ctypes", "uuid", "cpuinfo")
_PASS_A_COMMAND_ON = ("labkit", "subprocess", "os", "asyncio")

_entered = ExitStack()  # and never left


class Refused(OSError):
    """A library takes an OSError to mean that there is no such program or no network, and often goes on."""


def _package_that_asks() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and (package := str(frame.f_globals.get("__name__")).partition(".")[0]) in _PASS_A_COMMAND_ON:
        frame = frame.f_back
    return package


def _as_text(command: Any) -> str:
    """With the program's name in place of its path."""
    if isinstance(command, str | bytes | os.PathLike):
        program, space, rest = os.fsdecode(command).strip().partition(" ")
        return os.path.basename(program) + space + rest
    program, *words = map(os.fsdecode, command)
    return shlex.join([os.path.basename(program), *words])


class _Rules:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def _refuse(self, reason: str) -> NoReturn:
        with open(self._folder.refusals, "a", encoding="utf-8") as file:
            print(reason, file=file)
        raise Refused(reason)

    def _on_command(self, position: int) -> Around:
        def start(real: Any, /, *args: Any, **kwargs: Any) -> Any:
            command = _as_text(args[position] if len(args) > position else kwargs.get("args", ""))
            if not (_package_that_asks() in _MAY_START_COMMANDS or _ONLY_REPORTS.fullmatch(command)):
                self._refuse(
                    f"It runs the command `{command.partition(' ')[0]}`, and a trial cannot keep another "
                    "program from changing your files. Leave the command out, or use `os` and `shutil`."
                )
            return real(*args, **kwargs)

        return start

    def _refuse_host(self, host: Any) -> NoReturn:
        self._refuse(
            f"It connects to {os.fsdecode(host)}, and a trial does not use the network. If that is a "
            "tracker, switch it off. If it is a download, run the program once, so that it has the files."
        )

    def _connect(self, real: Any, own: socket.socket, /, *args: Any) -> Any:
        if own.family in (socket.AF_INET, socket.AF_INET6):
            self._refuse_host(args[-1][0])
        # Workers hand their tensors over through sockets in the temporary folder, or with no file at all.
        if isinstance(args[-1], str) and not args[-1].startswith((str(self._folder.path), "\0")):
            self._refuse_host(args[-1])
        return real(own, *args)

    def _look_up(self, real: Any, /, host: Any, port: Any, *args: Any, **kwargs: Any) -> Any:
        return self._refuse_host(host) if host and port else real(host, port, *args, **kwargs)

    def _signal(self, real: Any, process: int, number: int, /) -> None:
        target = abs(process) or os.getpid()  # a negative number is a group, and 0 is this process's group
        if number and psutil.pid_exists(target) and not is_in_the_trial(psutil.Process(target), self._folder):
            self._refuse(f"It sends a signal to process {process}, which it did not start. Leave that out.")
        real(process, number)

    def _join_ranks(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse("It sets up `torch.distributed`, and a trial is one process. Run it without that.")

    def on_system_calls(self) -> dict[str, dict[str, Around]]:
        starting = ["system", "execv", "execve", "posix_spawn", "posix_spawnp", "startfile"]
        sending = ["socket.connect", "socket.connect_ex", "socket.sendto"]
        return {
            "subprocess": {"Popen.__init__": self._on_command(1)},
            "os": {
                **dict.fromkeys(starting, self._on_command(0)),
                **dict.fromkeys(["spawnv", "spawnve", "spawnvp", "spawnvpe"], self._on_command(1)),
                **dict.fromkeys(["kill", "killpg"], self._signal),
            },
            "socket": {**dict.fromkeys(sending, self._connect), "getaddrinfo": self._look_up},
        }

    def on_torch(self, name: str) -> None:
        _entered.enter_context(wrapped({name: {"distributed.init_process_group": self._join_ranks}}))


def is_in_the_trial(process: psutil.Process, folder: Folder) -> bool:
    try:
        return process.environ().get(FOLDER_VARIABLE) == str(folder.path)
    except psutil.ZombieProcess:
        return True
    except psutil.Error:  # it has just ended, or is another user's
        return False


def _importing(sources: Mapping[str, bytes]) -> dict[str, dict[str, Around]]:
    """Python's import reads past the file guard, and would take the cached bytecode of the real file."""

    def get_code(real: Any, loader: SourceFileLoader, name: str) -> CodeType:
        source = sources.get(os.path.realpath(loader.path))
        return real(loader, name) if source is None else loader.source_to_code(source, loader.path)

    return {"importlib.machinery": {"SourceFileLoader.get_code": get_code}}


def enter(folder: Folder, order: Order) -> None:
    """For the rest of this process's life. Call it before any thread starts."""
    sys.dont_write_bytecode = True
    landlock.confine(order.free_folders)
    _entered.enter_context(FileGuard(functools.partial(Overlay, str(folder.copies), order.free_folders)))
    rules = _Rules(folder)
    _entered.enter_context(wrapped(rules.on_system_calls() | _importing(order.sources)))
    _entered.enter_context(after_importing(["torch"], rules.on_torch))
