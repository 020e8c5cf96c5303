"""Reading and running a notebook, the course's or anyone's."""

import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.kernelspec import NATIVE_KERNEL_NAME, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import CellExecutionError, DeadKernelError
from nbconvert.filters.ansi import strip_ansi
from nbformat import NotebookNode

from labkit.publish import PublishError
from labkit.publish.kernel import Runner


def read_notebook(path: Path) -> NotebookNode:
    """The notebook in `path`, as nbformat 4 with Unix line ends, whichever editor saved it."""
    if path.is_dir():
        raise PublishError(f"{path} is a folder. Name the notebooks in it, such as {path / '*.ipynb'}.")
    if not path.exists():
        raise PublishError(f"There is no file {path}.")
    try:
        # Given bytes, json finds the encoding and skips a byte-order mark.
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise PublishError(
            f"{path} is not a notebook: it is not Unicode JSON ({error}). Save it from Jupyter as .ipynb."
        ) from None
    if not isinstance(content, dict) or not isinstance(content.get("cells"), list):
        raise PublishError(
            f"{path} is not a notebook in nbformat 4: it has no cells. Save it from Jupyter as .ipynb."
        )
    cells = [_read_cell(cell, f"{path}, cell {n}") for n, cell in enumerate(content["cells"], 1)]
    metadata = content.get("metadata")
    # Minor version 4 is the last without cell ids, which editors often leave out or repeat.
    return nbformat.from_dict(
        {
            "nbformat": 4,
            "nbformat_minor": 4,
            "metadata": metadata if isinstance(metadata, dict) else {},
            "cells": cells,
        }
    )


def _read_cell(cell: Any, place: str) -> NotebookNode:
    if not isinstance(cell, dict) or cell.get("cell_type") not in ("code", "markdown", "raw"):
        raise PublishError(f"{place} is not a code, markdown or raw cell. Is the file damaged?")
    kind = cell["cell_type"]
    defaults: dict[str, Any] = {"metadata": {}}
    if kind == "code":
        defaults |= {"outputs": [], "execution_count": None}
    cell = defaults | {key: value for key, value in cell.items() if value is not None and key != "id"}
    try:
        nbformat.validate(cell, ref=f"{kind}_cell", version=4, version_minor=4, relax_add_props=True)
    except nbformat.ValidationError as error:
        raise PublishError(f"{place} is not valid nbformat 4: {error.message[:200]}") from None
    (cell,) = nbformat.v4.rwbase.rejoin_lines(nbformat.from_dict({"cells": [cell]})).cells
    cell.source = re.sub(r"\r\n?", "\n", cell.source)
    return cell


def setting(node: Any, *keys: str, default: Any = "") -> Any:
    """`node.metadata[key][key]…`, or `default` if it is absent or of another type: metadata is free-form."""
    value = node.get("metadata")
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, type(default)) else default


def language_of(notebook: NotebookNode) -> str:
    named = setting(notebook, "kernelspec", "language") or setting(notebook, "language_info", "name")
    return named.lower() or "python"


def run_notebook(
    notebook: NotebookNode,
    name: str,
    folder: Path | None = None,
    env: Mapping[str, str] | None = None,
    limit_s: float | None = None,
) -> None:
    """Run every cell, in `folder` or an empty one, and put the new outputs into `notebook`.

    `limit_s` is the longest that one cell may take.
    """
    if not any(cell.cell_type == "code" for cell in notebook.cells):
        return
    kernel = _kernel_manager(notebook, name)
    runner = Runner(notebook, kernel)
    # Nobody guesses in such a run, and it must not use up the predictions of whoever owns the folder.
    variables = {**os.environ, "LABKIT_PROGRESS": "off", **(env or {})}
    try:
        with tempfile.TemporaryDirectory(prefix="labkit-", ignore_cleanup_errors=True) as scratch:
            # A private socket, where its path fits, cannot lose a race for a port or be read by other users.
            if os.name == "posix" and len(os.fsencode(scratch)) < 80:
                kernel.transport, kernel.ip = "ipc", f"{scratch}/.kernel"
            runner.run(limit_s, cwd=str(folder or scratch), env=variables)
    except (CellExecutionError, RuntimeError, OSError) as error:
        if runner.running is None:
            raise PublishError(
                f"The kernel for {name} did not start: {error}. "
                "See whether it starts in Jupyter, or use the saved outputs with --no-execute."
            ) from None
        if not isinstance(error, (CellExecutionError, DeadKernelError, TimeoutError)):
            raise
        index = runner.running[0]
        raise PublishError(
            f"{name}, cell {index + 1} of {len(notebook.cells)} failed{_quotation(notebook.cells[index])}\n"
            f"{_cause(error, limit_s)}"
        ) from None


def _cause(error: Exception, limit_s: float | None) -> str:
    leave_out = "tag the cell skip-execution"
    if isinstance(error, TimeoutError):
        return f"It had not ended after {limit_s:g} s. Allow more with --timeout SECONDS, or {leave_out}."
    if not isinstance(error, CellExecutionError):
        return "The kernel died, perhaps for lack of memory, or because this cell or the one before ended it."
    if error.ename == "StdinNotImplementedError":
        return f"It asks for input, and nobody can type here. Write the answer into the code, or {leave_out}."
    return f"{error.ename}: {error.evalue}"


def _quotation(cell: NotebookNode) -> str:
    """The line that failed, as IPython's traceback marks it, or else how the cell begins."""
    errors = ["\n".join(output.traceback) for output in cell.outputs if output.output_type == "error"]
    marked = re.search(
        r"^(?:-+> *|\s*Cell In ?\[\d+\], line |.*\.py\", line )(\d+)", strip_ansi("".join(errors)), re.M
    )
    # IPython drops a cell's leading blank lines, and numbers a magic's body in its own way.
    lines = re.sub(r"\A\s*\n", "", cell.source).splitlines()
    if marked and 1 < len(lines) >= int(marked[1]) and not lines[0].startswith("%%"):
        return f" at line {marked[1]}:\n    {lines[int(marked[1]) - 1].strip()}"
    return ":\n" + "\n".join(f"    {line}" for line in lines[:8] + ["…"] * (len(lines) > 8))


def _kernel_manager(notebook: NotebookNode, name: str) -> AsyncKernelManager:
    """The notebook's own kernel if it has a special one that is installed, else this very Python."""
    wanted, installed = setting(notebook, "kernelspec", "name").lower(), KernelSpecManager()
    if wanted != NATIVE_KERNEL_NAME and wanted in installed.find_kernel_specs():
        return AsyncKernelManager(kernel_name=wanted, kernel_spec_manager=installed)
    if not language_of(notebook).startswith("python"):
        raise PublishError(
            f"{name} needs a {language_of(notebook)} kernel, and {wanted!r} is not installed. "
            "Install it, or use the saved outputs with --no-execute."
        )
    here = KernelSpecManager(kernel_dirs=[])
    return AsyncKernelManager(kernel_name=NATIVE_KERNEL_NAME, kernel_spec_manager=here)
