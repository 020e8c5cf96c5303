"""The parameters, fields and attributes of what a release offers, as data that two releases can be held to.

To record a release, run this file in its checkout: python -m tests.released.interface
"""

import ast
import dataclasses
import inspect
import json
from importlib import import_module
from pathlib import Path

import nbformat

from labkit.saving.files import KINDS

PACKAGES = ["labkit", "labkit.course"]


def imported_by(notebook):
    """Each labkit name that the notebook imports, or reads from an imported module, as "module:name"."""
    trees = []
    for cell in notebook.cells:
        if cell.cell_type == "code":
            lines = [line for line in cell.source.splitlines() if not line.lstrip().startswith("%")]
            trees.append(ast.parse("\n".join(lines)))
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imports = [n for n in nodes if isinstance(n, ast.ImportFrom) and n.module.startswith("labkit")]
    names = {alias.asname or alias.name: f"{n.module}:{alias.name}" for n in imports for alias in n.names}
    found = set(names.values())
    for node in nodes:
        if isinstance(node, ast.Attribute) and (name := names.get(getattr(node.value, "id", None))):
            found |= {f"{name.replace(':', '.')}:{node.attr}"} if inspect.ismodule(find(name)) else set()
    return found


def find(name):
    module, _, attribute = name.partition(":")
    return getattr(__import__(module, fromlist=[attribute]), attribute)


def parameters(thing):
    """Each as its kind and name, with "=" after it if it may be left out."""
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return []
    optional = lambda p: p.default is not p.empty or p.kind.name.startswith("VAR")  # noqa: E731
    return [f"{p.kind.name} {p.name}{'=' * optional(p)}" for p in found]


def shape(thing):
    """A function's parameters under "", and for a class those of each public attribute too."""
    found = {"": parameters(thing)}
    if inspect.isclass(thing):
        ours = [base for base in thing.__mro__ if base.__module__.startswith("labkit")]
        fields = [f.name for f in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        for name in [*fields, *(name for base in ours for name in vars(base))]:
            if not name.startswith("_"):
                member = getattr(thing, name, None)
                found[name] = parameters(member) if inspect.isfunction(member) else []
    return found


def record():
    names = {f"{package}:{name}" for package in PACKAGES for name in import_module(package).__all__}
    names |= {f"labkit.{home}" for home in KINDS.values()}
    for path in Path("notebooks").glob("*.ipynb"):
        names |= imported_by(nbformat.read(path, 4))
    lines = [f"{json.dumps(name)}: {json.dumps(shape(find(name)))}" for name in sorted(names)]
    Path(__file__).with_name("interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
