"""Puts the learner's progress on the start page, so that it shows before any cell is run.

The server adds it as it hands the page out. Writing it into the file would make a JupyterLab that has the
page open ask which of two versions to keep.
"""

import functools
import inspect
from pathlib import Path
from typing import Any

from labkit.course.overview import overview
from labkit.publish.files import PROGRESS_TAG, START_PAGE
from labkit.publish.notebook import setting


def _with_progress(model: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Replace the output of the page's progress cell, and nothing else."""
    if model["path"] == START_PAGE and model["type"] == "notebook" and model["content"]:
        for cell in model["content"]["cells"]:
            if "outputs" in cell and PROGRESS_TAG in setting(cell, "tags", default=[]):
                data = {"text/markdown": overview(folder)}
                cell["outputs"] = [{"output_type": "display_data", "metadata": {}, "data": data}]
    return model


def serve_progress(contents_manager: Any, folder: Path) -> None:
    """The server has hooks for saving and none for reading, so its manager's `get` is wrapped."""
    get = contents_manager.get

    async def once_read(reading: Any) -> dict[str, Any]:
        return _with_progress(await reading, folder)

    @functools.wraps(get)
    def get_with_progress(*args: Any, **kwargs: Any) -> Any:
        model = get(*args, **kwargs)  # the user's configuration may have chosen a manager that is not async
        return once_read(model) if inspect.isawaitable(model) else _with_progress(model, folder)

    contents_manager.get = get_with_progress
