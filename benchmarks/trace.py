"""`diagnose` on a large generated trace, beside `json.load` and HolisticTraceAnalysis.

python benchmarks/trace.py [--megabytes 100] [--times 10] [--repeats 3] [--hta PYTHON]
python benchmarks/trace.py --check FOLDER [--hta PYTHON]

Each reader runs in a process of its own. Its time and peak memory are counted from the end of its imports,
which are given apart. `--check` sets the idle time of each trace in a folder beside HolisticTraceAnalysis's.
"""

import argparse
import importlib.util
import itertools
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labkit.units import format_bytes, format_ratio, format_seconds, text_table

# Each reader's imports, and then its work on `path`.
READERS = {
    "json.load": ("", "json.load(open(path))"),
    "labkit": (
        "from labkit import diagnose",
        "run = diagnose(path); str(run); idle = sum(run.gpu.idle.values())",
    ),
    "HolisticTraceAnalysis": (
        "from hta.trace_analysis import TraceAnalysis",
        "job = TraceAnalysis({0: path}, '/', include_last_profiler_step=True)\n"
        "idle = float(job.get_temporal_breakdown(visualize=False)['idle_time(us)'][0]) / 1e6\n"
        "job.get_gpu_kernel_breakdown(visualize=False)",
    ),
}
# The peak so far would hide what the work takes, so the start is the memory that is in use.
MEASURED = """
import json, resource, sys, time, psutil
path, idle, first = sys.argv[1], None, time.perf_counter()
{}
before, start = psutil.Process().memory_info().rss, time.perf_counter()
{}
seconds = time.perf_counter() - start
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(json.dumps(dict(seconds=seconds, bytes=peak - before, imports=start - first, base=before, idle=idle)))
"""
OPERATORS = ["linear", "gelu", "layer_norm", "add", "dropout", "softmax", "mul", "bmm"]


