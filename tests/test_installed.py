"""labkit as a learner gets it: from a wheel or a git address, outside the checkout."""

import functools
import importlib.metadata
import os
import shutil
import ssl
import subprocess
import sys
import sysconfig
import threading
import venv
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.error import HTTPError

import pytest

from labkit.publish.files import course_notebooks
from labkit.publish.links import publish, setup_cell
from labkit.publish.notebook import read_notebook
from tests.browser.jupyterlab import lab_server
from tests.publish.samples import code, save

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.name == "nt" or not shutil.which("git"), reason="needs git and symbolic links"),
]

ROOT = Path(__file__).parents[1]
ENV = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}


def run(*command, cwd, env=None):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=ENV | (env or {}), capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def commit(folder):
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    run("git", "add", ".", cwd=folder)
    run("git", *settings, "commit", "-m", "The course", cwd=folder)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, published at its own address and committed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("labkit", "notebooks", "jupyter-config"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", ".ipynb_*"))
    for name in ("pyproject.toml", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    (folder / "README.md").write_text("<!-- badges --><!-- /badges -->")
    publish(folder.as_uri(), folder)
    run("git", "init", cwd=folder)
    commit(folder)
    return folder


@pytest.fixture
def git_host(tmp_path):
    """A folder that is served over https on localhost, its address, and the environment that trusts it."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl, to make a certificate")
    (served := tmp_path / "served").mkdir()
    request = (
        "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    )
    run("openssl", *request.split(), "-keyout", "key.pem", "-out", "certificate.pem", cwd=tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "certificate.pem", tmp_path / "key.pem")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=served)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        direct = ",".join(filter(None, ["127.0.0.1", ENV.get("no_proxy")]))
        trust = {"GIT_SSL_CAINFO": str(tmp_path / "certificate.pem"), "no_proxy": direct}
        yield served, f"https://127.0.0.1:{server.server_port}", trust
        server.shutdown()


@pytest.fixture
def python(tmp_path):
    """A new environment that, like Colab's, has every dependency (linked from this one) but no labkit."""
    folder = tmp_path / "env"
    venv.create(folder, symlinks=True)
    (packages,) = (path for path in folder.glob("lib/python*/site-packages") if path == path.resolve())
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "labkit" not in entry.name and entry.name != "__pycache__":
            (packages / entry.name).symlink_to(entry)
    (folder / "share").symlink_to(Path(sys.prefix, "share"))
    (folder / "etc").symlink_to(Path(sys.prefix, "etc"))
    return folder / "bin/python"


def installed(python):
    return set(run(python, "-m", "pip", "list", "--format=freeze", cwd=python.parent).split())


def check_the_installation(python, tmp_path):
    pytest.importorskip("jupyterlab")
    labkit, work = python.with_name("labkit"), tmp_path / "Mon cours d'été"
    place = run(python, "-c", "import labkit; print(labkit.__file__)", cwd=tmp_path)
    assert place.startswith(str(python.parents[1]))

    work.mkdir()
    mine = save(work / "06-plus-equals.ipynb", code("my_answer = 42"))
    before = mine.read_bytes()
    careless = {"ServerApp": {"ip": "localhost"}, "IdentityProvider": {"token": ""}}
    with lab_server(work, tmp_path / "home", [labkit], careless, ENV) as server:
        listed = {entry["name"] for entry in server.get("/api/contents")["content"]}
        assert listed == {path.name for path in course_notebooks()}
        assert server.info["hostname"] == "127.0.0.1"
        with pytest.raises(HTTPError, match="403"):
            server.get("/api/contents", token=False)
    assert f"token={server.info['token']}" in server.log.read_text()
    assert mine.read_bytes() == before

    # This needs the templates, the style sheets and reveal.js to have been packaged.
    lesson = save(tmp_path / "short.ipynb", code("from labkit.course import begin\nbegin('06');"))
    run(labkit, "slides", lesson, "--out", "decks", cwd=tmp_path)
    assert 'class="lk-bands"' in (tmp_path / "decks/short.html").read_text(encoding="utf-8")


def test_a_wheel_holds_the_whole_course(repository, python, tmp_path):
    run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, repository, cwd=tmp_path)
    run(python, "-m", "pip", "install", "--no-index", *tmp_path.glob("*.whl"), cwd=tmp_path)
    check_the_installation(python, tmp_path)


def test_the_set_up_cell_installs_from_https_and_changes_nothing_else(repository, git_host, python, tmp_path):
    served, address, trust = git_host
    run("git", "clone", repository, clone := tmp_path / "clone", cwd=tmp_path)
    publish(f"{address}/team/course.git", clone)
    commit(clone)
    run("git", "clone", "--bare", clone, served / "team/course.git", cwd=tmp_path)
    run("git", "repack", "-a", "-d", cwd=served / "team/course.git")  # which also lists it for a plain server
    cells = read_notebook(clone / "notebooks/06-plus-equals.ipynb").cells
    cell = next(cell.source for cell in cells if cell.cell_type == "code")
    before = installed(python)
    assert run(python, "-c", f"{cell}\nimport labkit.units", cwd=tmp_path, env=trust) == ""
    (origin,) = python.parents[1].glob("lib/python*/site-packages/torch_labkit-*/direct_url.json")
    assert f"{address}/team/course.git" in origin.read_text()
    assert installed(python) == before | {f"torch-labkit=={importlib.metadata.version('torch-labkit')}"}
    check_the_installation(python, tmp_path)


def test_the_set_up_cell_shows_why_pip_failed(python, tmp_path):
    cell = setup_cell((tmp_path / "absent").as_uri())
    with pytest.raises(AssertionError, match="(?s)RuntimeError: pip could not install labkit:.*absent"):
        run(python, "-c", cell, cwd=tmp_path)
