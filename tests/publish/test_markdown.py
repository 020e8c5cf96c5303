import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st

from labkit.publish.slides.formulas import split_definitions
from labkit.publish.slides.markdown import latex_to_html, markdown_to_html


def page_of(markdown):
    return BeautifulSoup(markdown_to_html(markdown), "html.parser")


def test_a_table_may_have_bars_in_its_formulas_and_rows_of_any_length():
    page = page_of("Before\n| a | b |\n|---|--:|\n| $p(x|y)$ | $\\|x\\|$ |\n| short |\n| 1 \\| 2 | 3 | 4 |")
    rows = [[cell.text for cell in row.find_all("td")] for row in page.select("tbody tr")]
    assert rows == [[r"\(p(x|y)\)", r"\(\|x\|\)"], ["short", ""], ["1 | 2", "3"]]


@pytest.mark.parametrize(
    ("markdown", "formulas", "words"),
    [
        ("$a_1 * b_2 * c$", [r"\(a_1 * b_2 * c\)"], ""),
        ("$$\n- a\n= b\n$$", ["\\[\n- a\n= b\n\\]"], ""),
        (r"$\text{if $x<y$}$", [r"\(\text{if $x<y$}\)"], ""),
        (r"\\(a\\) \\[b\\]", [r"\(a\)", r"\[b\]"], ""),
        ("> $$\n> a\n> $$", ["\\[\na\n\\]"], ""),
        (r"\begin{a}\begin{a}x\end{a}\end{a}", [r"\[\begin{a}\begin{a}x\end{a}\end{a}\]"], ""),
        ("<div>$x$</div>", [r"\(x\)"], ""),
        (r"\$5 or \\$6", [], "$5 or $6"),
        ("$5\n\n$6", [], "$5\n$6"),
        ("`$a` $b$ `c$`", [r"\(b\)"], "$a  c$"),
        ("```sh\necho $a $b\n```", [], "echo $a $b"),
        ("    echo $a <b> $c", [], "echo $a <b> $c"),
        ("@@0@@ $x$", [r"\(x\)"], "@@0@@"),
    ],
)
def test_what_is_a_formula(markdown, formulas, words):
    page = page_of(markdown)
    assert [formula.extract().text for formula in page.select(".deck-formula")] == formulas
    assert page.text.strip() == words


def test_github_s_additions():
    page = page_of("## A `b`: $c$\n- [x] ~~old~~\n- see www.a.org/b_(c). `http://d.org` <me@e.org> f@g.org")
    assert page.h2["id"] == "A-b:-$c$" and page.li.text == "☑ old" and page.s.text == "old"
    assert [a["href"] for a in page.select("a")] == [
        "http://www.a.org/b_(c)",
        "mailto:me@e.org",
        "mailto:f@g.org",
    ]


@given(
    st.lists(
        st.sampled_from(["$", "$$", "<b>", "&lt;", "@@0@@", "\\", "{", "x", " ", "http://a.b"]), min_size=1
    )
)
def test_code_stays_as_it_was_written(pieces):
    code = f"x{''.join(pieces)}x"
    assert [one.text.strip() for one in page_of(f"`{code}`\n\n```c\n{code}\n```").select("code, pre")] == [
        code
    ] * 2


def test_a_latex_output_is_not_markdown():
    page = BeautifulSoup(latex_to_html(r"*a* <b> \[x\]"), "html.parser")
    assert page.span.extract().text == r"\[x\]" and page.text == "*a* <b> "


def test_definitions_are_told_from_what_a_formula_shows():
    definitions = [
        r"\newcommand{\n}[1]{\{{#1}\}}",
        r"\def\a#1{b}",
        r"\let\c=\d",
        r"\DeclareMathOperator*\e{e}",
    ]
    assert split_definitions("+".join(definitions) + r"\deg \left(") == (definitions, r"+++\deg \left(")
