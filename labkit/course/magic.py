"""The `%%blame` and `%%diagnose` cell magics."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeVar

from IPython.core.error import UsageError
from IPython.display import display

from labkit.diagnosis.instrument import Diagnosing
from labkit.diagnosis.result import DiagnosedRun
from labkit.inplace.blaming import Blame, blame

R = TypeVar("R")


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
        name = _variable("blame", line)
        return keep(name, blame(_as_step(_compile(ipython, "blame", cell), ipython.user_ns)))

    def diagnose_cell(line: str, cell: str) -> DiagnosedRun:
        """Run the cell once, and name the lines that make it slow.

        `%%diagnose report` also keeps the result in the variable `report`, even if the cell fails.
        """
        name, code = _variable("diagnose", line), _compile(ipython, "diagnose", cell)
        cell_as_function = FunctionType(code, ipython.user_ns)  # leads to the variables that the cell names
        watching, here = Diagnosing("This cell", {"": cell_as_function}), sys._getframe()
        watching.start(here, here, code.co_filename)
        try:
            exec(code, ipython.user_ns)
        except BaseException as error:
            display(keep(name, watching.finish(error)))
            raise
        return keep(name, watching.finish(None))

    def keep(name: str, report: R) -> R:
        if name:
            ipython.user_ns[name] = report
        return report

    ipython.register_magic_function(blame_cell, "cell", "blame")
    ipython.register_magic_function(diagnose_cell, "cell", "diagnose")