def training_events() -> Iterator[dict[str, Any]]:
    """Steps without end, with a loader, Python frames, shapes, flows, a backward thread and a wait."""
    rng, ids, now, free = random.Random(0), itertools.count(1), 1e12, 0.0

    def span(category: str, name: str, tid: int, start: float, end: float, **args: Any) -> dict[str, Any]:
        times = {"ts": round(start, 3), "dur": round(end - start, 3)}
        return {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": tid, **times, "args": args}

    for step in itertools.count():
        first, now = now, now + rng.uniform(1000, 3000)
        yield span(
            "user_annotation", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 1, first, now
        )
        for tid, layer in itertools.product((1, 2), range(200)):
            name, number, end = OPERATORS[layer % len(OPERATORS)], next(ids), now + rng.uniform(25, 40)
            args = {"External id": number, "Sequence number": 200 * step + layer, "Fwd thread id": tid - 1}
            args |= {"Input type": ["float", "float"], "Input Dims": [[8, 64, 64]] * 2, "Ev Idx": number}
            if tid == 1:
                frame = {"Python parent id": number - 1, "Python id": number, "Ev Idx": number}
                yield span("python_function", f"model.py({layer % 40}): forward", 1, now, end, **frame)
                yield span("python_function", "torch/nn/functional.py(9): f", 1, now + 1, end - 1, **frame)
            else:
                node = f"autograd::engine::evaluate_function: {name.title()}Backward0"
                yield span("cpu_op", node, 2, now, end, **args)
            inner = args | {"Fwd thread id": 0}
            yield span("cpu_op", f"aten::{name}", tid, now + 2, end - 2, **inner)
            yield span("cpu_op", "aten::empty", tid, now + 3, now + 5, **inner)
            link = {"External id": number, "correlation": number}
            yield span("cuda_runtime", "cudaLaunchKernel", tid, now + 8, now + 14, cbid=211, **link)
            start = max(free + 1, now + 18)
            free, now = start + rng.expovariate(1 / 25), end + 2
            kernel = (
                f"void at::native::vectorized_elementwise_kernel<4, at::native::{name}_kernel<float> >(int)"
            )
            grid = {"device": 0, "context": 1, "stream": 7, "grid": [128, 1, 1], "block": [256, 1, 1]}
            yield span("kernel", kernel, 7, start, free, **link, **grid) | {"pid": 0}
            for phase, pid, lane, time in (("s", 1, tid, end - 20), ("f", 0, 7, start)):
                flow = {"ph": phase, "id": number, "pid": pid, "tid": lane, "ts": round(time, 3)}
                yield flow | {"cat": "ac2g", "name": "ac2g"}
        end = max(now, free) + 5
        yield span("cuda_runtime", "cudaDeviceSynchronize", 1, now, end, correlation=next(ids))
        yield span("user_annotation", f"ProfilerStep#{step}", 1, first, now := end)


def write_trace(path: Path, nbytes: float) -> None:
    with path.open("w") as file:
        size = file.write('{"schemaVersion": 1, "distributedInfo": {"rank": 0}, "traceEvents": [\n')
        for event in training_events():
            size += file.write(json.dumps(event))
            if size >= nbytes and event["name"].startswith("ProfilerStep"):
                break
            size += file.write(",\n")
        file.write("]}")


def measured(reader: str, path: Path, python: str) -> dict[str, Any]:
    """What the reader took, or why it failed under "error"."""
    command = [python, "-c", MEASURED.format(*READERS[reader]), str(path.resolve())]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return {"error": (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1][:70]}
    return json.loads(done.stdout.splitlines()[-1])


def race(megabytes: float, pythons: dict[str, str], repeats: int) -> float:
    """Prints the fastest run of each reader, and returns labkit's seconds for a byte."""
    with tempfile.TemporaryDirectory() as folder:
        write_trace(path := Path(folder, "trace.json"), megabytes * 1e6)
        size = path.stat().st_size
        rounds = [
            {name: measured(name, path, python) for name, python in pythons.items()} for _ in range(repeats)
        ]
    best = {
        name: min((one[name] for one in rounds), key=lambda run: run.get("seconds", 0)) for name in pythons
    }
    base, rows = best["json.load"], []
    for name, run in best.items():
        if "error" in run:
            rows.append([name, f"failed: {run['error']}", "", "", "", ""])
            continue
        time, memory = (
            format_ratio(run[key] / base[key]) if key in base else "" for key in ("seconds", "bytes")
        )
        imports = f"{format_seconds(run['imports'])}, {format_bytes(run['base'])}"
        rows.append([name, format_seconds(run["seconds"]), time, format_bytes(run["bytes"]), memory, imports])
    header = [f"{size / 1e6:,.0f} MB", "time", "of json.load", "peak memory", "of json.load", "imports"]
    print(text_table(header, rows), end="\n\n")
    return best["labkit"].get("seconds", float("nan")) / size


def check(folder: Path, python: str) -> None:
    from labkit import diagnose

    rows = []
    for path in sorted(folder.glob("*.json.gz")):
        if gpu := diagnose(path).gpu:
            ours, run = sum(gpu.idle.values()), measured("HolisticTraceAnalysis", path, python)
            theirs = run.get("error") or f"{run['idle'] * 1e3:,.3f}"
            rows.append([path.name, f"{ours * 1e3:,.3f}", theirs])
    print(text_table(["idle time (ms)", "labkit", "HolisticTraceAnalysis"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--times", type=float, default=10, help="how much larger the second trace is")
    parser.add_argument("--repeats", type=int, default=3, help="of the first size; the second runs once")
    parser.add_argument("--hta", metavar="PYTHON", help="an interpreter that has HolisticTraceAnalysis")
    parser.add_argument("--check", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    hta = arguments.hta or (sys.executable if importlib.util.find_spec("hta") else None)
    if arguments.check:
        if not hta:
            parser.error(
                "--check needs HolisticTraceAnalysis. Install it, or name its interpreter with --hta."
            )
        check(arguments.check, hta)
        return
    pythons = dict.fromkeys(["json.load", "labkit"], sys.executable)
    small = race(
        arguments.megabytes, pythons | ({"HolisticTraceAnalysis": hta} if hta else {}), arguments.repeats
    )
    large = race(arguments.megabytes * arguments.times, pythons, 1)
    print(
        f"At {arguments.times:g} times the size, labkit takes {format_ratio(large / small)} as long for a "
        "byte."
    )


if __name__ == "__main__":
    main()
