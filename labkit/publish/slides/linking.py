"""Gives the links between a folder's pages their addresses, once it is known which pages there are.

A page keeps each link as its notebook wrote it, in `data-link`, after the notebook's name and a slash. So a
link whose target is not there stays plain text, and comes alive when a later build adds the target.
"""

import os
import re
from collections.abc import Collection
from html import escape, unescape
from pathlib import Path
from urllib.parse import quote, unquote

from labkit.publish.pages import write_page
from labkit.publish.slides.folder import PAGES, Page, file_of, page_name, pages_in

_LINK = re.compile(r"""(<a\b[^<>]*? data-link=(["'])(.*?)\2)(?: href="[^"]*")?""")
_ANCHOR = re.compile(r"""<\w[^<>]*? id=(["'])(.*?)\1""")
_SCRIPTS = "\n<script"  # what follows is libraries. Nothing of a notebook's stands there


def _slug(anchor: str) -> str:
    """GitHub and JupyterLab spell a heading's anchor differently, and notebooks are written for both."""
    return re.sub(r"[\W_]", "", anchor).casefold()


class _Linker:
    def __init__(self, out: Path) -> None:
        self.out, self.decks, self.readings = out, pages_in(out), pages_in(out / PAGES)
        self.pages = [*self.decks.values(), *self.readings.values()]
        self.anchors = {
            page.path: [unescape(found[2]) for found in _ANCHOR.finditer(self._parts(page)[0])]
            for page in self.pages
        }

    @staticmethod
    def _parts(page: Page) -> tuple[str, str, str]:
        return page.path.read_bytes().decode(errors="replace").partition(_SCRIPTS)

    def link(self, page: Page) -> list[tuple[str, str]]:
        """Returns the links that lead nowhere, or not to their heading, each after its notebook's name."""
        dead = []

        def addressed(found: re.Match[str]) -> str:
            notebook, _, written = unescape(found[3]).partition("/")
            address, is_whole = self._address(page, notebook, written)
            if not is_whole:
                dead.append((notebook, unquote(written)))
            return found[1] + (f' href="{escape(address)}"' if address else "")

        before, *rest = self._parts(page)
        if (after := _LINK.sub(addressed, before)) != before:
            write_page(page.path, "".join([after, *rest]))
        return dead

    def _address(self, page: Page, notebook: str, written: str) -> tuple[str, bool]:
        file, _, anchor = written.partition("#")
        file, anchor = unquote(file.partition("?")[0]), unquote(anchor)
        own = self.readings.get(page_name(Path(notebook)))
        beside = own and file_of(own, self.out)
        wanted = Path(os.path.normpath(beside.parent / file)) if beside and file else None
        if file and not file.endswith(".ipynb"):
            if wanted and wanted.is_relative_to(self.out.resolve()) and os.path.exists(wanted):
                return _way(page, wanted) + f"#{quote(anchor)}" * bool(anchor), True
            return "", False
        targets = self._pages_of(page_name(Path(file or notebook)), wanted, page)
        for target in targets if anchor else []:
            anchors = self.anchors[target.path]
            if found := [one for one in anchors if one == anchor] or [
                one for one in anchors if _slug(one) == _slug(anchor) != ""
            ]:
                return _way(page, target.path) * (target != page) + f"#{quote(found[0], safe='')}", True
        return (_way(page, targets[0].path) if targets and file else ""), not anchor and bool(targets)

    def _pages_of(self, name: str, wanted: Path | None, start: Page) -> list[Page]:
        """A link leads from a deck to a deck if it can, and otherwise to the page to read."""
        if (reading := self.readings.get(name)) is None:
            return []
        if wanted and (shown := file_of(reading, self.out)) and shown != wanted.resolve():
            return []  # another notebook of that name
        deck = self.decks.get(name)
        is_its_deck = deck is not None and deck.source in (reading.source, "")
        return [deck, reading] if deck and is_its_deck and start in self.decks.values() else [reading]


def _way(start: Page, end: Path) -> str:
    way = os.path.relpath(end.parent.resolve() / end.name, start.path.parent.resolve())
    return quote(Path(way).as_posix())


def link_pages(out: Path, new: Collection[str]) -> list[str]:
    """Link every page in `out`. Returns warnings about the links of the notebooks that are named in `new`."""
    linker = _Linker(out)
    dead = dict.fromkeys(link for page in linker.pages for link in linker.link(page) if link[0] in new)
    warnings, unbuilt = [], set()
    for notebook, written in dead:
        file, _, anchor = written.partition("#")
        if file.endswith(".ipynb") and not (anchor and page_name(Path(file)) in linker.readings):
            unbuilt.add(file)
        elif file and not file.endswith(".ipynb"):
            warnings.append(
                f"{notebook}: the link to {written} is plain text, since that file is not in {out}"
            )
        elif anchor:
            warnings.append(f"{notebook}: the link to {written} finds no such heading")
    if unbuilt:
        names = ", ".join(sorted(unbuilt))
        warnings.append(
            f"links to notebooks that are not in {out} are plain text until you build them: {names}"
        )
    return warnings
