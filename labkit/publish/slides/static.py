"""Makes HTML fit for a page that has no kernel or network, and runs no script of the notebook's."""

import base64
import mimetypes
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from bs4 import BeautifulSoup, Comment, Tag

from labkit.publish.slides.pictures import IMAGES, image_address

_UNWANTED = {"script", "link", "meta", "base", "title", "input", "button", "select", "textarea"}
_EMBEDDED = {"img", "iframe", "object", "embed", "video", "audio"}
_ELSEWHERE = re.compile(r"\s*(//|(?!file:|attachment:)[a-z][a-z0-9+.-]+:)", re.I)


@dataclass
class Cleaner:
    """Cleans the HTML of the notebook at `path`. Collects its style sheets, and what could not be shown."""

    path: Path
    on_slides: bool
    styles: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def clean(self, html: str, attachments: dict[str, Any]) -> BeautifulSoup:
        page = BeautifulSoup(f"{html}\n", "html.parser")  # without a line end, bs4 warns of a bare URL
        left_out = {"lk-needs-a-kernel", *["lk-not-on-slides"] * self.on_slides}
        for node in list(page.descendants):
            if isinstance(node, Comment):
                node.extract()
            elif isinstance(node, Tag) and node.name == "input" and node.get("type") == "checkbox":
                node.replace_with("☑ " if node.has_attr("checked") else "☐ ")
            elif isinstance(node, Tag) and (
                node.name in _UNWANTED or left_out & {*node.get_attribute_list("class")}
            ):
                node.extract()
        for element in page.find_all(True):
            element.attrs = {
                key: value
                for key, value in element.attrs.items()
                if not key.startswith("on") and not str(value).lstrip().lower().startswith("javascript:")
            }
            if element.name == "style":
                # Every output of the teaching kit carries the same style sheet, for Colab's sake.
                rules = re.sub(r"@import[^;]*;", "", element.extract().string or "")
                self.styles += [rules] * (rules not in self.styles)
            elif element.name in _EMBEDDED:
                self._embed(element, attachments)
            elif element.name in ("section", "html", "head", "body"):  # reveal.js takes a section for a slide
                element.name = "div"
            elif element.name == "a":
                self._link(element)
        return page

    def _link(self, link: Tag) -> None:
        if link.has_attr("name"):
            link.attrs.setdefault("id", link["name"])
        if link.has_attr("href") and not _ELSEWHERE.match(str(link["href"])):
            # Where it leads depends on what else is in the folder, so `linking` gives it its address.
            link["data-link"] = f"{self.path.name}/{link.attrs.pop('href')}"

    def _embed(self, element: Tag, attachments: dict[str, Any]) -> None:
        inner = element.find("source") or element
        source = str(element.get("src") or element.get("data") or inner.get("src") or "")
        if source.startswith("data:") and element.name in ("img", "video", "audio"):
            return
        if element.name == "img" and (address := self._image(unquote(source), attachments)):
            element["src"] = address
            element.attrs.pop("srcset", None)
            return
        what = source[:100] or f"<{element.name}>"
        self.problems.append(f"{what} is not an image on this disk, so the deck only names it")
        name = PurePosixPath(unquote(re.split("[?#]", source)[0])).name[:60] or element.name
        words = str(element.get("alt") or element.get("title") or "").strip()
        element.clear()
        element.name, element.attrs = "span", {"class": "deck-missing", "title": what}
        element.string = words or f"Not available offline: {name}"

    def _image(self, name: str, attachments: dict[str, Any]) -> str | None:
        if address := image_address(attachments.get(name.removeprefix("attachment:"), {})):
            return address
        for file in (name, re.split("[?#]", name)[0]):  # GitHub's "?raw=true" means nothing to a file
            kind, path = mimetypes.guess_type(file)[0], self.path.parent / file
            if kind in IMAGES and "//" not in file and path.is_file():
                return f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"
        return None
