"""Runs a notebook's cells in a kernel, and sees to it that the run ends."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import psutil
import zmq
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbformat import NotebookNode

from labkit.publish.pages import say

PATIENCE_S = 60  # a cell that takes longer is mentioned, so that nobody takes the build for stuck


class Runner(NotebookClient):
    """nbclient in a thread of its own, watched by the calling thread, which keeps the clock and hears Ctrl+C.

    In the main thread nbclient would take Ctrl+C for itself, and a flood of output can starve its own timer.
    """

    def __init__(self, notebook: NotebookNode, kernel: AsyncKernelManager) -> None:
        super().__init__(
            notebook,
            km=kernel,
            timeout=None,
            startup_timeout=300,
            iopub_timeout=120,
            record_timing=False,
            on_cell_execute=self._note_the_start,
        )
        self.manager = kernel
        self.running: tuple[int, float] | None = None  # the cell's index, and when it began

    def _note_the_start(self, cell: NotebookNode, cell_index: int) -> None:
        self.running = cell_index, time.monotonic()

    def process_message(self, msg: dict[str, Any], cell: NotebookNode, cell_index: int) -> Any:
        try:
            return super().process_message(msg, cell, cell_index)
        finally:
            # nbclient answers an Output widget on the socket on which it awaits the cell's reply, and it
            # sends behind asyncio's back. ZeroMQ signals an arrival only once, and a send uses that signal
            # up, so a reply that is already there would never be read. Asking for events wakes the reader.
            if self.kc is not None:
                self.kc.shell_channel.socket.get(zmq.EVENTS)

    def run(self, limit_s: float | None, **options: Any) -> None:
        """Raises TimeoutError if one cell takes longer than `limit_s`. The kernel is gone afterwards."""
        mentioned = None
        with ThreadPoolExecutor(1) as pool:
            work = pool.submit(self.execute, cleanup_kc=True, **options)
            try:
                while not wait([work], timeout=0.25).done:
                    if limit_s is None or (running := self.running) is None:
                        continue
                    index, taken = running[0], time.monotonic() - running[1]
                    if taken > limit_s:
                        raise TimeoutError
                    if taken > PATIENCE_S and mentioned != index:
                        mentioned = index
                        say(f"Cell {index + 1} is still running. It may take {limit_s:g} s.", sys.stderr)
            finally:
                while not work.done():
                    self._kill_the_kernel()
                    wait([work], timeout=0.25)
        work.result()

    def _kill_the_kernel(self) -> None:
        """With whatever it has started. nbclient then finds it dead, and cleans up."""
        if pid := getattr(self.manager.provisioner, "pid", None):
            with suppress(psutil.NoSuchProcess):
                kernel = psutil.Process(pid)
                for process in [*kernel.children(recursive=True), kernel]:
                    process.kill()
