"""A whole notebook, with its outputs, as a page to read."""

from pathlib import Path

from nbformat import NotebookNode

from labkit.files import replace_file
from labkit.publish.notebook import setting
from labkit.publish.pages import asset, render_page, write_page
from labkit.publish.slides.content import Content, is_removed
from labkit.publish.slides.deck import FITTING, HIGHLIGHTING, libraries_for
from labkit.publish.slides.outline import Talk


def write_lesson_page(notebook: NotebookNode, path: Path, talk: Talk, page: Path, source: str) -> list[str]:
    """The pages of a folder share one copy of each large script. Returns what could not be shown."""
    content, warnings = Content(notebook, path, on_slides=False), []
    cells: list[tuple[list[str], list[str]]] = []  # the macros that each defines unseen, and its blocks
    for number, cell in enumerate(notebook.cells, 1):
        is_shown = not is_removed(cell) and setting(cell, "slideshow", "slide_type") != "notes"
        definitions = [] if is_shown and cell.cell_type == "markdown" else content.definitions(cell)
        cells.append((definitions, content.blocks(cell) if is_shown else []))
        warnings += content.warnings(number)
    libraries = libraries_for(block for _, blocks in cells for block in blocks)
    scripts: list[str | Path] = [*map(Path, libraries), *map(asset, (*FITTING, "templates/lesson.js"))]
    styles = [HIGHLIGHTING, *content.styles, asset("templates/page.css"), asset("templates/lesson.css")]
    write_page(
        page, render_page("lesson.html", talk.title, styles, scripts, cells=cells, talk=talk, source=source)
    )
    for name, script in libraries.items():
        replace_file(page.with_name(name), script.encode())
    return warnings
