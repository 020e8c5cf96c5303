"""Small traces, written event by event in Kineto's format. Times are in microseconds."""

import itertools
import json

from labkit.recording.trace import Trace
from labkit.recording.trace_events import Builder

LOADER = "enumerate(DataLoader)#_{}DataLoaderIter.__next__"


class Written:
    def __init__(self, rank=None):
        self.events, self.rank, self._ids = [], rank, itertools.count(1)

    def span(self, category, name, start, length, thread=1, **args):
        times = {"ts": start, "dur": length}
        self.events.append(
            {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": thread, **times, "args": args}
        )

    def range(self, name, start, length, thread=1):
        self.span("user_annotation", name, start, length, thread)

    def queue(self, call, start, length, category, name, begins, takes, thread=1):
        number = next(self._ids)
        self.span("cuda_runtime", call, start, length, thread, correlation=number)
        self.span(category, name, begins, takes, 7, correlation=number, device=0, stream=7)

    def operator(
        self, name, start, begins, takes, thread=1, kernel="kernel", call="cudaLaunchKernel", **args
    ):
        """It takes the host 10 µs, and its kernel runs from `begins` on."""
        self.span("cpu_op", name, start, 10, thread, **args)
        self.queue(call, start + 2, 5, "kernel", kernel, begins, takes, thread)

    def trace(self):
        builder = Builder()
        for e in self.events:
            start, end = 1000 * e["ts"], 1000 * (e["ts"] + e["dur"])
            builder.add(e["cat"], e["name"], e["pid"], e["tid"], start, end, e["args"])
        return Trace(*builder.finish())

    def text(self):
        job = {} if self.rank is None else {"distributedInfo": {"rank": self.rank}}
        return json.dumps({**job, "traceEvents": self.events})

    def save(self, path):
        path.write_text(self.text())
        return path


def loading(fetches, workers="SingleProcess", name="aten::mm"):
    """Each step fetches a batch, and then runs one kernel for 10 ms."""
    written, now = Written(), 0
    for step, fetch in enumerate(fetches):
        written.range(f"ProfilerStep#{step}", now, fetch + 10_010)
        written.range(LOADER.format(workers), now, fetch)
        written.operator(name, now + fetch, now + fetch + 10, 10_000)
        now += fetch + 10_010
    return written
