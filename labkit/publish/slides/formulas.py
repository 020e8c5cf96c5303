"""Finds the formulas in a text as JupyterLab does, and marks them for MathJax."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

FORMULA = "deck-formula"  # MathJax looks only into elements of this class

_OPENING = r"\$\$?|\\begin\{[A-Za-z]+\*?\}"
_FENCED = r"^[ \t>]*(?P<fence>`{3,}(?=[^`\n]*$)|~{3,})(?s:.*?)(?:^[ \t>]*(?P=fence)[`~]*[ \t]*$|\Z)"
_CODE = r"(?<!`)(?P<ticks>`+)(?!`)(?:(?!\n\s*\n)(?s:.))+?(?<!`)(?P=ticks)(?!`)"
# Markdown takes one backslash for itself, so there the brackets have two.
_IN_MARKDOWN = re.compile(rf"{_FENCED}|{_CODE}|(?P<opening>{_OPENING}|\\\\[(\[])|\\\\?\$|\\.", re.M)
_IN_TEXT = re.compile(rf"(?P<opening>{_OPENING}|\\[(\[])|\\.")
_DEFINES = re.compile(
    r"\\(?:let\s*\\\w+\s*=?\s*\\?\w+"
    r"|(?P<one>def\s*\\[^{]+|((re)?newcommand|DeclareMathOperator)\*?\s*\\[A-Za-z]+)"
    r"|(?P<two>(re)?newcommand|DeclareMathOperator|definecolor(?=\s*\{)\s*\{[^}]*\})\*?"
    r"|(?P<three>(re)?newenvironment))"
)


@dataclass(frozen=True)
class Formula:
    """`start` and `end` give its place in the text, with its delimiters."""

    start: int
    end: int
    latex: str
    is_inline: bool

    @property
    def html(self) -> str:
        # MathJax 3 would ignore a line break that no environment holds.
        latex = rf"\displaylines{{{self.latex}}}" if _breaks_a_line(self.latex) else self.latex
        refers = " data-refers" * bool(re.search(r"\\(eq)?ref\b", latex))  # equations then get their numbers
        opening, closing = (r"\(", r"\)") if self.is_inline else (r"\[", r"\]")
        return f'<span class="{FORMULA}"{refers}>{opening}{escape(latex)}{closing}</span>'


def formulas_in(text: str, is_markdown: bool) -> Iterator[Formula]:
    pattern, position = _IN_MARKDOWN if is_markdown else _IN_TEXT, 0
    while found := pattern.search(text, position):
        position = found.end()
        if (opening := found["opening"]) and (closing := _closing(text, position, opening)):
            is_environment, position = "begin" in opening, closing.end()
            latex = text[found.start() : position] if is_environment else text[found.end() : closing.start()]
            if is_markdown and text[: found.start()].rpartition("\n")[2].lstrip().startswith(">"):
                latex = re.sub(r"\n[ >]*", "\n", latex)  # the marks of a quotation
            yield Formula(found.start(), position, latex, is_inline=opening == "$" or opening.endswith("("))


def _closing(text: str, start: int, opening: str) -> re.Match[str] | None:
    """The delimiter that ends a formula: outside braces if there is such a one, and in the same paragraph."""
    closing = opening.replace(r"\begin", r"\end").translate(str.maketrans("([", ")]"))
    tokens = re.compile(rf"{re.escape(closing)}|{re.escape(opening)}|\\.|[{{}}]|\n\s*\n")
    depth, within_braces = 0, None
    for token in tokens.finditer(text, start):
        if token[0] == closing and not depth:
            return token
        if token[0] == closing and "begin" not in opening:
            within_braces = token
        elif token[0].isspace() and "begin" not in opening:
            break
        elif token[0] == "{" or (token[0] == opening and "begin" in opening):
            depth += 1
        elif token[0] in ("}", closing):
            depth = max(0, depth - 1)
    return within_braces


def _breaks_a_line(latex: str) -> bool:
    """Whether a `\\\\` stands outside every environment and every pair of braces."""
    depth = 0
    for token in re.findall(r"\\begin\b|\\end\b|\\.|[{}]", latex, re.DOTALL):
        if token == "\\\\" and not depth:
            return True
        depth += (token in (r"\begin", "{")) - (token in (r"\end", "}"))
    return False


def split_definitions(latex: str) -> tuple[list[str], str]:
    """The commands that define macros, and the rest of the formula."""
    definitions, rest, position = [], "", 0
    latex = re.sub(r"(?<!\\)%.*", "", latex)
    while found := _DEFINES.search(latex, position):
        groups = {None: 0, "one": 1, "two": 2, "three": 3}[found.lastgroup]
        end = _after_groups(latex, found.end(), groups)
        definitions.append(latex[found.start() : end])
        rest, position = rest + latex[position : found.start()], end
    return definitions, rest + latex[position:]


def _after_groups(latex: str, position: int, count: int) -> int:
    """Where the next `count` pairs of braces end."""
    depth = 0
    for token in re.compile(r"\\.|[{}]").finditer(latex, position):
        if not count:
            break
        depth += (token[0] == "{") - (token[0] == "}")
        count, position = count - (token[0] == "}" and not depth), token.end()
    return position


def definitions_in(text: str, is_markdown: bool) -> list[str]:
    """Formulas, as HTML, that define what this text's formulas define, and show nothing."""
    if not _DEFINES.search(text):
        return []
    found = ["".join(split_definitions(formula.latex)[0]) for formula in formulas_in(text, is_markdown)]
    return [Formula(0, 0, latex, is_inline=True).html for latex in found if latex]


def readable(latex: str) -> str:
    """A formula in ordinary letters, for a window's title, where nothing can be typeset."""

    def spelled(command: re.Match[str]) -> str:
        name = command[1].removeprefix("var")
        if re.fullmatch(r"math\w+|text\w*|operatorname|left|right|bm|boldsymbol|displaystyle", name):
            return ""
        case = "CAPITAL" if name[:1].isupper() else "SMALL"
        try:
            return unicodedata.lookup(f"GREEK {case} LETTER {name.upper().replace('LAMBDA', 'LAMDA')}")
        except KeyError:
            return {"times": "×", "cdot": "·", "to": "→", "infty": "∞", "nabla": "∇"}.get(name, f" {name} ")

    latex = re.sub(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"\1/\2", latex)
    return " ".join(re.sub(r"\\.|[{}]", "", re.sub(r"\\([A-Za-z]+)", spelled, latex)).split())
