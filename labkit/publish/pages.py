"""What labkit's HTML pages share: the templates, and the mark that tells them from anyone else's."""

import os
import re
import sys
from collections.abc import Sequence
from html import unescape
from pathlib import Path
from typing import Any, TextIO

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from labkit.files import replace_file
from labkit.publish import PublishError
from labkit.units import plural, three_digits

_HERE = Path(__file__).parent
_TEMPLATES = Environment(
    loader=FileSystemLoader(_HERE / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(plural=plural, three_digits=three_digits)
_SIGNATURE = re.compile(r'<meta name="generator" content="labkit">\s*<title>(.*?)</title>', re.DOTALL)


def asset(name: str) -> str:
    return (_HERE / name).read_text(encoding="utf-8")


def render_page(
    template: str,
    title: str,
    styles: Sequence[str],
    scripts: Sequence[str | Path] = (),
    licences: str = "",
    **context: Any,
) -> str:
    """A script is its own text, or a file beside the page."""
    # Escape the two strings that an HTML parser acts on even inside a script's string literals.
    scripts = [
        s.replace("</script", r"<\/script").replace("<!--", r"<!\x2d-") if isinstance(s, str) else s
        for s in scripts
    ]
    styles = [asset("templates/blocks.css"), *styles]
    parts = {"title": title, "styles": styles, "scripts": scripts, "licences": licences}
    return _TEMPLATES.get_template(template).render(**parts, **context)


def title_of(path: Path) -> str | None:
    """The title of a page that labkit wrote, and None for any other file."""
    if not path.is_file():
        return None
    with path.open(encoding="utf-8", errors="replace") as page:
        found = _SIGNATURE.search(page.read(10_000))
    return unescape(found[1]) if found else None


def require_replaceable(path: Path) -> None:
    if path.exists() and title_of(path) is None:
        raise PublishError(f"{path} was not written by labkit. Move it, or give --out another name.")


def write_page(path: Path, page: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # JSON can spell half a surrogate pair, and UTF-8 cannot.
    replace_file(path, page.encode(errors="replace"))


def say(text: object, stream: TextIO | None = None) -> None:
    """Print, and go on with the work if nobody is reading any more, as after `| head`."""
    stream = stream or sys.stdout
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
