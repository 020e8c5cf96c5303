import json
import time

import pytest
from nbclient.output_widget import OutputWidget

from labkit.publish import PublishError
from labkit.publish.notebook import read_notebook, run_notebook
from tests.publish.samples import code, printed, save, text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_any_editor_s_encoding_and_line_ends_read_the_same(tmp_path, encoding, newline):
    path = save(tmp_path / "a.ipynb", text("# Größe\n\ntext"), code("1\n2", printed("é")))
    expected = read_notebook(path)
    saved = path.read_text(encoding="utf-8").replace("\\n", json.dumps(newline)[1:-1])
    path.write_bytes(saved.replace("\n", newline).encode(encoding))
    assert read_notebook(path) == expected


def test_cells_need_only_a_type_and_a_source(tmp_path):
    cells = [{"cell_type": "code", "source": ["1\n", "2"], "id": "same", "extra": 1}] * 2
    (tmp_path / "a.ipynb").write_text(json.dumps({"cells": cells}))
    assert [(cell.source, cell.outputs) for cell in read_notebook(tmp_path / "a.ipynb").cells] == [
        ("1\n2", [])
    ] * 2


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not a notebook"),
        (b"print(1)", "not a notebook"),
        (b"\x89PNG\r\n\x1a\n\xff", "not a notebook"),
        (b'{"cells": [{"cell_type": "code", "sou', "not a notebook"),
        (b"[1]", "no cells"),
        (b'{"nbformat": 3, "worksheets": []}', "nbformat 4"),
        (b'{"cells": [3]}', "cell 1 is not a code"),
        (b'{"cells": [{"cell_type": "code", "source": 3}]}', "cell 1 is not valid"),
        (b'{"cells": [{"cell_type": "code", "source": "", "outputs": [{}]}]}', "cell 1 is not valid"),
    ],
)
def test_a_file_that_is_no_notebook_is_named(tmp_path, content, words):
    (tmp_path / "odd.ipynb").write_bytes(content)
    with pytest.raises(PublishError, match=f"odd.ipynb.*{words}"):
        read_notebook(tmp_path / "odd.ipynb")


def test_a_folder_and_a_missing_file_are_named(tmp_path):
    with pytest.raises(PublishError, match="is a folder"):
        read_notebook(tmp_path)
    with pytest.raises(PublishError, match="no file .*absent.ipynb"):
        read_notebook(tmp_path / "absent.ipynb")


def test_a_kernel_that_dies_names_its_cell(tmp_path):
    notebook = read_notebook(save(tmp_path / "a.ipynb", code("1"), code("import os; os._exit(1)")))
    with pytest.raises(PublishError, match=r"(?s)a.ipynb, cell 2 of 2.*kernel died"):
        run_notebook(notebook, "a.ipynb")


def test_a_cell_that_never_ends_is_stopped(tmp_path):
    notebook = read_notebook(save(tmp_path / "a.ipynb", text("# A"), code("while True: display(1)")))
    with pytest.raises(PublishError, match=r"(?s)cell 2 of 2.*while True.*after 0.2 s.*--timeout"):
        run_notebook(notebook, "a.ipynb", limit_s=0.2)


def test_a_reply_that_comes_while_a_widget_is_answered_is_read_and_input_is_refused(tmp_path, monkeypatch):
    answer = OutputWidget.sync_state
    monkeypatch.setattr(OutputWidget, "sync_state", lambda widget: (time.sleep(0.5), answer(widget)))
    cells = code("import ipywidgets\nwith ipywidgets.Output():\n    print(1)"), code("input()")
    with pytest.raises(PublishError, match=r"(?s)cell 2 of 2.*asks for input.*skip-execution"):
        run_notebook(read_notebook(save(tmp_path / "a.ipynb", *cells)), "a.ipynb", limit_s=100)


def test_an_absent_kernel_of_another_language_is_not_replaced_by_python(tmp_path):
    kernel = {"name": "julia-0.0", "display_name": "Julia", "language": "julia"}
    notebook = read_notebook(save(tmp_path / "a.ipynb", code("1"), kernelspec=kernel))
    with pytest.raises(PublishError, match="needs a julia kernel.*--no-execute"):
        run_notebook(notebook, "a.ipynb")
