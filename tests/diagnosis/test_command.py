"""`labkit diagnose` and `labkit show`, in real processes."""

import os
import subprocess
import sys

import psutil
import pytest
import torch

from labkit import load
from labkit.cli import main

LOOP = """
model = nn.Linear(4, 4)
for step in range(1, 10**6):
    model(torch.ones(8, 4)).sum().backward()
"""


def labkit(folder, *words, launcher=()):
    command = [sys.executable, *launcher, "-m", "labkit", *map(str, words)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=240)


def test_a_script_has_its_own_arguments_folder_output_and_status(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/helper.py").write_text("NAME = 'beside the script'")
    (tmp_path / "code/train.py").write_text(
        "import os, sys, pickle, helper\nos.environ['OMP_NUM_THREADS'] = '1'\nimport torch\nclass Own: pass\n"
        "print(__name__, sys.argv, os.getcwd(), helper.NAME, torch.get_num_threads(), pickle.dumps(Own()))\n"
        "model = torch.nn.Linear(2, 2)\nfor _ in range(5): model(torch.ones(2)).sum().backward()\n"
        "os.chdir('code')\nprint('to stderr', file=sys.stderr)\nsys.exit(3)"
    )
    words = ["code/train.py", "--steps", "2", "-m", "--", "x"]
    plain = subprocess.run([sys.executable, *words], cwd=tmp_path, capture_output=True, text=True)
    done = labkit(tmp_path, "diagnose", "--out", "new/run.json", *words)
    assert (done.returncode, done.stderr) == (plain.returncode, plain.stderr) == (3, "to stderr\n")
    result = load(tmp_path / "new/run.json")
    assert done.stdout.startswith(f"{plain.stdout}\n{result}") and result.steps == 5


@pytest.mark.parametrize(
    "loop",
    [
        "model = nn.Linear(4, 4); o = torch.optim.SGD(model.parameters(), 0.1)\n"
        "  for step in range(1, 10**6):\n"
        "    for _ in range(5): model(torch.ones(4)).sum().backward()\n    o.step()"
        "\n    for p in model.parameters(): p.grad = None",
        "x, step = torch.ones(2), 0\n  while True:\n    step += 1\n    x = x * 2",
    ],
    ids=["accumulation", "no model"],
)
def test_a_module_stops_cleanly_after_whole_steps(loop, tmp_path):
    header = "import torch" + "; from torch import nn" * ("nn." in loop)
    (tmp_path / "job.py").write_text(
        f"{header}\ntry:\n  {loop}\n    print(step)\nfinally:\n  print('closed')\nprint('end')"
    )
    done = labkit(tmp_path, "diagnose", "--steps", 3, "-m", "job", "--own")
    assert done.returncode == 0 and done.stdout.startswith("1\n2\n3\nclosed\n\njob: 3 steps"), done


@pytest.mark.parametrize(
    ("end", "status", "error"),
    [("1 / 0", 1, "ZeroDivisionError"), ("import signal; signal.raise_signal(2)", 130, "KeyboardInterrupt")],
)
def test_a_failure_shows_the_error_and_keeps_the_report(end, status, error, script, tmp_path):
    done = labkit(tmp_path, "diagnose", "--out", "run.html", script(f"{LOOP}    if step == 6: {end}"))
    assert done.returncode == status and error in done.stderr and "labkit/" not in done.stderr
    assert load(tmp_path / "run.html").steps == 6 and f"Ended early by {error}" in done.stdout


def test_a_script_without_torch_runs_and_is_told_so(tmp_path):
    (tmp_path / "a.py").write_text("print('ran')")
    done = labkit(tmp_path, "diagnose", "a.py")
    assert (done.returncode, done.stdout) == (1, "ran\n") and "never imported torch" in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "missing.py does not exist"),
        (["broken.py"], "syntax error"),
        (["."], "is a folder"),
        (["-m", "no_such_module"], "no module 'no_such_module'"),
        ([], "Name the program"),
        (["--out", "broken.py", "broken.py"], "cannot be saved as"),
    ],
)
def test_bad_input_names_its_cause(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path), monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "broken.py").write_text("for x in:")
    assert main(["diagnose", *words]) == 1 and message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs gloo on the loopback interface")
