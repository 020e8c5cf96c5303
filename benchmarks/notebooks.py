"""Each notebook's time and peak memory, child processes included.

    python benchmarks/notebooks.py [--cold] [--one-core] [NUMBER ...]

`--cold` gives every notebook an empty compile cache. Without it, run `labkit warm` first.
`--one-core` holds the notebook to one core, as on Binder. It needs Linux.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil

from labkit import host
from labkit.publish.notebook import read_notebook, run_notebook

FOLDER = Path(__file__).parents[1] / "notebooks"


def family_bytes() -> int:
    """Resident bytes of the kernel, and those that each process which it started has for itself."""
    total = 0
    for kernel in psutil.Process().children():
        with suppress(psutil.Error):
            total += kernel.memory_info().rss
            total += sum(child.memory_full_info().uss for child in kernel.children(recursive=True))
    return total


def to_one_core() -> None:
    """This thread and the kernel that it starts. The sampling stays free to use another core."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def measure(path: Path, cold: bool, one_core: bool) -> tuple[float, int]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        ThreadPoolExecutor(1, initializer=to_one_core if one_core else None) as pool,
    ):
        # Inductor keeps precompiled headers in the temporary folder, wherever its cache is.
        empty = {"TORCHINDUCTOR_CACHE_DIR": scratch, "TMPDIR": scratch} if cold else {}
        start, peak = time.perf_counter(), 0
        running = pool.submit(run_notebook, read_notebook(path), path.name, env=empty)
        while not wait([running], timeout=0.1).done:
            peak = max(peak, family_bytes())
        running.result()
        return time.perf_counter() - start, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", default=["[0-9]"])
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--one-core", action="store_true")
    options = parser.parse_args()
    print(f"{host().summary}\nLimits: {240 if options.cold else 90} s and 1.5 GB\n")
    for number in options.numbers:
        for path in sorted(FOLDER.glob(f"{number}*.ipynb")):
            seconds, peak = measure(path, options.cold, options.one_core)
            print(f"{path.stem:28}{seconds:5.0f} s{peak / 1e9:7.2f} GB", flush=True)


if __name__ == "__main__":
    main()
