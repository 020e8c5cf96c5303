"""Recordings that are written by hand, so that a test needs no program and no clock."""

from collections import Counter
from itertools import accumulate

import torch

from labkit.diagnosis.reporting import Diagnosis
from labkit.recording.data import Beat, FirstStep, Inspected, Machine, Marker, Recording, Roofs, Sample
from labkit.recording.frames import Frame, Function, Stack
from labkit.recording.seconds import Seconds

FILE = "/work/train.py"
MACHINE = Machine("a machine", 2, 2, 2**34, Roofs({torch.float32: 1e11}, ((2**20, 1e10),)))
MODULE = "torch.nn.modules.module.Module._call_impl"


def stack(*frames):
    """Outermost first. A number is a line of the user's, and a name is a library's function."""
    made = []
    for frame in reversed(frames):
        if isinstance(frame, int):
            made.append(Frame(Function(FILE, "__main__.<module>"), frame))
        else:
            is_package = frame.startswith(("transformers.", "lightning.", "pandas."))
            function = Function("library.py", frame, "package" if is_package else "built in")
            made.append(Frame(function, 1, "model" if frame == MODULE else ""))
    return Stack(tuple(made))


def samples_of(parts, start=0.0):
    """Each part is a stack, its seconds, and optionally the seconds in which the thread ran."""
    ends = accumulate(part[1] for part in parts)
    return tuple(
        Sample(start + end, seconds, at, *(ran or [seconds]))
        for end, (at, seconds, *ran) in zip(ends, parts, strict=True)
    )


def inspected(*operators, **fields):
    seconds = Seconds()
    for operator in operators:
        seconds[operator.stretch] += operator.seconds
    first = FirstStep(len(operators), 0, 0)
    return Inspected(seconds, seconds, operators, Counter(), first_step=first, **fields)


def recording(source, step, steps=20, **fields):
    """`step(number)` gives the parts of one step."""
    parts = [step(number) for number in range(steps)]
    ends = accumulate(sum(part[1] for part in one) for one in parts)
    beats = tuple(Beat(number, end + 1e-9) for number, end in enumerate(ends, 1))
    return Recording(
        **{
            "sources": {FILE: source},
            "machine": MACHINE,
            "samples": samples_of([part for one in parts for part in one]),
            "beats": {Marker.OPTIMIZER: beats, Marker.BACKWARD: beats},
            "first_work": 0.0,
        }
        | fields
    )


def diagnosed(recording):
    return Diagnosis(recording).report("train.py")
