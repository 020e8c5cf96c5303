"""Edits to statements and arguments, and the patches that are made of them."""

import ast
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labkit.edits import statements
from labkit.edits.arguments import last_name, with_keyword
from labkit.edits.documents import Document
from labkit.edits.flow import may_reach_backward
from labkit.edits.patches import FileEdit, Patch
from labkit.edits.splicing import spliced
from labkit.edits.statements import CannotEdit


def call_of(document, name):
    return next(n for n in document.parents if isinstance(n, ast.Call) and last_name(n) == name)


def statement_of(document, name):
    return statements.statement_around(document, call_of(document, name))


def with_workers(text):
    document = Document("a.py", text)
    return spliced(
        document, [with_keyword(document, call_of(document, "Loader"), "workers", "2", [document])]
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Loader()", "Loader(workers=2)"),
        ("Loader(data)  # all (of it)", "Loader(data, workers=2)  # all (of it)"),
        ("Loader(data, workers=0,)", "Loader(data, workers=2,)"),
        ("Loader(\n\tdata,  # é\n)", "Loader(\n\tdata,  # é\n\tworkers=2,\n)"),
        ("Loader((a + b))", "Loader((a + b), workers=2)"),
        ("Loader(data, **rest)", 'Loader(data, **rest | {"workers": 2})'),
        ("N = 0\nLoader(workers=N)", "N = 2\nLoader(workers=N)"),
        ("c = {'n': 0}\nLoader(workers=c['n'])", "c = {'n': 2}\nLoader(workers=c['n'])"),
        (
            "p.add_argument('-j', '--n-jobs', default=0)\nLoader(workers=args.n_jobs)",
            "p.add_argument('-j', '--n-jobs', default=2)\nLoader(workers=args.n_jobs)",
        ),
    ],
)
def test_a_keyword_is_set_where_a_reviewer_would_set_it(before, after):
    assert with_workers(before) == after


@pytest.mark.parametrize(
    "text", ["Loader(workers=count())", "n = 0\nn = 1\nLoader(workers=n)", "Loader(**a, **b)"]
)
def test_a_value_that_is_computed_is_left_alone(text):
    with pytest.raises(CannotEdit, match=r"a\.py:\d"):
        with_workers(text)


def test_statements_move_with_their_comments_and_the_files_own_indentation():
    text = "import os\nif a:\n\tx = 1\n\t# the loop\n\ty = model(\n\t\tx)  # why\n\tcollect()  # tidy\n"
    document = Document("a.py", text)
    model = statement_of(document, "model")
    edits = [
        statements.inserted_before(document, model, ["for m in ms:", "    m.go()"]),
        statements.put_under(document, [model], "torch.no_grad()"),
        statements.removed(document, statement_of(document, "collect")),
        *statements.imported(document, model, ["import torch"]),
    ]
    assert spliced(document, edits) == (
        "import os\nimport torch\nif a:\n\tx = 1\n\tfor m in ms:\n\t\tm.go()\n\t# the loop\n"
        "\twith torch.no_grad():\n\t\ty = model(\n\t\t\tx)  # why\n\t# tidy\n"
    )


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("for x in xs: y = model(x)", "several statements"),
        ("y = model(x); z = 1", "several statements"),
        ('y = model("""a\nb""")', "change a string"),
        ("def f():\n    yield model(x)", "yields"),
    ],
)
def test_a_statement_that_cannot_be_indented_safely_is_refused(text, why):
    document = Document("a.py", text)
    with pytest.raises(CannotEdit, match=why):
        statements.put_under(document, [statement_of(document, "model")], "torch.no_grad()")


@pytest.mark.parametrize(
    ("later", "reaches"),
    [
        ("print(out)\nloss.backward()", False),
        ("total = loss + out.mean().item()\ntotal.backward()", False),
        ("if step > 999:\n    loss = loss + out.mean()\nloss.backward()", True),
        ("kept.append(out)\nsum(kept).backward()", True),
        ("def learn(value):\n    value.backward()\nlearn(out)", True),
    ],
)
def test_a_value_that_a_later_step_may_train_on_is_found(later, reaches):
    document = Document("a.py", f"out = model(x)\n{later}")
    assert may_reach_backward(document, statement_of(document, "model"), [document]) is reaches


@pytest.mark.skipif(not shutil.which("patch"), reason="needs patch")
@given(
    newline=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    has_a_last_newline=st.booleans(),
    name=st.sampled_from(["train.py", "my code/train it.py"]),
    comments=st.lists(st.sampled_from(["# é", "", "\f", "x = '\u2028'"]), max_size=3),
)
def test_patch_and_write_make_the_same_file(
    tmp_path_factory, newline, encoding, has_a_last_newline, name, comments
):
    folder = tmp_path_factory.mktemp("patch")
    (path := folder / name).parent.mkdir(exist_ok=True)
    text = newline.join(["collect()", *comments, "y = model(x)  # µs"]) + newline * has_a_last_newline
    path.write_bytes(original := text.encode(encoding))
    document = Document.load(str(path))
    edits = [
        statements.removed(document, statement_of(document, "collect")),
        statements.put_under(document, [statement_of(document, "model")], "torch.no_grad()"),
    ]
    wanted = newline.join([*comments, "with torch.no_grad():", "    y = model(x)  # µs"])
    with pytest.MonkeyPatch.context() as here:
        here.chdir(folder)
        patch = Patch({str(path.resolve()): original}, map(FileEdit.of, edits))
        subprocess.run(
            ["patch", "-p1", "--fuzz=0"], input=patch.diff.encode(), check=True, capture_output=True
        )
    assert path.read_bytes() == (wanted + newline * has_a_last_newline).encode(encoding)
    assert "has changed" in patch.why_not_to_write()
    path.write_bytes(original)
    assert not patch.why_not_to_write()
    patch.write()
    assert path.read_bytes() == (wanted + newline * has_a_last_newline).encode(encoding)
