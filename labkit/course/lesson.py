"""The first and the last step of every notebook."""

from __future__ import annotations

import gc
from dataclasses import asdict
from pathlib import Path

import psutil
import torch
from IPython.core.getipython import get_ipython

import labkit
from labkit.core.devices import CPU, about, accelerators_in_use, free_memory
from labkit.course import progress
from labkit.course.cells.current import watch
from labkit.course.cells.shipped import Shipped
from labkit.course.output import note, on_colab, show
from labkit.course.syllabus import LAYERS, LESSONS, Lesson, notebooks_folder
from labkit.machine import Host, host
from labkit.units import format_bytes
from labkit.views.base import render

ROOM_NEEDED = 2**30  # beyond the kernel and torch, which are loaded by the time this is checked

_current: Lesson | None = None


def begin(number: str) -> Host:
    """Load the views, open the progress file, set the threads and the seed, and return `host()`."""
    global _current
    _current = next((lesson for lesson in LESSONS if lesson.number == number), None)
    if _current is None:
        raise ValueError(
            f"There is no lesson {number!r}. Choose from {[lesson.number for lesson in LESSONS]}."
        )
    if shell := get_ipython():
        labkit.load_ipython_extension(shell)
        watch(shell, Shipped(notebooks_folder() / _current.file))
    machine = host()
    torch.set_num_threads(machine.threads)
    torch.manual_seed(0)
    markup = render("lesson.html", lesson=_current, layers=LAYERS, machine=machine, links=not on_colab())
    show(markup, f"{_current.title}, on {machine.summary}", metadata={"labkit": {"machine": machine.summary}})
    facts = {**asdict(machine), "device": str(machine.device)}
    progress.open_lesson(number, lambda text: note(text, "warn")).note(machine=facts)
    if machine.device == CPU and about("cuda").count() and (why := about("cuda").why_unusable()):
        note(f"This lesson runs on the CPU. {why}", "warn")
    if not about(machine.device).reports_allocations:
        note(
            f"On {machine.device.type} the memory of a call cannot be counted, so cells that do that will "
            "stop and say so. To run the whole lesson, unset LABKIT_DEVICE and restart the kernel.",
            "warn",
        )
    if (free := free_memory(CPU)) < ROOM_NEEDED:
        note(
            f"Only {format_bytes(free)} of memory is free, and a lesson needs {format_bytes(ROOM_NEEDED)}. "
            "Earlier notebooks hold theirs until you choose Kernel → Shut Down All Kernels. "
            "Do that, then run this one again.",
            "warn",
        )
    return machine


def _release_memory() -> None:
    if shell := get_ipython():
        shell.displayhook.flush()  # `Out` keeps every result that a cell has shown
    gc.collect()
    for device in [*accelerators_in_use(), CPU]:
        about(device).release_cached_memory()


def finish() -> None:
    """Give back what memory can go without breaking the cells above, and say how to free the rest."""
    _release_memory()
    progress.current().note(finished=progress.now())
    following = next((b for a, b in zip(LESSONS, LESSONS[1:], strict=False) if a == _current), None)
    resident, limit = psutil.Process().memory_info().rss, host().memory_bytes
    file = progress.progress_path(Path.cwd()) or Path(progress.FILE_NAME)
    facts = {"following": following, "resident": resident, "limit": limit, "progress_file": file.name}
    markup = render("finish.html", links=not on_colab(), **facts)
    show(markup, f"This kernel holds {format_bytes(resident)}. Shut it down when you are done.")
