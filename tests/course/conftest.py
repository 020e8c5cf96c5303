import pytest

from labkit.course import output, prediction, progress


@pytest.fixture
def shown(monkeypatch):
    """What the kit displays or rewrites, in order, starting as a new kernel does."""
    bundles = []
    monkeypatch.setattr(output, "display", lambda bundle, **options: bundles.append(bundle))
    monkeypatch.setattr(prediction, "_ASKED", {})
    monkeypatch.setattr(prediction, "_UNASKED", {})
    monkeypatch.setattr(progress, "_current", progress.LessonProgress())
    return bundles


@pytest.fixture
def work_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("LABKIT_PROGRESS")
    monkeypatch.chdir(tmp_path)
    return tmp_path
