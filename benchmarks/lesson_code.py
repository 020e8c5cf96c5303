"""The code that a lesson shows, taken from its notebook, so that we measure and test what we teach."""

import ast
from types import SimpleNamespace

from labkit import host
from labkit.course.cells.statements import statements_of
from labkit.course.syllabus import notebooks_folder
from labkit.kernels import build
from labkit.publish.notebook import read_notebook


def cells_of(number: str) -> list[str]:
    (path,) = notebooks_folder().glob(f"{number}-*.ipynb")
    return [cell.source for cell in read_notebook(path).cells if cell.cell_type == "code"]


def lesson_code(number: str, *names: str, **given: object) -> SimpleNamespace:
    """Run the statements that define these names, and those that they rest on. `given` replaces variables."""
    namespace = {"__name__": "__main__", "machine": host("cpu"), **given}
    statements = [statement for cell in cells_of(number) for statement in statements_of(cell)]
    wanted, needed = set(names), []
    for statement in reversed(statements):
        if isinstance(statement.node, ast.Import | ast.ImportFrom) or statement.assigns & wanted - {
            *namespace
        }:
            needed.insert(0, statement)
            wanted |= statement.reads
    for statement in needed:
        match statement.node:
            case ast.Assign(value=ast.Constant(str(cell))) if cell.startswith("%%cpp"):
                header, _, source = cell.removeprefix("%%cpp").partition("\n")
                namespace |= build(header, source)
            case node:
                exec(compile(ast.unparse(node), f"lesson {number}", "exec", dont_inherit=True), namespace)
    return SimpleNamespace(**namespace)
