"""`labkit slides`: a deck and a page for each notebook, or one deck for a plan, and an index."""

import sys
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from nbformat import NotebookNode

from labkit.publish import PublishError
from labkit.publish.files import GLOSSARY, START_PAGE, WORK_FOLDER, course_notebooks
from labkit.publish.notebook import read_notebook, run_notebook
from labkit.publish.pages import require_replaceable, say, write_page
from labkit.publish.slides.deck import Entry, deck_page, index_page, shows_outputs
from labkit.publish.slides.folder import (
    INDEX,
    PAGES,
    page_name,
    page_of_another,
    pages_in,
    require_the_same_title,
    source_of,
)
from labkit.publish.slides.linking import link_pages
from labkit.publish.slides.outline import Talk, outline
from labkit.publish.slides.plans import read_plan
from labkit.publish.slides.reading import write_lesson_page
from labkit.publish.workdir import edited_in


def build_slides(
    paths: Sequence[Path],
    out: Path,
    *,
    execute: bool = True,
    plan: str | None = None,
    limit_s: float | None = None,
) -> None:
    """With no `paths`, build the whole course. A notebook that fails does not hold up the others.

    `limit_s` is the longest that one cell may run.
    """
    # Running takes minutes, so every mistake that can be found before it is.
    chosen, workshop = list(paths or course_notebooks()), None if plan is None else read_plan(plan)
    if not paths:
        _say_where_from(chosen)
    if workshop:  # every lesson's page links to the glossary
        glossary = [path for path in chosen if path.name == GLOSSARY]
        chosen = [*workshop.notebooks(chosen).values(), *glossary]
    notebooks = {path: read_notebook(path) for path in chosen}
    names = _names(chosen)
    if out.exists() and not out.is_dir():
        raise PublishError(f"{out} is a file. Give --out a folder.")
    require_replaceable(out / INDEX)
    if workshop:
        parts = workshop.notebooks(chosen).items()
        workshop.timetable({start: outline(notebooks[path], path) for start, path in parts})  # its sections
        if earlier_deck := page_of_another(out / page_name(workshop.path), workshop.path, out):
            require_the_same_title(earlier_deck, workshop.path, workshop.title, out)
    for name, path in names.items():
        for page in [out / PAGES / name, *[out / name] * (not workshop)]:
            if other := page_of_another(page, path, out):
                require_the_same_title(other, path, outline(notebooks[path], path).title, out)

    talks, failed = {}, []
    try:
        for name, path in names.items():
            try:
                if execute:
                    say(f"Running {path.name}")
                    run_notebook(notebooks[path], path.name, path.parent if paths else None, limit_s=limit_s)
                earlier = [out / PAGES / name, out / (page_name(workshop.path) if workshop else name)]
                talks[path] = talk = _talk(notebooks[path], path, execute, earlier)
            except PublishError as error:
                say(error, sys.stderr)
                failed.append(path.name)
                continue
            on_the_page = write_lesson_page(notebooks[path], path, talk, earlier[0], source_of(path, out))
            _warn(dict.fromkeys(talk.warnings + on_the_page))
            if not workshop and (paths or path.name != GLOSSARY):
                _write_deck(talk, path, out)
        if workshop and not failed:
            talk = workshop.talk({start: talks[path] for start, path in parts})
            _warn(talk.warnings)
            _write_deck(talk, workshop.path, out)
    finally:  # what was built before Ctrl+C is listed and linked too
        if talks:
            _write_index(out)
            _warn(link_pages(out, {path.name for path in talks}))
    if failed:
        raise PublishError(f"No new deck for {', '.join(failed)}. Any earlier one is unchanged.")
    say(f"Open {out / INDEX}")


def _say_where_from(course: list[Path]) -> None:
    if edited := edited_in(WORK_FOLDER, course):
        say(
            f"Building the course as labkit has it, from {course[0].parent}.\n"
            f"Your edits to {', '.join(edited)} in ./{WORK_FOLDER} are not used. "
            f"To build those, name them: {WORK_FOLDER}/*.ipynb"
        )


def _names(paths: list[Path]) -> dict[str, Path]:
    names: dict[str, Path] = {}
    taken: dict[str, Path] = {}
    for path in paths:
        name = page_name(path)
        other = taken.setdefault(name.casefold(), path)
        if not other.samefile(path):
            raise PublishError(f"{other} and {path} would both become {name}. Rename one of them.")
        names[name] = path
    return names


def _talk(notebook: NotebookNode, path: Path, ran_here: bool, earlier: list[Path]) -> Talk:
    machine, code = None, [cell for cell in notebook.cells if cell.cell_type == "code"]
    if ran_here and code:
        from labkit.machine import host

        machine = host().summary
    talk = outline(notebook, path, machine)
    if not ran_here and code and not any(cell.outputs for cell in code):
        empty = f"{path.name} has no saved outputs. Run and save it, or leave out --no-execute"
        if measured := next(filter(shows_outputs, earlier), None):
            raise PublishError(f"{empty}. {measured} has outputs, and is kept.")
        talk.warnings.append(empty)
    return talk


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"Warning: {warning}.", sys.stderr)


def _write_deck(talk: Talk, source: Path, out: Path) -> None:
    # How many slides it has is settled by the browser, which divides what does not fit.
    write_page(deck := out / page_name(source), deck_page(talk, source_of(source, out)))
    say(f"Wrote {deck}")


def _write_index(out: Path) -> None:
    """List every deck and page in the folder, also those of earlier runs."""
    decks, pages, entries = pages_in(out), pages_in(out / PAGES), []
    for name in sorted({*decks, *pages}, key=lambda name: (name != page_name(Path(START_PAGE)), name)):
        named = decks.get(name) or pages[name]
        heading = named.heading or escape(named.title)
        entries.append(Entry(name * (name in decks), heading, f"{PAGES}/{name}" * (name in pages)))
    write_page(out / INDEX, index_page(entries))
