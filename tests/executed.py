"""A pytest plugin that watches nbval run the notebooks, so that each needs to run only once.

The `executed` fixture has their outputs, for the slide tests. In the same kernel, a lesson is then run
backwards for `executed_again`, and its cells are edited for `executed_edited`. With --notebook-memory each
notebook is held to a memory limit.
"""

import copy
import os
import threading
import time
from contextlib import nullcontext, suppress
from unittest import mock

import nbformat
import psutil
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionComplete
from nbformat import from_dict
from nbformat.v4 import new_code_cell

from labkit.publish.notebook import read_notebook, run_notebook
from tests.course.running import (
    QUIET,
    WITHOUT_COMPILERS,
    again_and_backwards,
    each_open_cell_ruined,
    uses_a_compiler,
)

RUNS, WANTED = pytest.StashKey[dict](), pytest.StashKey[set]()
# Lesson 13 saves a page where it runs.
IN_AN_EMPTY_FOLDER = "import os, tempfile; _folder = tempfile.TemporaryDirectory(); os.chdir(_folder.name)"
MORE_CELLS = {"executed_again": again_and_backwards, "executed_edited": each_open_cell_ruined}
READERS = {"executed", *MORE_CELLS}


class MemoryWatch(threading.Thread):
    """Samples a kernel together with what it starts, such as the compiler: a container counts them all."""

    def __init__(self, pid):
        super().__init__(daemon=True)
        self.kernel, self.stopped = psutil.Process(pid), threading.Event()
        self.kernel_peak = self.total_peak = 0
        self.start()

    def run(self):
        while not self.stopped.wait(0.1):
            with suppress(psutil.Error):  # a process may end between being listed and being read
                own = self.kernel.memory_info().rss
                self.kernel_peak = max(self.kernel_peak, own)
                others = sum(child.memory_full_info().uss for child in self.kernel.children(recursive=True))
                self.total_peak = max(self.total_peak, own + others)


class Run:
    """One notebook under nbval. nbval drops display updates, so nbclient reads the same messages too."""

    def __init__(self, collector, watch_memory):
        self.notebook = read_notebook(collector.path)
        self.code = [n for n, cell in enumerate(self.notebook.cells) if cell.cell_type == "code"]
        self.passed, self.seconds, self.messages, self.more = 0, 0.0, [], {}
        self.reader = NotebookClient(self.notebook, record_timing=False)
        self.reader.kc = collector.kernel.kc
        self.memory = MemoryWatch(collector.kernel.km.provisioner.pid) if watch_memory else None
        receive = collector.get_kernel_message

        def listen(*args, **kwargs):
            self.messages.append(receive(*args, **kwargs))
            return copy.deepcopy(self.messages[-1])

        collector.get_kernel_message = listen

    def keep_outputs(self, code_cell_number):
        index = self.code[code_cell_number]
        request = self.messages[-1]["parent_header"]["msg_id"]
        self.reader.clear_before_next_output = False
        for message in self.messages:
            if message["parent_header"].get("msg_id") == request:
                with suppress(CellExecutionComplete):
                    self.reader.process_message(message, self.notebook.cells[index], index)
        self.messages.clear()
        self.passed += 1

    def run_more(self, cells):
        """As JupyterLab does, this tells the kernel each cell's id."""
        reader = NotebookClient(from_dict({"cells": cells, "metadata": {}}), record_timing=False)
        reader.kc = self.reader.kc
        for index, cell in enumerate(reader.nb.cells):

            def keep(message, cell=cell, index=index):
                if message["msg_type"] != "update_display_data":  # each card stays as it first showed
                    with suppress(CellExecutionComplete):
                        reader.process_message(message, cell, index)

            reader.clear_before_next_output = False
            with mock.patch.dict(reader.kc.session.metadata, cellId=cell.id):
                reader.kc.execute_interactive(cell.source, output_hook=keep, timeout=600, stop_on_error=False)
        return reader.nb.cells

    @property
    def complete(self):
        return self.passed == len(self.code)


def pytest_addoption(parser):
    parser.addoption(
        "--notebook-memory",
        type=float,
        metavar="GB",
        help="print each notebook's time and peak memory, and fail one that needs more than this",
    )