def test_torchrun_gives_a_report_for_each_rank(script, tmp_path, capsys):
    path = script(
        """
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
        try:
            while True:
                model(torch.randn(8, 4)).sum().backward()
        finally:
            torch.distributed.destroy_process_group()
        """
    )
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = labkit(tmp_path, "diagnose", "--steps", 8, "--out", "run.json", path, launcher=launcher)
    assert done.returncode == 0, done.stderr
    files = [str(tmp_path / f"run.rank{rank}.json") for rank in (0, 1)]
    assert [(r.name, r.steps) for r in map(load, files)] == [("train.py, rank 0", 8), ("train.py, rank 1", 8)]
    assert main(["show", *files]) == 0 and "different runs" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.thorough
def test_a_transformers_trainer(script, tmp_path):
    pytest.importorskip("accelerate")
    path = script(
        """
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=50))
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (640, 64))]
        settings = TrainingArguments("out", gradient_accumulation_steps=2, gradient_checkpointing=True)
        Trainer(model, settings, train_dataset=data).train()
        """
    )
    done = labkit(tmp_path, "diagnose", "--steps", 10, "--out", "run.json", path)
    assert done.returncode == 0, done.stderr
    result = load(tmp_path / "run.json")
    assert result.steps == 10 and result.lines[0].location.text.startswith("Trainer(")
    assert any(m.name == "model.transformer.h.*" and m.backward_seconds for m in result.modules)


def test_spawned_workers_are_sampled_and_the_whole_run_is_exported(script, tmp_path):
    path = script(
        """
        class Slow(torch.utils.data.Dataset):
            def __len__(self):
                return 12
            def __getitem__(self, i):
                time.sleep(0.05)  # in a worker
                return torch.ones(2)
        if __name__ == "__main__":
            model = nn.Linear(2, 2)
            for x in torch.utils.data.DataLoader(Slow(), num_workers=1, multiprocessing_context="spawn"):
                model(x).sum().backward()
        """
    )
    done = labkit(tmp_path, "diagnose", "--out", "run.json", "--perfetto", "lanes.json", path)
    assert done.returncode == 0, done.stderr
    result = load(tmp_path / "run.json")
    assert result.lines[0].location.text.endswith("# in a worker")
    assert [lane.kind for lane in result.lanes if lane.kind != "thread"] == ["steps", "loop", "worker"]
    assert all(words in (tmp_path / "lanes.json").read_text() for words in ("worker 1", "step 12"))


def test_steps_waits_for_training_and_own_says_whose_code_is_whose(script, tmp_path):
    (tmp_path / "vendor").mkdir(), (tmp_path / "src").mkdir()
    script("def tokenize():\n  for line in range(50): torch.tensor([line])", "src/corpus.py")
    script("def rest(): time.sleep(0.02)", "vendor/library.py")
    path = script(
        """
        from src.corpus import tokenize
        from vendor.library import rest
        tokenize()
        model = nn.Linear(2, 2)
        for _ in range(2000): model(torch.ones(2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        while True:
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            rest()
        """
    )
    done = labkit(tmp_path, "diagnose", "--steps", 8, "--own", "src", "--out", "run.json", path)
    assert done.returncode == 0, done.stderr
    result = load(tmp_path / "run.json")
    assert (result.steps, result.step_marker) == (8, "optimizer step")
    assert "rest()" in [line.location.text for line in result.lines]


