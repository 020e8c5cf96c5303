import copy
import re
import textwrap

from nbformat.v4 import new_code_cell

from labkit.course.cells.statements import statements_of
from labkit.publish.notebook import read_notebook, run_notebook

SWITCH_OFF = {"torch.compile": {"CXX": "/nonexistent"}, "TorchScript": {"PYTORCH_JIT": "0"}}
WITHOUT_COMPILERS = {name: value for switches in SWITCH_OFF.values() for name, value in switches.items()}
RACES = re.compile(r"\b(timing|compare|sweep|explore|xray)\(")
MEASURES = re.compile(r'\b(?:measuring|timing)\(("[^)]*)\)')
# The test on the other core would disturb every race, and then no timed question would be scored.
QUIET = "import labkit.machine.load as _load; _load.cores_left_since = lambda before: None"
HURRY = f"{QUIET}; import os as _os; _os.environ['LABKIT_BUDGET_SCALE'] = '0.01'"
KEEP = """
import labkit.course.cells.current as _current, labkit.course.prediction as _prediction
from labkit.course import measuring
_measured = {one: one.measurement for one in _prediction._ASKED.values()}
_kept = dict(globals()), dict(_current._watcher.origins._of)
"""
PUT_BACK = """
globals().update(_kept[0])
_current._watcher.origins._of = dict(_kept[1])
for _one in _measured:
    _one.measurement = _measured[_one]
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


def each_open_cell_ruined(notebook):
    """New cells that follow a whole run: an edit of an open cell, and then the cells that depend on it.

    The edit is the worst there is: it leaves every variable and function of the cell as an empty list.
    """
    code = [cell for cell in notebook.cells if cell.cell_type == "code" and "begin(" not in cell.source]
    cells = [new_code_cell(KEEP)]
    for index, cell in enumerate(code):
        if not is_folded(cell) and (readers := on_the_way_to_a_folded_cell(cell, code[index + 1 :])):
            edit = "\n".join(f"{name} = []" for name in sorted(assigns(cell)))
            if ids := MEASURES.findall(cell.source):
                edit = f"with measuring({ids[0]}):\n{textwrap.indent(edit, '    ')}"
            cells.append(new_code_cell(edit, id=cell.id, metadata={"tags": ["ruined"]}))
            for one in readers:  # an open cell may fail, as any code would
                metadata = one.metadata if is_folded(one) else {"tags": ["raises-exception"]}
                cells.append(new_code_cell(one.source, id=one.id, metadata=metadata))
            cells.append(new_code_cell(PUT_BACK))
    return cells


def on_the_way_to_a_folded_cell(edited, later):
    """The first folded cells that depend on the edited one, and the open cells in between."""
    made, dependent = gives(edited), []
    for cell in later:
        # Once a folded cell has been reached, further experiments would only take time.
        if made & takes(cell) and (is_folded(cell) or not any(map(shows_a_result, dependent))):
            dependent.append(cell)
            made |= gives(cell)
    needed, kept = set(), []
    for cell in reversed(dependent):
        if is_folded(cell) or needed & gives(cell):
            needed |= takes(cell)
            kept.insert(0, cell)
    return kept


def shows_a_result(cell):
    return is_folded(cell) and "predict(" not in cell.source


def assigns(cell):
    return {name for statement in statements_of(cell.source) for name in statement.assigns}


def gives(cell):
    """Its variables, and the ids of the questions that it measures."""
    return assigns(cell) | {id.strip() for ids in MEASURES.findall(cell.source) for id in ids.split(",")}


def takes(cell):
    read = {name for statement in statements_of(cell.source) for name in statement.reads}
    return read - assigns(cell) | set(re.findall(r'@reveal\((".*")\)', cell.source))


def is_folded(cell):
    return cell.metadata.get("jupyter", {}).get("source_hidden", False)


def texts(cell):
    return [output.get("data", {}).get("text/plain", "") for output in cell.get("outputs", [])]


def uses_a_compiler(path):
    code = "\n".join(cell.source for cell in read_notebook(path).cells if cell.cell_type == "code")
    return bool(re.search(r"%%cpp|compiled|\.compile|torchscript|jit", code))
