"""The repository's address, as it appears in the notebooks' set-up cells and the README's badges."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from labkit.files import replace_file
from labkit.publish import PublishError
from labkit.publish.files import GLOSSARY, START_PAGE, notebooks_in
from labkit.publish.notebook import read_notebook, setting
from labkit.units import plural

_GITHUB = "https://github.com/"
_OPEN, _CLOSE = b"<!-- badges -->", b"<!-- /badges -->"
# The address goes into Python source and Markdown, so these admit nothing that either would act on.
_PATH = r"(?:/(?:[\w.~+-]|%[0-9A-Fa-f]{2})+)+"
_REMOTE = re.compile(rf"https?://[A-Za-z0-9]+(?:[.-]+[A-Za-z0-9]+)*(?::\d{{1,5}})?{_PATH}", re.ASCII)
_ADDRESS = re.compile(r"""^(REPOSITORY *= *)(["']).*?\2""", re.MULTILINE)
_LOCAL = re.compile(rf"file://(?:/[A-Za-z]:)?{_PATH}", re.ASCII)
# The form of a repository's path on each well-known host. GitLab has groups within groups.
_HOSTS = {
    **dict.fromkeys(["github.com", "bitbucket.org", "codeberg.org", "gitea.com", "git.sr.ht"], "[^/]+/[^/]+"),
    "gitlab.com": ".+/.+",
}
# What the same programs put after OWNER/REPOSITORY, wherever they are hosted.
_PAGES = frozenset({"blob", "branch", "branches", "browse", "commit", "commits", "raw", "src", "tree"})

_SETUP_CELL = """\
# Set-up: installs labkit where it is missing (on Colab, say) and upgrades nothing.
import importlib.util
import subprocess
import sys

REPOSITORY = "{url}"

if importlib.util.find_spec("labkit") is None:
    if not REPOSITORY:
        raise RuntimeError("Set REPOSITORY to the course's git address and run this again.")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", f"git+{{REPOSITORY}}"]
    if (installed := subprocess.run(pip, capture_output=True, text=True)).returncode:
        raise RuntimeError(f"pip could not install labkit:\\n{{installed.stderr}}")
    importlib.invalidate_caches()"""


def setup_cell(url: str | None = None) -> str:
    """The source of every notebook's first code cell, which bears the tag "setup"."""
    return _SETUP_CELL.format(url=url or "")


def parse_address(text: str) -> str:
    """`text` as the one spelling that pip, Binder and Colab all take."""
    # No message repeats a refused address, since it may hold a password.
    url = (
        re.sub(r"^[\w+]+://", lambda scheme: scheme[0].lower(), text.strip()).removeprefix("git+").rstrip("/")
    )
    if "@" in url or url.startswith("ssh://"):
        raise PublishError(
            "The address has a user name, a token or SSH in it, and every learner would see it. "
            "Give the public address, of the form https://HOST/OWNER/REPOSITORY."
        )
    if not (_REMOTE.fullmatch(url) or _LOCAL.fullmatch(url)) or {".", ".."} & set(url.split("/")):
        raise PublishError(
            "That is not a repository's address. Give https://HOST/OWNER/REPOSITORY, or file:///PATH "
            "for a folder that all learners share, with no spaces, query or branch."
        )
    if url.startswith("file:"):
        return url
    host, path = url.split("/", 3)[2:]
    host = host.lower().removeprefix("www.")
    if not re.fullmatch(_HOSTS.get(host, ".*"), path) or _is_inner_page(path):
        raise PublishError(
            "That is not a repository's own page. Give the address that `git clone` takes, such as "
            f"https://{host if host in _HOSTS else 'HOST'}/OWNER/REPOSITORY.git. A branch goes in --branch."
        )
    return f"https://{host}/{path.removesuffix('.git')}" if host in _HOSTS else url


def _is_inner_page(path: str) -> bool:
    """Whether it is the page of a branch or a file, on any host. A final .git says that it is not."""
    parts = path.split("/")
    if "-" in parts or any(part.endswith(".git") for part in parts[:-1]):  # as on GitLab and cgit
        return True
    return not path.endswith(".git") and not _PAGES.isdisjoint(parts[2:])


def badges(url: str, branch: str, notebooks: Sequence[str]) -> str:
    """Markdown for the launch links. Binder needs a public address, and Colab one on GitHub."""
    if url.startswith("file:"):
        return ""
    name = url.removeprefix(_GITHUB)
    source = f"gh/{name}" if name != url else f"git/{quote(url, safe='')}"
    start = quote(f"lab/tree/notebooks/{notebooks[0]}", safe="")
    binder = f"https://mybinder.org/v2/{source}/{quote(branch, safe='')}?urlpath={start}"
    text = f"[![Open in Binder](https://mybinder.org/badge_logo.svg)]({binder})"
    if name == url:
        return text
    colab = "https://colab.research.google.com"
    # Colab loads one notebook alone, so the start page's links lead nowhere there. Each lesson gets its own.
    lessons = [notebook for notebook in notebooks if notebook not in (START_PAGE, GLOSSARY)] or notebooks
    links = [f"{colab}/github/{name}/blob/{branch}/notebooks/{quote(lesson)}" for lesson in lessons]
    numbers = [f"[{Path(n).stem.split('-')[0]}]({link})" for n, link in zip(lessons, links, strict=True)]
    badge = f"[![Open in Colab]({colab}/assets/colab-badge.svg)]({links[0]})"
    return "\n".join([text, badge, "", "Lessons on Colab:", *numbers])


def publish(address: str, root: Path, branch: str = "main") -> str:
    """Write `address` into the checkout at `root`, and say what was done. On an error nothing changes."""
    url = parse_address(address)
    if not re.fullmatch(r"\w[\w./-]*", branch, re.ASCII):
        raise PublishError(f"{branch!r} is not a branch name.")
    readme, notebooks = root / "README.md", notebooks_in(root / "notebooks")
    if not (notebooks and readme.is_file()):
        raise PublishError(f"{root} has no README.md and notebooks/. Run this at the top of a clone.")
    contents = {path: _with_setup_cell(path, url) for path in notebooks}
    contents[readme] = _with_badges(readme, badges(url, branch, [path.name for path in notebooks]))
    changed = [path for path, content in contents.items() if content != path.read_bytes()]
    for path in changed:
        replace_file(path, contents[path])
    report = f"Wrote {url} into {plural(len(changed), 'file')}. Commit and push them."
    if not changed:
        report = f"The notebooks and the README already name {url}."
    if url.startswith("file:"):
        return f"{report}\nThere are no badges, since Binder and Colab cannot reach a local folder."
    if not url.startswith(_GITHUB):
        return f"{report}\nThere is no Colab badge, since Colab opens links to GitHub only."
    return report


def _with_setup_cell(path: Path, url: str) -> bytes:
    cells = read_notebook(path).cells
    tagged = [n for n, cell in enumerate(cells) if "setup" in setting(cell, "tags", default=[])]
    if not any(cell.cell_type == "code" for cell in cells):
        return path.read_bytes()
    if not tagged:
        raise PublishError(f'{path} has no cell tagged "setup". Copy the first cell of a lesson into it.')
    source, count = _ADDRESS.subn(rf'\1"{url}"', before := cells[tagged[0]].source, count=1)
    if not count and before.strip():
        raise PublishError(f'The set-up cell of {path} has no line REPOSITORY = "". Copy it from a lesson.')
    if (source := source or setup_cell(url)) == before:
        return path.read_bytes()
    # Edited as plain JSON, so that nothing else in the file changes.
    notebook = json.loads(path.read_bytes())
    notebook["cells"][tagged[0]]["source"] = source.splitlines(keepends=True)
    return (json.dumps(notebook, indent=1, ensure_ascii=False) + "\n").encode()


def _with_badges(readme: Path, markdown: str) -> bytes:
    content = readme.read_bytes()
    before, _, rest = content.partition(_OPEN)
    _, closed, after = rest.partition(_CLOSE)
    if not closed:
        raise PublishError(f"{readme} has no place for badges. Add {_OPEN.decode()}{_CLOSE.decode()} to it.")
    between = f"\n{markdown}\n" if markdown else "\n"
    return (
        before
        + _OPEN
        + between.replace("\n", "\r\n" if b"\r\n" in content else "\n").encode()
        + _CLOSE
        + after
    )
