import re
import textwrap

import pytest
from bs4 import BeautifulSoup
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from labkit import load
from labkit.course import magic


@pytest.fixture
def shell(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    magic.register(shell)
    run(shell, "import numpy as np, torch\nx = torch.ones(3, requires_grad=True)")
    yield shell
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


def run(shell, cell):
    outcome = shell.run_cell(cell, store_history=True)
    outcome.raise_error()
    return outcome.result


@pytest.mark.parametrize("blank", [0, 2])
def test_locations_are_the_cells_own_lines(shell, blank):
    report = run(shell, "\n" * blank + "%%blame report\n\ny = x.exp()\n%pwd\ny += 1\ny.sum().backward()")
    (finding,) = report.findings
    assert str(finding.saved) == f"cell 2, line {3 + blank}: y = x.exp()"
    assert str(finding.write) == f"cell 2, line {5 + blank}: y += 1"
    assert shell.user_ns["report"] is report and "y" in shell.user_ns


def test_modules_are_named_from_the_model_that_the_cell_mentions(shell):
    run(shell, "net = torch.nn.Sequential(torch.nn.Sigmoid(), torch.nn.ReLU(inplace=True))")
    report = run(shell, "%%blame\nnet[1](net[0](x)).sum().backward()")
    assert report.findings[0].write_module == "Sequential.1 (ReLU)"


def test_a_second_run_leaves_the_variables_of_the_first(shell):
    run(shell, "count = 0")
    body = "count += 1\na = np.ones(3)\nloss = (x * torch.from_numpy(a)).sum()\na += 1\nloss.backward()"
    report = run(shell, f"%%blame\n{body}")
    assert (report.runs, report.findings[0].write.text) == (2, "a += 1")
    assert (shell.user_ns["count"], shell.user_ns["x"].grad.tolist()) == (1, [2, 2, 2])


def test_errors(shell):
    with pytest.raises(ZeroDivisionError):
        run(shell, "%%blame\n1 / 0")
    with pytest.raises(UsageError, match="at most a name"):
        run(shell, "%%blame --fast\nx")


LOOP = "net = torch.nn.Linear(3, 3)\nkept = []\nfor _ in range(9):\n    kept.append(net(x).sum())"


def test_diagnose_runs_the_cell_once_and_names_its_lines(shell):
    report = run(shell, f"%%diagnose report\n{LOOP}")
    assert shell.user_ns["report"] is report and len(shell.user_ns["kept"]) == report.steps == 9
    assert str(report.memory.growth[0].location) == "cell 2, line 5: kept.append(net(x).sum())"


def test_diagnose_keeps_the_report_of_a_cell_that_fails(shell):
    with pytest.raises(ZeroDivisionError):
        run(shell, f"%%diagnose report\n{LOOP}\n1 / 0")
    assert shell.user_ns["report"].steps == 9 and "ZeroDivisionError" in shell.user_ns["report"].error
    with pytest.raises(UsageError, match="at most a name"):
        run(shell, "%%diagnose --steps 3\nx + 1")


def test_a_patch_for_a_cell_is_the_whole_cell(shell):
    run(shell, "def step():\n    y = x.exp()\n    y += 1\n    y.sum().backward()\n\nfrom labkit import blame")
    (finding,) = run(shell, "blame(step)").findings
    assert finding.diff.startswith("--- cell 2")
    run(shell, *finding.patch.values())
    run(shell, "x.grad = None\nstep()\nassert torch.equal(x.grad, x.exp())")


def test_a_patch_for_the_magics_own_cell(shell):
    (finding,) = run(shell, "%%blame\ny = x.exp()\ny += 1\ny.sum().backward()").findings
    assert "+y = y + 1" in finding.diff
    (finding,) = run(shell, "%%blame\ny = z = x + 1\nloss = y.sin().sum()\ny += 1\nloss.backward()").findings
    assert "+loss = y.clone().sin().sum()" in finding.diff  # a later cell may read z


def test_tune_names_the_variables_of_a_notebook(shell):
    run(shell, "net = torch.nn.Linear(3, 1)\nsgd = torch.optim.SGD(net.parameters(), 0.1)\nnet")
    run(shell, "def step():\n    net(x).sum().backward()\n    sgd.step()\n\nfrom labkit import tune")
    result = run(shell, "tune(step, without=['torch.compile', 'threads'], budget_s=1e3)")
    run(shell, result.trial("fused optimizer").code)
    assert shell.user_ns["sgd"].param_groups[0]["fused"] is True


def saved_page(shell, tmp_path, result):
    """The page's title and its text, saved by a notebook that has imported nothing of labkit's."""
    run(shell, f"labkit.save({result}, {str(tmp_path / 'report.html')!r})")
    markup = (tmp_path / "report.html").read_text("utf-8")
    assert not re.search(r"cell \d|This cell|ipython-input", markup)
    page = BeautifulSoup(markup, "html.parser")
    assert page.title.text == f"labkit: {page.h1.text}"
    return page.h1.text, page.select_one(".lk").text


@pytest.mark.parametrize(
    ("cell", "title"),
    [
        (f"%%diagnose first\n{LOOP}", "diagnose of first: running net (Linear)"),
        (f"%%diagnose first\n# Try <b>3</b> inputs\n{LOOP}", "diagnose of first: Try <b>3</b> inputs"),
        (
            "%%blame first\ny = x.exp()\ny += 1\ntorch.autograd.grad(y[0], x)",
            "blame of first: calling exp() and grad()",
        ),
    ],
)
def test_a_saved_page_says_what_a_magic_ran_and_where(shell, tmp_path, monkeypatch, cell, title):
    monkeypatch.setenv("JPY_SESSION_NAME", "/home/ada/wrist.ipynb")
    run(shell, cell)
    heading, text = saved_page(shell, tmp_path, "first")
    assert heading == f"{title}, in wrist.ipynb" and f"the {cell.split()[0]} cell, line " in text
    assert "/home/ada" not in (tmp_path / "report.html").read_text("utf-8")
    assert "cell 2, line" in str(shell.user_ns["first"])


@pytest.mark.parametrize("call", ["blame(broken)", "advise(gate, x.detach())", "footprint(gate, x)"])
def test_a_saved_page_names_a_cell_after_the_function_in_it(shell, tmp_path, monkeypatch, call):
    monkeypatch.delenv("JPY_SESSION_NAME", raising=False)
    run(
        shell,
        "def broken():\n    x.exp().add_(1).sum().backward()\n\ndef gate(x):\n    return (x * 2).relu()",
    )
    instrument, function = re.findall(r"\w+", call)[:2]
    heading, text = saved_page(shell, tmp_path, f"labkit.{call}")
    assert heading == f"{instrument} of {function}" and f"the cell defining {function}" in text
    assert f"the cell defining {function}" in str(load(tmp_path / "report.html"))


def test_a_saved_block_is_named_without_its_cells_number(shell, tmp_path):
    run(shell, "with labkit.diagnose() as watched:\n" + textwrap.indent(LOOP, "    "))
    assert "The block at the cell setting " in saved_page(shell, tmp_path, "watched.result")[0]
