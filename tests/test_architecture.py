"""The rules of docs/architecture.md."""

import ast
import re
from pathlib import Path

import pytest

import labkit
from labkit.machine.processes import run_python

PACKAGE = Path(labkit.__file__).parent
LEVELS = [
    "units files core machine internals",
    "recording edits timing memory layers graphs inplace kernels",
    "workloads reproduce diagnosis trials tuning",
    "views saving",
    "course",
    "cli publish __main__ __init__",
]
LEVEL = {room: number for number, rooms in enumerate(LEVELS) for room in rooms.split()}
FILES = {str(path.relative_to(PACKAGE)): path for path in sorted(PACKAGE.rglob("*.py"))}


def room_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def nodes(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_room_imports_from_above():
    upwards = [
        (name, imported)
        for name, path in FILES.items()
        for imported in imports(path)
        if imported.startswith("labkit.") and LEVEL.get(imported.split(".")[1], 5) > LEVEL[room_of(path)]
    ]
    assert upwards == []


def test_private_torch_names_stay_in_internals():
    private = re.compile(r"^torch(\.\w+)*\._[^_]|\._(version|base|schema)$")
    found = [
        (name, used)
        for name, path in FILES.items()
        if room_of(path) != "internals"
        for used in [*imports(path), *(ast.unparse(n) for n in nodes(path) if isinstance(n, ast.Attribute))]
        if private.search(used)
    ]
    assert found == []


def test_the_lower_levels_need_no_jupyter_and_importing_changes_nothing():
    lower = [
        "labkit." + ".".join(Path(name).with_suffix("").parts).removesuffix(".__init__")
        for name, path in FILES.items()
        if LEVEL[room_of(path)] <= 2 or room_of(path) == "saving"
    ]
    code = """
import gc, importlib, sys, torch
sys.modules.update(dict.fromkeys(["IPython", "ipywidgets", "plotly", "nbformat", "igraph", "pygments"]))
state = lambda: (torch.get_num_threads(), torch.is_grad_enabled(), gc.isenabled(), torch.initial_seed())
before = state()
for name in sys.argv[1:]:
    importlib.import_module(name)
print(state() == before)
"""
    assert run_python(code, args=lower, timeout_s=300).strip() == "True"


@pytest.mark.parametrize("name", labkit.__all__)
def test_public_names_are_callable(name):
    assert callable(getattr(labkit, name))
