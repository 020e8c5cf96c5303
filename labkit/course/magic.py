"""The `%%blame` and `%%diagnose` cell magics."""

from __future__ import annotations

import ast
import linecache
import sys
import textwrap
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any, TypeVar

from IPython.core.error import UsageError
from IPython.display import display
from torch import nn

from labkit.core.frames import is_library
from labkit.core.installed import is_installed
from labkit.diagnosis.instrument import Diagnosing
from labkit.diagnosis.result import DiagnosedRun
from labkit.inplace.blaming import Blame, blame
from labkit.recording.frames import Ownership
from labkit.units import listed

R = TypeVar("R", Blame, DiagnosedRun)

MOST_NAMED, LONGEST_COMMENT = 3, 80


def _compile(shell: Any, magic: str, cell: str) -> CodeType:
    """Compile the body under a name of this cell's, with its lines numbered as the editor shows them."""
    history = shell.history_manager.input_hist_raw
    typed = history[-1].splitlines()
    above = next((i for i, line in enumerate(typed) if line.lstrip().startswith(f"%%{magic}")), 0)
    source = shell.transform_cell("#\n" * above + f"# %%{magic}\n" + cell)
    filename = shell.compile.cache(source, len(history) - 1, raw_code=source)
    return compile(source, filename, "exec", dont_inherit=True)


def _as_step(code: CodeType, namespace: dict[str, Any]) -> Callable[[], None]:
    before, runs = dict(namespace), 0
    body = FunctionType(code, namespace)  # whose code blame swaps, to try a patch

    def cell() -> None:
        nonlocal runs
        runs += 1
        if runs == 1:
            exec(body.__code__, namespace)
            return
        # A later run starts from the same variables as the first, and leaves those of the first.
        after = dict(namespace)
        try:
            namespace.update(before)
            exec(body.__code__, namespace)
        finally:
            namespace.update(after)

    vars(cell)["__wrapped__"] = body  # shows blame the modules that the cell names
    return cell


def _what_it_does(code: CodeType, namespace: dict[str, Any]) -> str:
    """The cell's opening comment, or else the models and functions that it calls."""
    lines = [line for line in linecache.getlines(code.co_filename) if line.strip("# \n")]
    if len(lines) > 1 and lines[1].startswith("#"):  # the first stands for the magic
        return textwrap.shorten(lines[1].lstrip("# "), LONGEST_COMMENT, placeholder="…")
    tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    callees = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    values = {f.id: namespace.get(f.id) for f in callees if isinstance(f, ast.Name)}
    methods = [f.attr for f in callees if isinstance(f, ast.Attribute)]
    models = [f"{name} ({type(value).__name__})" for name, value in values.items() if _is_model(value)]
    if models:
        verb = "training" if {"backward", "step"} <= set(methods) else "running"
        return f"{verb} {listed(models[:MOST_NAMED])}"
    own = [name for name, value in values.items() if _is_users_function(value)]
    called = list(dict.fromkeys(own or methods or values))[:MOST_NAMED]
    return f"calling {listed([f'{name}()' for name in called])}" if called else "tensor arithmetic"


def _is_model(value: object) -> bool:
    return isinstance(value, nn.Module) and next(value.parameters(), None) is not None


def _is_users_function(value: object) -> bool:
    filename = value.__code__.co_filename if isinstance(value, FunctionType) else None
    return filename is not None and not is_library(filename) and not is_installed(filename)


def _variable(magic: str, line: str) -> str:
    """The name under which to keep the result, or "" for none."""
    name = line.strip()
    if name and not name.isidentifier():
        raise UsageError(
            f"%%{magic} takes at most a name for its result, as in %%{magic} report. Got {name!r}."
        )
    return name


def register(ipython: Any) -> None:
    def blame_cell(line: str, cell: str) -> Blame:
        """Run the cell, which does a forward and a backward pass, and name the writes that break it.

        `%%blame report` also keeps the result in the variable `report`.
        """
        name, code = _variable("blame", line), _compile(ipython, "blame", cell)
        return keep(name, code, blame(_as_step(code, ipython.user_ns)))

    def diagnose_cell(line: str, cell: str) -> DiagnosedRun:
        """Run the cell once, and name the lines that make it slow.

        `%%diagnose report` also keeps the result in the variable `report`, even if the cell fails.
        """
        name, code = _variable("diagnose", line), _compile(ipython, "diagnose", cell)
        cell_as_function = FunctionType(code, ipython.user_ns)  # leads to the variables that the cell names
        watching, here = Diagnosing("This cell", {"": cell_as_function}), sys._getframe()
        watching.start(here, here, Ownership((code.co_filename,)))
        try:
            exec(code, ipython.user_ns)
        except BaseException as error:
            display(keep(name, code, watching.finish(error)))
            raise
        return keep(name, code, watching.finish(None))

    def keep(name: str, code: CodeType, report: R) -> R:
        """The report is named once the cell has run, since its models may exist only then."""
        report = replace(report, name=": ".join(filter(None, [name, _what_it_does(code, ipython.user_ns)])))
        if name:
            ipython.user_ns[name] = report
        return report

    ipython.user_ns.setdefault("labkit", import_module("labkit"))  # for `labkit.save(report, ...)`
    ipython.register_magic_function(blame_cell, "cell", "blame")
    ipython.register_magic_function(diagnose_cell, "cell", "diagnose")
