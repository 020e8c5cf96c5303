"""Reads the progress files in a folder, each learner's once."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from labkit.course import progress
from labkit.course.progress import Record
from labkit.publish.classroom.searching import Search
from labkit.publish.pages import title_of

MOST_BYTES = 2_000_000  # the whole course takes under a tenth of this


@dataclass(frozen=True)
class Learner:
    name: str  # the file's, within the folder
    lessons: dict[str, Record]

    @property
    def last_seen(self) -> str:
        return max((str(lesson.get("visited") or "") for lesson in self.lessons.values()), default="")


@dataclass
class Collected:
    learners: list[Learner] = field(default_factory=list)
    skipped: dict[str, str] = field(
        default_factory=dict
    )  # why, by file or folder. A folder's name ends in a slash
    repeated: dict[str, str] = field(default_factory=dict)  # by each learner left out, the one with its id

    @property
    def repeats(self) -> int:
        return len(self.repeated)


def _short(path: Path, folder: Path) -> str:
    """`ada/course/labkit-progress.json` becomes `ada/course`, and `ada.json` becomes `ada`."""
    name = path.relative_to(folder)
    return (
        name.parent if path.name == progress.FILE_NAME and name.parent.name else name.with_suffix("")
    ).as_posix()


def collect(folder: Path) -> Collected:
    """Of several files with one id, the latest counts. Other JSON in subfolders is passed over in silence."""
    found, by_id = Collected(), dict[str, Learner]()
    search, accounted_for = Search(folder, found.skipped), set[Path]()
    for path in search.files():
        content = b""
        try:
            with path.open("rb") as file:
                document = progress.parse(content := file.read(MOST_BYTES))
        except (OSError, ValueError, RecursionError, progress.NewerFormat) as error:
            if path.parent == folder or "progress" in path.name.lower() or b'"lessons"' in content[:200]:
                search.skip(path, _why(error))
            continue
        learner = Learner(_short(path, folder), document["lessons"])
        key = str(document.get("id") or hashlib.sha256(content).hexdigest())
        accounted_for.add(search.top(path))
        if key in by_id:
            learner, earlier = sorted([by_id[key], learner], key=lambda one: one.last_seen, reverse=True)
            found.repeated[earlier.name] = learner.name
        by_id[key] = learner
    found.learners = list(by_id.values())
    accounted_for |= {search.top(folder / name) for name in found.skipped}
    for path in search.entries:
        if path not in accounted_for and not _is_labkits_page(path):
            is_folder = os.path.isdir(path)
            search.skip(path, "it holds no progress file" if is_folder else "it has no .json in its name")
    return found


def _is_labkits_page(path: Path) -> bool:
    return (
        path.suffix.lower() in (".html", ".htm") and os.access(path, os.R_OK) and title_of(path) is not None
    )


def _why(error: Exception) -> str:
    if isinstance(error, progress.NewerFormat):
        return "it is from a newer labkit"
    return (
        f"it cannot be read ({error.strerror})"
        if isinstance(error, OSError)
        else "it is damaged, or is no progress file"
    )
