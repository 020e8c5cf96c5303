"""A cell as blocks of HTML that need no kernel, script or network. Slides may break between blocks."""

import json
import re
from html import escape, unescape
from pathlib import Path
from typing import Any

from bs4 import Tag
from nbconvert.filters.ansi import ansi2html
from nbformat import NotebookNode

from labkit.publish.notebook import language_of, setting
from labkit.publish.slides.formulas import FORMULA, definitions_in
from labkit.publish.slides.markdown import diagram, highlighted, latex_to_html, markdown_to_html
from labkit.publish.slides.pictures import IMAGES, PLOTLY, figure_box, figures_in_script, image_in
from labkit.publish.slides.static import Cleaner
from labkit.publish.slides.widgets import WIDGET, outputs_of, states_in, with_widgets_opened
from labkit.views.code import language_of_cell

MERMAID = "text/vnd.mermaid"

MOST_LINES = 1000  # of one printed output on slides, which is about fifty of them


def is_removed(cell: NotebookNode) -> bool:
    return bool({"setup", "remove-cell"} & set(setting(cell, "tags", default=[])))


class Content:
    """Renders the cells of one notebook. A page to read also has the folded code, hints and solutions."""

    def __init__(self, notebook: NotebookNode, path: Path, on_slides: bool = True) -> None:
        self.language, self.widgets = language_of(notebook), states_in(notebook)
        self.cleaner = Cleaner(path, on_slides)

    @property
    def styles(self) -> list[str]:
        return self.cleaner.styles

    def warnings(self, number: int) -> list[str]:
        """The problems since the last call, as those of cell `number`."""
        problems, self.cleaner.problems = dict.fromkeys(self.cleaner.problems), []
        return [f"{self.cleaner.path.name}, cell {number}: {problem}" for problem in problems]

    def definitions(self, cell: NotebookNode) -> list[str]:
        """The macros that a cell defines. Later cells need them, whether or not this one is shown."""
        found = definitions_in(cell.source, is_markdown=True) if cell.cell_type == "markdown" else []
        for output in with_widgets_opened(cell.get("outputs", []), self.widgets):
            data = output.get("data", {})
            found += definitions_in(data.get("text/markdown", ""), is_markdown=True)
            found += definitions_in(data.get("text/latex", ""), is_markdown=False)
            found += definitions_in(unescape(data.get("text/html", "")), is_markdown=False)
        return found

    def blocks(self, cell: NotebookNode, outputs_first: bool = False) -> list[str]:
        tags = set(setting(cell, "tags", default=[]))
        if cell.cell_type == "markdown":
            return self.markdown(cell.source, cell.get("attachments"))
        if cell.cell_type == "raw":
            return [f"<pre>{escape(cell.source)}</pre>"] * bool(cell.source.strip())
        on_slides, code = self.cleaner.on_slides, []
        if cell.source.strip() and "remove-input" not in tags and not (on_slides and "hide-input" in tags):
            code = [highlighted(cell.source, language_of_cell(cell.source, self.language))]
        if not on_slides and setting(cell, "jupyter", "source_hidden", default=False):
            title = escape(cell.source.partition("\n")[0].removeprefix("# @title "))
            code = [f'<details class="page-code"><summary>{title}</summary>{one}</details>' for one in code]
        shown = [] if {"hide-output", "remove-output"} & tags else cell.outputs
        outputs = self._outputs(shown, expected="raises-exception" in tags)
        return outputs + code if outputs_first else code + outputs

    def markdown(self, text: str, attachments: dict[str, Any] | None = None) -> list[str]:
        if not text.strip():
            return []
        return [
            str(node) if isinstance(node, Tag) else f"<p>{escape(str(node))}</p>"
            for node in self.cleaner.clean(markdown_to_html(text), attachments or {}).children
            if str(node).strip()
        ]

    def _outputs(self, outputs: list[NotebookNode], expected: bool) -> list[str]:
        return [block for output in _join_streams(outputs) for block in self._output(output, expected)]

    def _output(self, output: NotebookNode, expected: bool) -> list[str]:
        if output.output_type == "stream":
            return self._printed(output.text)
        if output.output_type == "error":
            if not expected:
                self.cleaner.problems.append(
                    f"its saved output is an error ({output.ename}), which the deck shows"
                )
            return self._printed("\n".join(output.traceback) or f"{output.ename}: {output.evalue}")
        data = output.data
        if PLOTLY in data:
            return [figure_box(data[PLOTLY])]
        if "text/html" in data:
            blocks = self._html(data["text/html"])
            if blocks or not any(kind in data for kind in IMAGES):
                return blocks
        if image := image_in(output):
            return [image]
        if WIDGET in data:
            if setting(output, "labkit", "has_copy", default=False):
                return []
            inside = outputs_of(str(data[WIDGET].get("model_id")), self.widgets, self.cleaner.problems)
            return self._outputs(inside, expected)
        if "application/json" in data:
            return self._printed(json.dumps(data["application/json"], indent=2, ensure_ascii=False))
        if MERMAID in data:
            return [diagram(data[MERMAID])]
        if text := data.get("text/markdown"):
            return self.markdown(text.strip())
        if text := data.get("text/latex"):
            return [latex_to_html(text.strip())]
        if unknown := sorted(set(data) - {"text/plain"}):
            self.cleaner.problems.append(f"an output of type {unknown[0]} is shown only as its plain text")
        return self._printed(data.get("text/plain", ""))

    def _html(self, html: str) -> list[str]:
        if figures := figures_in_script(html):
            return [figure_box(figure) for figure in figures]
        page = self.cleaner.clean(html, {})
        if page.get_text().strip() or page.find(["img", "svg"]):
            has_formulas = "mathjax_ignore" not in html and re.search(r"\$[^$]+\$|\\[(\[]", page.get_text())
            return [f'<div class="deck-output{f" {FORMULA}" * bool(has_formulas)}">{page}</div>']
        if "<script" in html and "plotly" not in html.lower():
            self.cleaner.problems.append("an output that is drawn by a script was left out")
        return []

    def _printed(self, text: str) -> list[str]:
        lines = [_as_a_terminal_shows(line) for line in text.split("\n")]
        if self.cleaner.on_slides and len(lines) > MOST_LINES:
            self.cleaner.problems.append(
                f"the slides show {MOST_LINES:,} of its {len(lines):,} lines, and the page all"
            )
            lines = [*lines[: MOST_LINES // 2], "…", *lines[-MOST_LINES // 2 :]]
        text = "\n".join(lines).strip("\n")
        return [f'<pre class="deck-printed">{ansi2html(text)}</pre>'] if text.strip() else []


def _join_streams(outputs: list[NotebookNode]) -> list[NotebookNode]:
    """A kernel sends printed text in pieces of any size."""
    joined: list[NotebookNode] = []
    for output in outputs:
        if output.output_type == "stream" and joined and joined[-1].output_type == "stream":
            joined[-1] = NotebookNode(output_type="stream", text=joined[-1].text + output.text)
        else:
            joined.append(output)
    return joined


def _as_a_terminal_shows(line: str) -> str:
    """A progress bar redraws its line after carriage returns or backspaces. The last drawing stays."""
    kept: list[str] = []
    for character in line.rstrip("\r").rpartition("\r")[2]:
        if character == "\b":
            del kept[-1:]
        else:
            kept.append(character)
    return "".join(kept)