CHECKPOINTING = """
import atexit, multiprocessing, os, shutil, sys, threading
def save():
    torch.save("short", "model.pt")
    print("step", file=open("train.log", "a"))
    shutil.rmtree("older", ignore_errors=True)
def train(steps=10**6):
    model = nn.Linear(4, 4)
    for _ in range(steps):
        model(torch.ones(4)).sum().backward()
"""
ENDINGS = {
    "finally": "try: train()\nfinally: save()",
    "atexit": "atexit.register(save)\ntrain()",
    "before the cut": "save()\ntrain()",
    "a command": "try: train()\nfinally: os.system(f'{sys.executable} -c \"open(\\'model.pt\\', \\'w\\')\"')",
    "caught": "while True:\n  try: train()\n  except BaseException: save()",
    "a thread": "threading.Thread(target=time.sleep, args=[999]).start()\ntrain()",
    "workers": "multiprocessing.get_context('fork').Process(target=lambda: (save(), time.sleep(999)))"
    ".start()\n"
    "loader = iter(torch.utils.data.DataLoader(range(99), num_workers=1))\n"
    "print(*(child.pid for child in multiprocessing.active_children()), file=open('pids', 'w'))\ntrain()",
}


@pytest.fixture
def earlier_run(tmp_path):
    (tmp_path / "older").mkdir()
    files = {tmp_path / name: b"good\n" for name in ("model.pt", "train.log", "older/model.pt")}
    for path, content in files.items():
        path.write_bytes(content)
    return files


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_steps_always_stops_and_leaves_no_changed_file_or_worker(ending, script, earlier_run, tmp_path):
    done = labkit(tmp_path, "diagnose", "--steps", 3, "--out", "run.json", script(CHECKPOINTING + ending))
    assert done.returncode == 0 and load(tmp_path / "run.json").steps == 3, done
    assert {path: path.read_bytes() for path in earlier_run} == earlier_run
    if "pids" in ending:
        workers = list(map(int, (tmp_path / "pids").read_text().split()))
        assert len(workers) == 2 and not any(map(psutil.pid_exists, workers))


def test_a_clean_up_that_never_ends_is_ended(script, tmp_path):
    hurry = "import labkit.diagnosis.cutting as c; c.CLEAN_UP_S = 0.2\n"
    done = labkit(
        tmp_path,
        "diagnose",
        "--steps",
        3,
        script(f"{CHECKPOINTING}{hurry}try: train()\nfinally: time.sleep(999)"),
    )
    assert done.returncode == 0 and "3 steps" in done.stdout


def test_a_program_that_ends_before_the_limit_keeps_what_it_wrote(script, earlier_run, tmp_path):
    done = labkit(
        tmp_path, "diagnose", "--steps", 50, script(CHECKPOINTING + "atexit.register(save)\ntrain(4)")
    )
    assert done.returncode == 0 and torch.load(tmp_path / "model.pt") == "short", done
    assert (tmp_path / "train.log").read_text() == "good\nstep\n" and not (tmp_path / "older").exists()


def test_the_profiler_waits_until_the_script_has_chosen_its_gpu(script, tmp_path):
    asking = "print(torch.autograd._profiler_enabled())\n"
    done = labkit(tmp_path, "diagnose", script(f"for _ in range(3): {asking}x = torch.ones(2)\n{asking}"))
    assert done.stdout.startswith("False\nFalse\nFalse\nTrue\n"), done


def test_the_report_is_saved_even_if_nobody_reads_it(script, tmp_path):
    words = [
        sys.executable,
        "-m",
        "labkit",
        "diagnose",
        "--out",
        "run.json",
        script(CHECKPOINTING + "train(4)"),
    ]
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0 and load(tmp_path / "run.json").steps == 4


def test_out_leaves_a_file_that_the_program_writes_under_the_same_name(script, tmp_path):
    done = labkit(
        tmp_path,
        "diagnose",
        "--out",
        "run.json",
        script(CHECKPOINTING + "train(4); open('run.json', 'w').write('[]')"),
    )
    assert (tmp_path / "run.json").read_text() == "[]" and "run.labkit.json" in done.stdout
