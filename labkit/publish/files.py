"""Where the course's notebooks are."""

from pathlib import Path

from labkit.course.syllabus import notebooks_folder
from labkit.publish import PublishError

START_PAGE = "start-here.ipynb"
GLOSSARY = "glossary.ipynb"
WORK_FOLDER = Path("course")  # where `labkit lab` puts the learner's copies, unless told otherwise
PROGRESS_TAG = "progress"  # on the start page's cell that shows the learner's progress


def notebooks_in(folder: Path) -> list[Path]:
    """In teaching order."""
    return sorted(folder.glob("*.ipynb"), key=lambda path: (path.name != START_PAGE, path.name))


def course_notebooks() -> list[Path]:
    if found := notebooks_in(notebooks_folder()):
        return found
    raise PublishError(f"The course's notebooks are missing from {notebooks_folder()}. Install labkit again.")
