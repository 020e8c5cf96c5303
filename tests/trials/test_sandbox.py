"""A trial harms nothing. Most of these programs never import torch, so each takes a moment."""

import socket
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from labkit.core import clock
from labkit.core.interrupts import OutOfTime
from labkit.trials import landlock
from labkit.trials.launching import run_trial
from labkit.trials.order import Command

needs_landlock = pytest.mark.skipif(landlock.version() < 4, reason="needs Landlock with rules for TCP")


def tree(folder):
    return {str(path): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def trial(tmp_path, monkeypatch):
    """Runs a script in a folder with some files, and checks that the folder is as it was."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for name in ("model.pt", "log.txt", "runs/old.pt", "uv.lock"):
        (tmp_path / name).write_text("mine")
    (tmp_path / "helper.py").write_text("VALUE = 1\n")

    def run(text, sources=(), seconds=120):
        (tmp_path / "train.py").write_text(textwrap.dedent(text))
        before = tree(tmp_path)
        edited = {str((tmp_path / name).resolve()): source for name, source in dict(sources).items()}
        try:
            return run_trial(Command("train.py"), None, edited, clock.now() + seconds, lambda: None)
        finally:
            assert tree(tmp_path) == before

    return run


def test_the_program_sees_the_stack_that_it_has_on_its_own(trial):
    assert trial("import traceback\nassert len(traceback.format_stack()) == 1").failure == ""


def test_a_file_that_was_looked_at_and_is_then_changed_by_a_forked_worker_is_seen_to_change(trial):
    outcome = trial("""
        import os
        model = os.path.abspath("model.pt")
        assert [os.stat(model).st_size for _ in range(2)] == [4, 4]
        if not os.fork():
            with open(model, "w") as file:
                file.write("longer")
            os._exit(0)
        os.wait()
        assert os.stat(model).st_size == 6
    """)
    assert outcome.failure == ""


def test_the_program_sees_its_own_changes_and_the_user_sees_none(trial):
    outcome = trial("""
        import glob, logging, os, pathlib, shutil, sqlite3, tempfile
        import helper
        logging.basicConfig(filename="log.txt")
        logging.error("!")
        assert open("log.txt").read().startswith("mineERROR")
        os.makedirs("out/a/b")
        pathlib.Path("out/a/b/new.pt").write_text("new")
        shutil.copy2("out/a/b/new.pt", "runs/best.pt")
        with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as draft:
            draft.write("newer")
        os.replace(draft.name, "model.pt")
        os.symlink("best.pt", "runs/latest")
        sqlite3.connect("metrics.db").execute("create table t(a)")
        os.remove("uv.lock")
        found = sorted(glob.glob("**/*.pt", recursive=True))
        assert found == ["model.pt", "out/a/b/new.pt", "runs/best.pt", "runs/old.pt"]
        assert open("model.pt").read() == "newer" and open("runs/latest").read() == "new"
        shutil.rmtree("runs")
        assert sorted(os.listdir()) == ["helper.py", "log.txt", "metrics.db", "model.pt", "out", "train.py"]
        os.chdir("out")
        open("here.txt", "w").close()
    """)
    assert outcome.failure == "" and sorted(name.rpartition("/")[2] for name in outcome.files) == [
        "helper.py",
        "train.py",
    ]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_are_in_the_sandbox_and_get_the_edited_source(trial, method):
    text = f"""
        import inspect, multiprocessing, helper
        open("log.txt", "a").write("top")
        def work():
            open("model.pt", "w").write(str(helper.VALUE))
        if __name__ == "__main__":
            (worker := multiprocessing.get_context({method!r}).Process(target=work)).start()
            worker.join()
            assert open("model.pt").read() == "2" and "2" in inspect.getsource(helper)
    """
    assert trial(text, {"helper.py": b"VALUE = 2\n"}).failure == ""


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("os.system('rm model.pt')", "was stopped at train.py:2. It runs the command `rm`"),
        ("os.system('echo 1 > new.txt')", "the command `echo`"),
        ("subprocess.run([sys.executable, '-c', 'pass'])", "the command `python"),
        ("os.execv('/bin/rm', ['rm', 'model.pt'])", "the command `rm`"),
        ("os.kill(os.getppid(), 15)", "which it did not start"),
        ("os.kill(-os.getppid(), 18)", "which it did not start"),
        ("input('Go on?')", "waits for input at train.py:2"),
        ("sys.stdin.read()", "waits for input"),
        ("{}['x']", "failed at train.py:2 with KeyError: 'x'."),
        ("sys.exit('no data')", "exited at train.py:2 with an error: no data."),
        ("os.abort()", "was ended by SIGABRT"),
    ],
)
def test_what_cannot_be_made_safe_is_refused_and_a_failure_is_one_sentence(trial, line, said):
    assert said in trial(f"import os, subprocess, sys\n{line}").failure


def test_a_cache_folder_that_holds_the_project_is_not_left_open(trial, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert trial("open('model.pt', 'w')", {"helper.py": b"VALUE = 2"}).failure == ""


def test_a_command_that_only_reports_may_run(trial):
    assert trial("import subprocess\nassert subprocess.check_output(['uname'])").failure == ""


@pytest.fixture
def tracker():
    """The port of a server of our own, which no trial may reach."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_no_tracker_hears_of_a_trial(trial, tracker):
    posting = f"urllib.request.urlopen('http://127.0.0.1:{tracker}', b'loss')"
    head = "import os, urllib.request\nassert os.environ['WANDB_MODE'] == 'disabled'\n"
    assert "was stopped at train.py:3. It connects to 127.0.0.1" in trial(head + posting).failure
    outcome = trial(f"{head}try: {posting}\nexcept OSError: pass")
    assert outcome.failure == "" and "connects to 127.0.0.1" in outcome.refusals[0]


@needs_landlock
def test_native_code_can_neither_write_nor_connect(trial, tracker):
    text = f"""
        import _socket, ctypes
        libc = ctypes.CDLL(None)
        assert libc.open(b"model.pt", 0o1001) == libc.unlink(b"model.pt") == libc.mkdir(b"new", 0o777) == -1
        assert _socket.socket().connect_ex(("127.0.0.1", {tracker})) == 13
    """
    assert trial(text).failure == ""


LINGERS = """
    import os, time
    if not os.fork():
        os.setsid()
        if os.fork():
            os._exit(0)
        time.sleep(600)
    time.sleep({})
"""


def processes_in(folder):
    found = psutil.process_iter(["cwd", "status"])
    return [p for p in found if p.info["cwd"] == str(folder) and p.pid != psutil.Process().pid]


def test_no_process_is_left_however_the_trial_ends(trial, tmp_path):
    assert trial(LINGERS.format(0.2)).failure == "" and not processes_in(tmp_path)
    with pytest.raises(OutOfTime):
        trial(LINGERS.format(600), seconds=1.5)
    assert not processes_in(tmp_path)


def test_a_trial_ends_when_labkit_is_killed(tmp_path):
    (tmp_path / "train.py").write_text("import time\ntime.sleep(600)")
    with subprocess.Popen([sys.executable, "-m", "labkit", "tune", "train.py"], cwd=tmp_path) as labkit:
        while labkit.poll() is None and len(processes_in(tmp_path)) < 2:
            time.sleep(0.1)
        assert labkit.poll() is None
        labkit.kill()
    assert psutil.wait_procs(processes_in(tmp_path), timeout=60)[1] == []
