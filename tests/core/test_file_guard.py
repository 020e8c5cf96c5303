"""A call that is taken back changes no existing file, however it writes."""

import csv
import gzip
import logging
import os
import pickle
import shutil
import sqlite3
import subprocess
import tempfile
import threading
from contextlib import closing, suppress
from os import remove
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from labkit.core.file_guard import FileGuard, WouldChangeFile
from tests.contract.training import REPEATING


def contents(folder):
    paths = list(Path(folder).iterdir())
    for path in paths:
        paths += path.iterdir() if path.is_dir() else []
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in paths}


@pytest.fixture
def old(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/model.npy").write_bytes(b"")
    np.save(tmp_path / "run/model.npy", np.arange(4))
    return tmp_path / "run/model.npy"


def atomically(path):
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        draft.write(b"new")
    os.replace(draft.name, path)


def with_safetensors(path):
    pytest.importorskip("safetensors.torch").save_file({"w": torch.ones(2)}, path)


def on_a_new_thread(path):
    (thread := threading.Thread(target=torch.save, args=(1, path))).start()
    thread.join()


def written(opener, path, mode):
    with opener(path, mode) as file:
        pickle.dump(1, file)


WRITERS = {
    "torch.save": lambda path: torch.save(torch.ones(2), path),
    "torch.jit.save": lambda path: torch.jit.script(torch.nn.Linear(1, 1)).save(str(path)),
    "safetensors": with_safetensors,
    "numpy": lambda path: np.save(path, np.ones(9)),
    "memmap": lambda path: np.memmap(path, mode="r+").fill(0),
    "pathlib": lambda path: path.write_text("new"),
    "append": lambda path: written(open, path, "ab"),
    "update": lambda path: written(open, path, "r+b"),
    "gzip": lambda path: written(gzip.open, path, "wb"),
    "truncate": lambda path: os.truncate(path, 1),
    "atomic": atomically,
    "copy": lambda path: shutil.copy2(__file__, path),
    "an imported name": lambda path: remove(path),
    "rmtree": lambda path: (shutil.rmtree(path.parent), os.makedirs(path.parent)),
    "a new thread": on_a_new_thread,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_the_guarded_code_sees_its_change_and_nobody_else_does(write, old, tmp_path):
    before, stamp = contents(tmp_path), old.stat().st_mtime_ns
    with FileGuard() as guard:
        write(old)
        assert not old.exists() or old.read_bytes() != before["run/model.npy"]
        with guard.exempt():
            assert contents(tmp_path) == before
    assert contents(tmp_path) == before and old.stat().st_mtime_ns == stamp and guard.spared


def test_a_database(tmp_path):
    def run(statement):
        with closing(sqlite3.connect(tmp_path / "runs.db")) as database, database:
            return database.execute(statement).fetchall()

    run("create table runs (loss)")
    with FileGuard():
        run("insert into runs values (1)")
        assert run("select * from runs") == [(1,)]
    assert run("select * from runs") == []


ACTIONS = {
    "write": lambda a, b: a.write_text(str(b.name)),
    "append": lambda a, b: written(open, a, "ab"),
    "create": lambda a, b: written(open, a, "xb"),
    "unlink": lambda a, b: a.unlink(),
    "replace": lambda a, b: a.replace(b),
    "copy": lambda a, b: shutil.copy(a, b),
    "rmtree": lambda a, b: shutil.rmtree(a),
    "mkdir": lambda a, b: a.mkdir(),
    "rmdir": lambda a, b: a.rmdir(),
}
names = st.sampled_from(["a", "b", "new", "run", "run/c", "run/new"])


@given(st.lists(st.tuples(st.sampled_from(sorted(ACTIONS)), names, names), max_size=6), st.booleans())
def test_any_program_sees_what_it_would_unguarded(program, counts):
    def run(folder):
        for action, first, second in program:
            with suppress(OSError):
                ACTIONS[action](folder / first, folder / second)
        return contents(folder)

    with tempfile.TemporaryDirectory() as scratch:
        plain, guarded = Path(scratch, "plain"), Path(scratch, "guarded")
        for folder in (plain, guarded):
            (folder / "run").mkdir(parents=True)
            for name in ("a", "b", "run/c"):
                (folder / name).write_text(f"old {name}")
        before, expected = contents(guarded), run(plain)
        with FileGuard() as guard:
            assert run(guarded) == expected
            if counts:
                guard.apply()
        assert contents(guarded) == expected if counts else before.items() <= contents(guarded).items()


@pytest.mark.parametrize(
    "command",
    ["echo new > {}", "rm -rf {.parent}", ["cp", __file__, "{}"], ["sh", "-c", "true && mv {} gone"]],
)
def test_a_command_that_would_change_a_file_is_refused(command, old, tmp_path):
    before, is_text = contents(tmp_path), isinstance(command, str)
    command = command.format(old) if is_text else [word.format(old) for word in command]
    with FileGuard(), pytest.raises(WouldChangeFile, match="would change"):
        os.system(command) if is_text else subprocess.run(command, cwd=tmp_path)
    assert contents(tmp_path) == before


def test_other_commands_run(old, tmp_path):
    with FileGuard():
        subprocess.run(["cp", old, tmp_path], check=True)
    assert (tmp_path / old.name).read_bytes() == old.read_bytes()


def test_the_real_functions_come_back():
    before = open, os.stat, remove, torch._C.PyTorchFileWriter.__init__, subprocess.Popen.__init__
    with FileGuard(), FileGuard():
        assert os.stat in os.supports_dir_fd and os.stat is not before[1]
    now = open, os.stat, remove, torch._C.PyTorchFileWriter.__init__, subprocess.Popen.__init__
    assert all(a is b for a, b in zip(now, before, strict=True))


@pytest.mark.parametrize("look", REPEATING.values(), ids=REPEATING)
def test_no_instrument_changes_a_checkpoint_or_a_log(look, tmp_path):
    layer, logger = torch.nn.Linear(2, 2), logging.getLogger(str(tmp_path))
    torch.save("good", tmp_path / "model.pt")
    mapped = np.memmap(tmp_path / "mapped", mode="w+", shape=4)
    logger.addHandler(handler := logging.FileHandler(tmp_path / "train.log"))
    with open(tmp_path / "losses.csv", "w", newline="") as table, closing(handler):
        (rows := csv.writer(table)).writerow(["before"])

        def step(x):
            torch.save(layer.state_dict(), tmp_path / "model.pt")
            rows.writerow(["a trial"]), logger.error("a trial"), mapped.fill(1)
            return layer(x) + 1

        notes = look(step, torch.ones(2)).notes
        rows.writerow(["after"]), logger.error("after")
    assert (
        torch.load(tmp_path / "model.pt") == "good" and "`model.pt`" in " ".join(notes) and not mapped.any()
    )
    assert (tmp_path / "losses.csv").read_text() == "before\nafter\n"
    assert (tmp_path / "train.log").read_text() == "after\n"


def test_a_log_that_is_opened_under_the_guard_goes_on_in_its_real_file(tmp_path):
    (tmp_path / "log").write_text("before ")
    with FileGuard():
        (log := open(tmp_path / "log", "a")).write("trial ")  # noqa: SIM115
    with log:
        log.write("after")
    assert (tmp_path / "log").read_text() == "before after"


def test_a_thread_that_was_running_already_writes_for_real(old):
    go = threading.Event()
    (thread := threading.Thread(target=lambda: go.wait() and old.write_text("theirs"))).start()
    with FileGuard():
        go.set(), thread.join()
    assert old.read_text() == "theirs"
