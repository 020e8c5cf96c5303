"""`labkit lab`: JupyterLab on the learner's work folder."""

import importlib.util
import os
import secrets
import sys
from pathlib import Path

from labkit.publish import PublishError
from labkit.publish.files import START_PAGE, course_notebooks
from labkit.publish.start_page import serve_progress
from labkit.publish.workdir import copy_notebooks


def open_lab(folder: Path, *, port: int | None = None, browser: bool = True) -> None:
    """Copy the course to `folder` and serve it on localhost, behind a token, until interrupted."""
    if importlib.util.find_spec("jupyterlab") is None:
        raise PublishError(f"JupyterLab is not installed. Run: {sys.executable} -m pip install jupyterlab")
    from jupyterlab.labapp import LabApp

    folder = folder.resolve()
    print(copy_notebooks(course_notebooks(), folder))
    print(f"Your work is saved in {folder}. Press Ctrl-C twice to stop.", flush=True)

    # The kernel and `!labkit` must come from this environment, activated or not.
    os.environ.setdefault("JUPYTER_PREFER_ENV_PATH", "1")
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    os.chdir(folder)

    # Options on the command line outrank the user's Jupyter configuration.
    options = ["--ServerApp.ip=127.0.0.1", f"--ServerApp.root_dir={folder}", "--allow-root"]
    if (folder / START_PAGE).exists():
        options.append(f"--LabApp.default_url=/lab/tree/{START_PAGE}")
    if port is not None:
        options += [f"--ServerApp.port={port}", "--ServerApp.port_retries=0"]
    if not browser:
        options.append("--no-browser")
    server = LabApp.initialize_server(argv=options)
    if folder != course_notebooks()[0].parent.resolve():  # there, saving would put outputs into the checkout
        serve_progress(server.contents_manager, folder)
    identity = server.identity_provider
    if not identity.token:
        # The user's configuration switched it off. Jupyter prints only a token marked as generated.
        identity.token, identity.token_generated = secrets.token_hex(24), True
    server.start()
