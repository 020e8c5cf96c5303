"""Starts a trial's process, waits for it, and leaves nothing of it behind."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

import labkit
from labkit.core import clock
from labkit.core.interrupts import OutOfTime, raise_if_interrupted
from labkit.internals.dynamo import default_cache_folder
from labkit.trials.order import FOLDER_VARIABLE, Command, Folder, Order, Outcome, Task
from labkit.trials.sandbox import OFFLINE, is_in_the_trial

POLL_S = 0.1

# Python only prints an error in `sitecustomize` and goes on, which here would be without the sandbox.
_START_UP = """\
import os, sys, traceback
sys.path.remove(os.path.dirname(__file__))
sys.path.insert(0, {home!r})
try:
    import labkit
    del sys.path[0]
    import labkit.trials.child
    labkit.trials.child.start_up()
except BaseException:
    traceback.print_exc()
    os._exit(1)
ours = sys.modules.pop(__name__)
try:
    import sitecustomize  # the one that this file hides
except ImportError:
    sys.modules["sitecustomize"] = ours
"""


def _caches() -> list[str]:
    """What libraries compute once and keep. Trials share these, or each would start cold."""
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    folders = {
        "TORCHINDUCTOR_CACHE_DIR": default_cache_folder(),
        "TRITON_CACHE_DIR": "~/.triton",
        "CUDA_CACHE_PATH": "~/.nv",
        "TORCH_EXTENSIONS_DIR": f"{cache}/torch_extensions",
        "HF_DATASETS_CACHE": os.environ.get("HF_HOME", f"{cache}/huggingface") + "/datasets",
    }
    named = [os.path.expanduser(os.environ.get(variable) or usual) for variable, usual in folders.items()]
    for needed in (named[0], default_cache_folder()):
        os.makedirs(needed, exist_ok=True)
    return [os.path.realpath(folder) for folder in (*named, default_cache_folder()) if os.path.isdir(folder)]


def _prepare(folder: Folder, command: Command, task: Task, sources: Mapping[str, bytes]) -> dict[str, str]:
    """Fills the folder, and returns the process's environment."""
    for part in (folder.copies, folder.temporary, folder.start_up):
        part.mkdir()
    # A variable may name a cache as wide as /tmp, with the user's project in it.
    own = [Path(path).resolve() for path in (".", command.target, *sources)]
    caches = [cache for cache in _caches() if not any(path.is_relative_to(cache) for path in own)]
    order = Order(command, pickle.dumps(task), dict(sources), (str(folder.path), *caches))
    folder.order.write_bytes(pickle.dumps(order))
    folder.refusals.touch()
    start_up = _START_UP.format(home=str(Path(labkit.__file__).parents[1]))
    (folder.start_up / "sitecustomize.py").write_text(start_up, encoding="utf-8")
    cache = Path(default_cache_folder())
    with suppress(OSError):  # Windows may allow no link, and then the compiler makes its headers again
        (folder.temporary / cache.name).symlink_to(cache, target_is_directory=True)
    return {
        "PYTHONHASHSEED": "0",
        "TORCHINDUCTOR_CACHE_DIR": str(cache),
        **os.environ,
        **OFFLINE,
        **dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(folder.temporary)),
        FOLDER_VARIABLE: str(folder.path),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder.start_up), os.environ.get("PYTHONPATH")])),
        "MPLBACKEND": "agg",  # or `plt.show()` would wait for its window to be closed
        "GIT_OPTIONAL_LOCKS": "0",  # or `git status` would write its index
    }


def _end_all(folder: Folder) -> None:
    """By the mark in their environment, which also finds a process whose parent has gone."""

    def living() -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter(["status"]):
            if process.info["status"] != psutil.STATUS_ZOMBIE and is_in_the_trial(process, folder):
                found.append(process)
        return found

    patience = clock.now() + 1  # for the process that frees shared memory after the others, and then ends
    while processes := living():
        for process in processes:
            with suppress(psutil.Error):
                if clock.now() > patience or "resource_tracker" not in " ".join(process.cmdline()):
                    process.kill()
        time.sleep(0.01)


def _crash(status: int, folder: Folder) -> str:
    said = "".join(folder.errors.read_text(errors="replace").strip().splitlines()[-1:])[:300]
    how = (
        f"was ended by {signal.Signals(-status).name}" if status < 0 else f"ended itself with status {status}"
    )
    return f"{how}." + f" Its last words were: {said}" * bool(said)


def run_trial(
    command: Command, task: Task, sources: Mapping[str, bytes], end: float, waiting: Callable[[], None]
) -> Outcome:
    """Raises `OutOfTime` when the clock reaches `end`. `waiting` is called several times a second."""
    with tempfile.TemporaryDirectory(prefix="labkit-", ignore_cleanup_errors=True) as path:
        folder = Folder(Path(path).resolve())
        environment, started = _prepare(folder, command, task, sources), clock.now()
        with (
            folder.errors.open("wb") as errors,
            subprocess.Popen(
                [sys.executable, "-c", "import labkit.trials.child; labkit.trials.child.main()"],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=True,  # so that Ctrl-C reaches this process alone
            ) as process,
        ):
            try:
                while process.poll() is None:
                    if clock.now() > end:
                        raise OutOfTime
                    raise_if_interrupted()
                    waiting()
                    time.sleep(POLL_S)
            finally:
                process.kill()
                _end_all(folder)
        has_answered = process.returncode == 0 and folder.outcome.exists()
        outcome = (
            pickle.loads(folder.outcome.read_bytes())
            if has_answered
            else Outcome(failure=_crash(process.returncode, folder))
        )
        refusals = dict.fromkeys(folder.refusals.read_text(encoding="utf-8").splitlines())
        return outcome._replace(refusals=tuple(refusals), seconds=clock.now() - started)
