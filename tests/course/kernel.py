"""A real kernel, which runs a lesson's cells as JupyterLab does: one at a time, each with its id."""

import json
import os
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from jupyter_client.manager import start_new_kernel

from labkit.course.syllabus import LESSONS, notebooks_folder


class Shown(NamedTuple):
    status: str
    text: str
    html: str


class Kernel:
    def __init__(self, client):
        self._client, self.cells = client, []

    def run(self, code, id=None):
        messages = []
        with mock.patch.dict(self._client.session.metadata, cellId=id):
            reply = self._client.execute_interactive(
                code, output_hook=messages.append, timeout=300, stop_on_error=False
            )
        contents = [m["content"] for m in messages if m["msg_type"] != "update_display_data"]
        texts = [c.get("data", {}).get("text/plain") or c.get("ename") or c.get("text", "") for c in contents]
        html = "".join(
            str(v) for c in contents for kind, v in c.get("data", {}).items() if kind != "text/plain"
        )
        return Shown(reply["content"]["status"], "\n".join(filter(None, texts)), html)

    def open(self, number):
        """Begin a lesson. `cell` then runs its cells."""
        (lesson,) = (lesson for lesson in LESSONS if lesson.number == number)
        cells = json.loads((notebooks_folder() / lesson.file).read_bytes())["cells"]
        self.cells = [(cell["id"], "".join(cell["source"])) for cell in cells if cell["cell_type"] == "code"]
        assert self.cell("begin(").status == "ok"

    def cell(self, holding, *edit, with_id=True):
        """Run the first cell that holds some text. An `edit` is an old text and what replaces it."""
        id, source = next((id, source) for id, source in self.cells if holding in source)
        if edit:
            assert edit[0] in source
            source = source.replace(*edit)
        return self.run(source, id if with_id else None)

    def take(self, *cells):
        """Run these cells, which must succeed, and return the text of the last."""
        for holding in cells:
            shown = self.cell(holding)
            assert shown.status == "ok", (holding, shown.text)
        return shown.text


@contextmanager
def new_kernel(folder=None):
    """With a folder, it works there and keeps its progress there."""
    options = {"cwd": folder, "env": os.environ | {"LABKIT_PROGRESS": ""}} if folder else {}
    manager, client = start_new_kernel(startup_timeout=300, **options)
    try:
        yield Kernel(client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
