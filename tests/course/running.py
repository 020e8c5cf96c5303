import re

from nbformat.v4 import new_code_cell

from labkit.publish.notebook import read_notebook, run_notebook

SWITCH_OFF = {"torch.compile": {"CXX": "/nonexistent"}, "TorchScript": {"PYTORCH_JIT": "0"}}


def run_on_one_thread(notebook, name, env=None):
    """With the shortest races, and no second tries: the notebook on the other core would disturb them all."""
    notebook.cells.insert(0, new_code_cell("import labkit.course.measurement as _m; _m.MOST_TRIES = 1"))
    quick = {"LABKIT_DEVICE": "cpu", "OMP_NUM_THREADS": "1", "LABKIT_BUDGET_SCALE": "0.01"}
    run_notebook(notebook, name, env=quick | (env or {}))
    return notebook


def texts(cell):
    return [output.get("data", {}).get("text/plain", "") for output in cell.get("outputs", [])]


def uses_a_compiler(path):
    code = "\n".join(cell.source for cell in read_notebook(path).cells if cell.cell_type == "code")
    return bool(re.search(r"compiled|\.compile|torchscript|jit", code))
