"""The output folder: what its pages are called, and which notebook or plan each was made from."""

import os
import re
from dataclasses import dataclass
from html import unescape
from pathlib import Path

from labkit.publish import PublishError
from labkit.publish.pages import require_replaceable, title_of

INDEX = "index.html"
PAGES = "lessons"  # the folder of the pages to read
_OWN = "labkit:"  # begins the source of a page that shows one of labkit's own lessons or plans
_PACKAGE = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Page:
    """`source` is as `source_of` gives it, and `heading` is HTML. Older releases wrote neither."""

    path: Path
    title: str
    source: str
    heading: str


def page_name(source: Path) -> str:
    return f"{source.stem}-slides.html" if source.stem.casefold() == "index" else f"{source.stem}.html"


def source_of(path: Path, out: Path) -> str:
    """How a page names its notebook or plan: from `out`, so that the two can move together."""
    path = path.resolve()
    if path.is_relative_to(_PACKAGE) or path.parent == _PACKAGE.parent / "notebooks":
        return _OWN + path.name
    return Path(
        os.path.relpath(path, out.resolve()) if path.drive == out.resolve().drive else path
    ).as_posix()


def file_of(page: Page, out: Path) -> Path | None:
    """The user's notebook or plan that the page was made from, if it is still there."""
    if not page.source or page.source.startswith(_OWN):
        return None
    path = (out.resolve() / page.source).resolve()
    return path if path.is_file() else None


def read_page(path: Path) -> Page | None:
    """None for a file that labkit did not write."""
    if (title := title_of(path)) is None:
        return None
    with path.open(encoding="utf-8", errors="replace") as file:
        head = file.read(100_000).partition("<style>")[0]
    source, heading = (
        unescape(found[1])
        if (found := re.search(f'<meta name="labkit-{name}" content="([^"]*)"', head))
        else ""
        for name in ("source", "heading")
    )
    return Page(path, title, source, heading)


def pages_in(folder: Path) -> dict[str, Page]:
    """By file name."""
    found = (read_page(path) for path in sorted(folder.glob("*.html")) if path.name != INDEX)
    return {page.path.name: page for page in found if page}


def page_of_another(target: Path, path: Path, out: Path) -> Page | None:
    """The page at `target`, unless it is known to be made from the notebook or plan in `path`."""
    require_replaceable(target)
    if (page := read_page(target)) is None or page.source == source_of(path, out):
        return None
    return None if (other := file_of(page, out)) and other.samefile(path) else page


def require_the_same_title(page: Page, path: Path, title: str, out: Path) -> None:
    """Refuse to let `path` replace a page that was made from something else.

    The same title is enough where that file has moved or is not recorded, and between labkit's own lesson and
    a copy of it.
    """
    other = file_of(page, out)
    if page.title == title and (other is None or source_of(path, out).startswith(_OWN)):
        return
    raise PublishError(
        f"{page.path} shows {other or repr(page.title)}, and {path} would replace it. "
        f"Give --out another folder, rename {path.name}, or delete that page if you no longer need it."
    )
