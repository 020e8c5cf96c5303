"""Reads a folder of built pages as a visitor's browser would."""

from functools import cache
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup


def body_of(page):
    """Without the libraries, which take long to parse."""
    html = page.read_text(encoding="utf-8").partition("\n<script")[0]
    return BeautifulSoup(html[html.index("<body") :], "html.parser")


def slides_in(deck):
    return body_of(deck).select_one(".slides")


def links_in(page):
    """Each link's words and its address, which is None where it is plain text."""
    return {link.text: link.get("href") for link in body_of(page).find_all("a") if link.text}


def dead_links(folder):
    """The links to a file or an anchor that is not there, and how many were followed."""
    read, dead, followed = cache(body_of), [], 0
    for page in folder.rglob("*.html"):
        for link in read(page).find_all("a", href=True):
            address = urlsplit(link["href"])
            if address.scheme in ("http", "https", "mailto"):
                continue
            followed += 1
            target = (page.parent / unquote(address.path)).resolve() if address.path else page
            if not target.is_file() or (
                address.fragment and not read(target).find(id=unquote(address.fragment))
            ):
                dead.append(f"{page.name}: {link['href']}")
    return dead, followed
