"""Syntax highlighting in the few classes that style.css colours."""

from __future__ import annotations

from markupsafe import Markup, escape
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String

_CLASSES = (
    (Comment.Preproc, "kw"),
    (Comment, "cm"),
    (Keyword, "kw"),
    (Operator.Word, "kw"),
    (String, "st"),
    (Number, "nu"),
    (Name.Function, "fn"),
    (Name.Class, "fn"),
    (Name.Decorator, "fn"),
    (Generic.Inserted, "ins"),
    (Generic.Deleted, "del"),
    (Generic.Subheading, "cm"),
)


def language_of_cell(source: str, usual: str = "python") -> str:
    return "cpp" if source.lstrip().startswith("%%cpp") else usual


def highlight(text: str, language: str = "python") -> Markup:
    """Escaped HTML for the inside of a `<pre>` or `<code>`. `language` is a Pygments name, or "text"."""
    parts: list[str] = []
    for token, value in get_lexer_by_name(language, stripnl=False, ensurenl=False).get_tokens(text):
        name = next((name for kind, name in _CLASSES if token in kind), None)
        parts.append(f'<span class="lk-{name}">{escape(value)}</span>' if name else escape(value))
    return Markup("".join(parts))
