"""Writes the class's page, once or again and again."""

import re
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from markupsafe import Markup, escape

from labkit.publish import PublishError
from labkit.publish.classroom.collecting import Collected, collect
from labkit.publish.classroom.pooling import Axis, pool
from labkit.publish.pages import asset, render_page, require_replaceable, say, write_page
from labkit.units import listed, plural

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")  # of the commonest machines


def _with_code(text: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _count_skipped(found: Collected) -> str:
    kinds = Counter("folder" if name.endswith("/") else "file" for name in found.skipped)
    return listed([plural(count, kind) for kind, count in sorted(kinds.items(), reverse=True)])


def class_page(found: Collected, names: bool = False, every: float | None = None) -> str:
    lessons = pool(found.learners)
    questions = [question for lesson in lessons for question in lesson.questions.values()]
    machines = Counter(p.machine for q in questions for points in q.figures.values() for p in points)
    exercises = [exercise for lesson in lessons for exercise in lesson.exercises.values() if exercise.stuck]
    # A reload keeps the place to which the page is scrolled.
    scripts = [f"setTimeout(() => location.reload(), {1000 * every:.0f});"] if every else []
    return render_page(
        "class.html",
        "The class",
        [asset("templates/page.css"), asset("templates/class.css")],
        scripts,
        found=found,
        skipped=_count_skipped(found),
        lessons=lessons,
        holding_up=sorted(exercises, key=lambda exercise: -len(exercise.stuck))[:5],
        colours=dict(zip((name for name, _ in machines.most_common()), COLOURS, strict=False)),
        names=names,
        time=time.strftime("%H:%M:%S"),
        axis_over=Axis.over,
        with_code=_with_code,
    )


def show_class(folder: Path, out: Path, *, names: bool = False, every: float | None = None) -> None:
    """With `every`, write the page again after that many seconds, until interrupted."""
    if not folder.is_dir():
        raise PublishError(f"There is no folder {folder}. Name the one that holds the progress files.")
    require_replaceable(out)
    said: set[str] = set()

    def write(again_in: float | None) -> None:
        found = collect(folder)
        lines = {f"Skipped {name!r}: {why}." for name, why in found.skipped.items()}
        lines |= {
            f"Skipped {name!r}: it has the same id as {kept!r}." for name, kept in found.repeated.items()
        }
        for line in sorted(lines - said):
            say(line, sys.stderr)
            said.add(line)
        if not (found.learners or every):
            raise PublishError(f"There is no progress file in {folder}. To wait for some, add --watch.")
        write_page(out, class_page(found, names, again_in))
        if (line := f"Wrote {out.absolute()}: {plural(len(found.learners), 'learner')}") not in said:
            say(line)
            said.add(line)

    write(every)
    if every:
        say("Open it in a browser, where it refreshes by itself. Press Ctrl-C to stop.")
        with suppress(KeyboardInterrupt):
            while True:
                time.sleep(every)
                write(every)
        write(None)
