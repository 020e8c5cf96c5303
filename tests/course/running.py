import copy
import re

from nbformat.v4 import new_code_cell

from labkit.publish.notebook import read_notebook, run_notebook

SWITCH_OFF = {"torch.compile": {"CXX": "/nonexistent"}, "TorchScript": {"PYTORCH_JIT": "0"}}
WITHOUT_COMPILERS = {name: value for switches in SWITCH_OFF.values() for name, value in switches.items()}
RACES = re.compile(r"\b(timing|compare|sweep|explore|xray)\(")
# The shortest races, and no second tries: the notebook on the other core would disturb them all.
HURRY = """
import labkit.course.measurement as _measurement, os as _os
_measurement.MOST_TRIES, _os.environ["LABKIT_BUDGET_SCALE"] = 1, "0.01"
"""


def run_on_one_thread(notebook, name, env=None):
    notebook.cells.insert(0, new_code_cell(HURRY))
    run_notebook(notebook, name, env={"LABKIT_DEVICE": "cpu", "OMP_NUM_THREADS": "1", **(env or {})})
    return notebook


def again_and_backwards(notebook):
    """New cells that follow a whole run: the sections from last to first, each cell twice unless it races."""
    sections = [[]]
    for cell in notebook.cells:
        if cell.cell_type == "code":
            sections[-1] += [cell] * (1 if RACES.search(cell.source) else 2)
        elif re.search(r"^#{2,3} ", cell.source, re.M):
            sections.append([])
    cells = [
        new_code_cell(cell.source, metadata=copy.deepcopy(cell.metadata))
        for part in sections[::-1]
        for cell in part
    ]
    return [new_code_cell(HURRY), *cells]


def texts(cell):
    return [output.get("data", {}).get("text/plain", "") for output in cell.get("outputs", [])]


def uses_a_compiler(path):
    code = "\n".join(cell.source for cell in read_notebook(path).cells if cell.cell_type == "code")
    return bool(re.search(r"compiled|\.compile|torchscript|jit", code))
