"""Names for notebook cells that make sense to someone who does not have the notebook.

A cell's number is its count in one kernel. In a saved result, "cell 33" becomes "the cell defining train".
"""

from __future__ import annotations

import ast
import linecache
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import PureWindowsPath
from typing import Any

from labkit.core.frames import cell_name
from labkit.units import listed

MOST_NAMES = 2
UNKNOWN = "a notebook cell"
# As a location is written in a sentence, and in the two headings of a diff.
_CITED = re.compile(r"\bcell \d+(?=, line \d)|(?<=^(?:---|\+\+\+) )cell \d+\b", re.MULTILINE)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def notebook_name() -> str:
    """The file name of the notebook that this kernel serves, or "" if it is not known."""
    if not (shell := sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None):
        return ""
    # VS Code sets the first, and a Jupyter server the second.
    path = str(shell.user_ns.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME", ""))
    return PureWindowsPath(path).name if path.endswith(".ipynb") else ""  # which splits at / too


def _some(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    return listed(names[:MOST_NAMES] + ["more"] * (len(names) > MOST_NAMES))


def _describe(filename: str, cited: set[int]) -> str:
    """By its magic, or what it defines around the `cited` lines. It quotes no source, only names."""
    source = "".join(linecache.getlines(filename))
    if magic := re.search(r"\A(?:#\n)*# (%%\w+)$", source, re.MULTILINE):
        return f"the {magic[1]} cell"
    try:
        statements = ast.parse(source).body
    except SyntaxError:  # it has lines that only IPython reads
        return UNKNOWN
    definitions = [node for node in statements if isinstance(node, _DEFINITIONS)]
    around = [node for node in definitions if any(node.lineno <= n <= (node.end_lineno or 0) for n in cited)]
    if around or (definitions and not cited):
        return f"the cell defining {_some([node.name for node in around or definitions])}"
    assigned = [
        node.id
        for statement in statements
        if not isinstance(statement, _DEFINITIONS)
        for node in ast.walk(statement)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id != "_"
    ]
    return f"the cell setting {_some(assigned)}" if assigned else UNKNOWN


def _locations(data: Any) -> Iterator[tuple[str, int]]:
    if isinstance(data, dict) and data.keys() == {"filename", "lineno", "text"}:
        yield data["filename"], data["lineno"]
    elif isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _locations(item)


def _with_strings(change: Callable[[str], str], data: Any) -> Any:
    if isinstance(data, dict):
        return {change(key): _with_strings(change, item) for key, item in data.items()}
    if isinstance(data, list):
        return [_with_strings(change, item) for item in data]
    return change(data) if isinstance(data, str) else data


def with_cells_named(data: Any) -> Any:
    """An encoded result of this process, in which each cell has a name in place of its file and number."""
    cited: dict[str, set[int]] = defaultdict(set)
    for filename, lineno in _locations(data):
        cited[filename].add(lineno)
    # Of a magic's two files, the later is its body. Those that the result cites come last, and so win.
    cells = [
        name for name in [*linecache.cache, *cited] if cell_name(name) and not name.startswith("<cell: ")
    ]
    if not cells:
        return data
    by_number, names = {cell_name(filename): filename for filename in cells}, dict[str, str]()

    def name_of(filename: str) -> str:
        if filename not in names:
            name = _describe(filename, cited.get(filename, set()))
            namesakes = sum(other.partition(" (")[0] == name for other in names.values())
            names[filename] = f"{name} ({namesakes + 1})" if namesakes else name
        return names[filename]

    paths = re.compile("|".join(map(re.escape, cells)))  # also inside a compiler's log or a bytecode listing

    def change(text: str) -> str:
        text = paths.sub(lambda old: f"<cell: {name_of(old[0])}>", text)
        return _CITED.sub(lambda old: name_of(by_number[old[0]]) if old[0] in by_number else UNKNOWN, text)

    return _with_strings(change, data)
