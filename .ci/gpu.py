"""`make gpu`: run the GPU tests, `reproduce` and the lessons on a CUDA device, and keep the evidence.

Each part is a process of its own with under ten minutes. A part that is run again replaces its own files.
"""

from __future__ import annotations

import argparse
import datetime
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # labkit need not be installed

from labkit.course.syllabus import LESSONS  # noqa: E402
from labkit.machine import host  # noqa: E402
from labkit.machine.processes import kill_tree  # noqa: E402
from labkit.reproduce import EXPERIMENTS  # noqa: E402

LIMIT_S = 570
RUN_LESSON = """
import sys, nbformat, pathlib
from labkit.publish.notebook import read_notebook, run_notebook
source, target = map(pathlib.Path, sys.argv[1:])
notebook = read_notebook(source)
try:
    run_notebook(notebook, source.name)
finally:
    nbformat.write(notebook, target)
"""


def parts(folder: Path) -> dict[str, list[str]]:
    """Python's arguments for each part."""
    lessons = {
        f"lessons-{lesson.number}": ["-c", RUN_LESSON, f"notebooks/{lesson.file}", str(folder / lesson.file)]
        for lesson in LESSONS
    }
    return {
        "doctor": ["-m", "labkit", "doctor"],
        "tests": ["-m", "pytest", "tests", "-m", "gpu", "-v"],
        **{
            f"reproduce-{name}": ["-m", "labkit", "reproduce", "--json", "--only", name]
            for name in EXPERIMENTS
        },
        **lessons,
    }


def run_part(name: str, arguments: list[str], folder: Path, device: str, limit_s: float) -> str:
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "LABKIT_DEVICE": device, "PYTHONPATH": paths, "PYTHONIOENCODING": "utf-8"}
    output, start = folder / f"{name}.{'json' if '--json' in arguments else 'txt'}", time.monotonic()
    with output.open("wb") as printed, (folder / f"{name}.log").open("wb") as errors:
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=env, stdout=printed, stderr=errors
        )
        try:
            outcome = "FAILED" if process.wait(limit_s) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "FAILED, out of time"
        finally:
            if process.poll() is None:
                kill_tree(process.pid)
                process.wait()
    return f"{outcome} in {time.monotonic() - start:.0f} s"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make gpu", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help="such as tests, reproduce, lessons or lessons-06 (default: all)"
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-evidence"), help="default: ./gpu-evidence")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--limit", type=float, default=LIMIT_S, help="seconds for each part")
    options = parser.parse_args(argv)
    known = parts(folder := options.out.resolve())
    if unknown := [word for word in options.parts if not any(name.startswith(word) for name in known)]:
        parser.error(f"There is no part {unknown[0]!r}. Choose from {', '.join(known)}.")
    try:
        machine = host(options.device)
    except ValueError as error:
        parser.error(str(error))
    folder.mkdir(parents=True, exist_ok=True)
    failures = 0
    for name in (name for name in known if name.startswith(tuple(options.parts) or "")):
        outcome = run_part(name, known[name], folder, options.device, options.limit)
        failures += outcome.startswith("FAILED")
        line = f"{datetime.date.today()}  {name}: {outcome}  ({machine.summary})"
        print(line, flush=True)
        with (folder / "summary.txt").open("a", encoding="utf-8") as summary:
            print(line, file=summary)
    print(f"The evidence is in {folder}.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
