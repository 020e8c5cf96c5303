"""Finds the files in a folder that may hold progress, through links too, and says what it had to leave."""

import os
import zipfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path

MOST_LINKED_ENTRIES = 50_000  # behind one link, which may lead to a data set. The nearest are searched first
_NOT_SEARCHED = ("node_modules", "site-packages", "__pycache__")
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".7z", ".rar")


def _may_hold_json(archive: Path) -> bool:
    try:
        with zipfile.ZipFile(archive) as opened:
            return any(".json" in name.lower() for name in opened.namelist())
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):  # its contents cannot be listed
        return True


class Search:
    """`skipped` says why, by the name within the folder. That of a folder ends in a slash."""

    def __init__(self, folder: Path, skipped: dict[str, str]) -> None:
        self._folder, self._skipped = folder, skipped
        self._seen: dict[Path, Path] = {}  # by each real path, the one by which it was first reached
        self._links: deque[Path] = deque()
        self.entries = [folder / entry.name for entry in self._entries(folder)]  # of the folder itself

    def name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix() + "/" * os.path.isdir(path)

    def top(self, path: Path) -> Path:
        """The entry of the folder itself that `path` is in."""
        return self._folder.joinpath(*path.relative_to(self._folder).parts[:1])

    def skip(self, path: Path, why: str) -> None:
        self._skipped[self.name(path)] = why

    def files(self) -> Iterator[Path]:
        """Each real file once. Links come last, so that a file has its own name if it can."""
        yield from self._under(self._folder, None)
        while self._links:
            link = self._links.popleft()
            if not os.path.exists(link):
                self.skip(link, "it is a link to something that is missing or cannot be reached")
            elif Path(os.path.realpath(link)) in self._folder.resolve().parents:
                self.skip(link, "it is a link to a folder that holds the class's own")
            else:
                yield from self._under(link, MOST_LINKED_ENTRIES)

    def _is_new(self, path: Path) -> bool:
        first = self._seen.setdefault(Path(os.path.realpath(path)), path)
        # A link within one home, such as an environment's lib64, loses nothing.
        if first != path and self.top(first) != self.top(path):
            self.skip(path, f"it leads to {self.name(first)!r}, which is counted once")
        return first == path

    def _under(self, start: Path, most_entries: int | None) -> Iterator[Path]:
        waiting, count = deque([start]), 0
        while waiting:
            if not os.path.isdir(path := waiting.popleft()):
                yield from [path] if self._is_candidate(path) and self._is_new(path) else []
            elif most_entries is not None and count > most_entries:
                self.skip(start, f"it was searched only as far as its first {most_entries:,} entries")
            elif self._is_new(path):
                for entry in self._entries(path):
                    count += 1
                    (self._links if entry.is_symlink() else waiting).append(path / entry.name)

    def _entries(self, folder: Path) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as entries:
                wanted = [
                    entry for entry in entries if entry.name[0] != "." and entry.name not in _NOT_SEARCHED
                ]
        except OSError as error:
            self.skip(folder, f"it cannot be read ({error.strerror})")
            return []
        return sorted(wanted, key=lambda entry: entry.name)

    def _is_candidate(self, path: Path) -> bool:
        name = path.name.lower()
        if not os.path.isfile(path):  # reading a pipe would never end
            return False
        if name.endswith(_ARCHIVES):
            if path.parent == self._folder or _may_hold_json(path):
                self.skip(path, "it is an archive, which is not opened. Unpack it there")
            return False
        if ".json.damaged-" in name:
            self.skip(path, "a lesson found it damaged, and began a new one")
            return False
        return ".json" in name  # a mail program may add .txt
