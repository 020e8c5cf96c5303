"""Markdown as JupyterLab renders it: the formulas are set aside, and the rest is GitHub's dialect."""

import re
from functools import lru_cache
from html import escape, unescape

from bs4 import BeautifulSoup, NavigableString
from markdown_it import MarkdownIt
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.util import ClassNotFound

from labkit.publish.slides.formulas import Formula, formulas_in

MERMAID = "deck-mermaid"  # the class of a diagram's source, which the browser draws

_PARSER = MarkdownIt("commonmark", {"strikethrough_single_tilde": True}).enable(["table", "strikethrough"])
_PARSER.validateLink = lambda url: True  # type: ignore[method-assign]  # `static` judges every address
_MARK = re.compile(r"@@(\d+)@@")
_ADDRESS = r"(?<![\w/@.])(?:https?://|www\.)(?:[^\s<>()]|\([^\s<>()]*\))+(?<![?!.,:;*_~'\"])"
_EMAIL = r"(?<![\w.+-])[A-Za-z0-9._+-]+@[A-Za-z0-9_-]+(?:\.[A-Za-z0-9_-]*[A-Za-z0-9])+"
_IN_PROSE = re.compile(rf"(?P<mark>@@\d+@@)|(?P<address>{_ADDRESS})|(?P<email>{_EMAIL})|\\\$")


@lru_cache(maxsize=1024)
def highlighted(source: str, language: str) -> str:
    try:
        lexer = get_lexer_by_name(language)
    except ClassNotFound:
        lexer = TextLexer()
    return highlight(source, lexer, HtmlFormatter())


def diagram(source: str) -> str:
    return f'<pre class="{MERMAID}">{escape(source)}</pre>'


def latex_to_html(text: str) -> str:
    """An output of type text/latex, which is text with formulas in it and no Markdown."""
    html, position = "", 0
    for formula in formulas_in(text, is_markdown=False):
        html, position = html + escape(text[position : formula.start]) + formula.html, formula.end
    return f"<p>{html}{escape(text[position:])}</p>"


@lru_cache(maxsize=1024)  # a cell is rendered for its deck, and again for its page
def markdown_to_html(text: str) -> str:
    marked, aside = _set_formulas_aside(text)

    def as_written(words: str) -> str:
        return _MARK.sub(lambda mark: aside.get(mark[0], (mark[0], None))[0], words)

    def in_prose(found: re.Match[str], is_in_a_link: bool) -> str:
        words = as_written(found[0])
        if found["mark"]:
            formula = aside.get(found[0], ("", None))[1]
            return formula.html if formula else escape(words)
        if not found.lastgroup:
            return "$"
        scheme = "mailto:" if found["email"] else "http://" * words.startswith("www.")
        return escape(words) if is_in_a_link else f'<a href="{scheme}{escape(words)}">{escape(words)}</a>'

    page = _parsed(_PARSER.render(marked))
    for element in page.find_all(True):
        element.attrs = {k: as_written(v) if isinstance(v, str) else v for k, v in element.attrs.items()}
    for heading in page.find_all(["h1", "h2", "h3", "h4", "h5", "h6"]):
        heading.attrs.setdefault("id", as_written(heading.get_text()).replace(" ", "-"))
    for node in page.find_all(string=True):
        if type(node) is not NavigableString or node.find_parent(["code", "pre", "textarea"]):
            node.replace_with(type(node)(as_written(node)))
            continue
        words, html, position = _with_a_task_s_box(node), "", 0
        for found in _IN_PROSE.finditer(words):
            html += escape(words[position : found.start()]) + in_prose(found, bool(node.find_parent("a")))
            position = found.end()
        html += escape(words[position:])
        node.replace_with(_parsed(html) if "<" in html else unescape(html))
    for code in page.select('pre > code[class^="language-"]'):
        language, source = code.get_attribute_list("class")[0].removeprefix("language-"), code.get_text()
        html = diagram(source) if language == "mermaid" else highlighted(source, language)
        code.find_parents("pre")[0].replace_with(_parsed(html))
    return str(page)


def _parsed(html: str) -> BeautifulSoup:
    return BeautifulSoup(html, "html.parser")


def _set_formulas_aside(text: str) -> tuple[str, dict[str, tuple[str, Formula | None]]]:
    """The text with a mark for each formula, and what each mark stands for: its source, and the formula."""
    aside: dict[str, tuple[str, Formula | None]] = {}

    def mark(source: str, formula: Formula | None = None) -> str:
        aside[name := f"@@{len(aside)}@@"] = source, formula
        return name

    def between(words: str) -> str:
        return _MARK.sub(lambda own: mark(own[0]), words)  # the writer's own text may look like a mark

    marked, position = "", 0
    for formula in formulas_in(text, is_markdown=True):
        marked += between(text[position : formula.start]) + mark(text[formula.start : formula.end], formula)
        position = formula.end
    return marked + between(text[position:]), aside


def _with_a_task_s_box(node: NavigableString) -> str:
    item = node.find_parent("li")
    if item and re.match(r"\[[ xX]\] ", node) and next(filter(str.strip, item.strings)) is node:
        return ("☐" if node[1] == " " else "☑") + node[3:]
    return str(node)