def pytest_configure(config):
    config.stash[RUNS] = {}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Each notebook comes first, and then in the same process whatever reads its outputs."""
    readers = {
        item: item.callspec.params["path"] for item in items if READERS & {*getattr(item, "fixturenames", ())}
    }
    config.stash[WANTED] = {
        (path.name, name)
        for item, path in readers.items()
        for name in MORE_CELLS
        if name in item.fixturenames
        and (config.getoption("thorough") or not item.get_closest_marker("thorough"))
    }
    together = readers | {item: item.path for item in items if item.path.suffix == ".ipynb"}
    for item, path in together.items():
        item.add_marker(pytest.mark.xdist_group(path.stem))
    # Slow tests go before quick ones, so that two processes finish at about the same time.
    items.sort(key=lambda item: (item not in together, item in readers, not item.get_closest_marker("slow")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    """A lesson that asks for no compiler gets none, which shows that it needs none."""
    is_plain = item.path.name[0].isdigit() and item.cell_num == 0 and not uses_a_compiler(item.path)
    with mock.patch.dict(os.environ, WITHOUT_COMPILERS) if is_plain else nullcontext():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if item.path.suffix != ".ipynb":
        return (yield)
    runs, limit = item.config.stash[RUNS], item.config.getoption("notebook_memory")
    if item.path.name not in runs:
        runs[item.path.name] = Run(item.parent, watch_memory=limit is not None)
        if item.path.name[0].isdigit():
            runs[item.path.name].run_more([new_code_cell(f"{QUIET}; {IN_AN_EMPTY_FOLDER}")])
    run, last = runs[item.path.name], item.cell_num == len(runs[item.path.name].code) - 1
    item.output_timeout = 120  # nbval's own 5 s can pass on a loaded machine
    start = time.perf_counter()
    try:
        result = yield
    finally:
        run.seconds += time.perf_counter() - start
        if last and run.memory:
            run.memory.stopped.set()
    run.keep_outputs(item.cell_num)
    for name, more_cells in MORE_CELLS.items():
        if last and run.complete and (item.path.name, name) in item.config.stash[WANTED]:
            run.more[name] = run.run_more(more_cells(nbformat.read(item.path, 4)))
    if last and run.memory and run.memory.total_peak > limit * 1e9:
        pytest.fail(f"{item.path.name} needed {run.memory.total_peak / 1e9:.2f} GB, over {limit} GB")
    return result


def pytest_terminal_summary(terminalreporter, config):
    watched = {name: run for name, run in config.stash[RUNS].items() if run.memory}
    if watched:
        terminalreporter.section("notebooks: time, peak of the kernel, peak with its subprocesses")
    for name, run in watched.items():
        peaks = f"{run.memory.kernel_peak / 1e9:5.2f} GB  {run.memory.total_peak / 1e9:5.2f} GB"
        terminalreporter.line(f"{name:32} {run.seconds:4.0f} s  {peaks}")


@pytest.fixture(scope="session")
def executed(pytestconfig):
    """Gives a course notebook with its outputs: nbval's if it ran it all in this session, else new ones."""
    fresh = {}

    def get(path):
        run = pytestconfig.stash[RUNS].get(path.name)
        if run and run.complete:
            return run.notebook
        if path not in fresh:
            notebook = read_notebook(path)
            run_notebook(notebook, path.name)
            fresh[path] = notebook
        return fresh[path]

    return get


def with_more_cells(config, path, name):
    """A lesson's cells with their outputs, and the same of the cells that were run after them."""
    if (run := config.stash[RUNS].get(path.name)) and name in run.more:
        return run.notebook.cells, run.more[name]
    notebook = read_notebook(path)
    count, more = len(notebook.cells), MORE_CELLS[name](nbformat.read(path, 4))
    notebook.cells = [new_code_cell(QUIET), *notebook.cells, *more]
    run_notebook(notebook, path.name)
    return notebook.cells[1 : count + 1], notebook.cells[count + 1 :]


@pytest.fixture(scope="session")
def executed_again(pytestconfig):
    """Gives a lesson's cells with their outputs, from its first run and then from `again_and_backwards`."""
    return lambda path: [
        cell for part in with_more_cells(pytestconfig, path, "executed_again") for cell in part
    ]


@pytest.fixture(scope="session")
def executed_edited(pytestconfig):
    """Gives the cells of `each_open_cell_ruined` with their outputs."""
    return lambda path: with_more_cells(pytestconfig, path, "executed_edited")[1]
