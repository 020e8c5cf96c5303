"""Edits to files on disk, as plain data: their diff for `patch -p1`, and writing them."""

from __future__ import annotations

import difflib
import io
import os
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from labkit.edits.documents import Document
from labkit.edits.splicing import Edit, spliced
from labkit.files import replace_file


class FileEdit(NamedTuple):
    """An `Edit` that names its file, and so can travel between processes."""

    filename: str
    start: int
    end: int
    text: str
    lineno: int

    @classmethod
    def of(cls, edit: Edit) -> FileEdit:
        lineno = edit.document.data.count(b"\n", 0, edit.start) + 1
        return cls(os.path.realpath(edit.document.filename), edit.start, edit.end, edit.text, lineno)

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.filename)}:{self.lineno}"

    def clashes_with(self, other: FileEdit) -> bool:
        """Two insertions at one point do not: they follow each other."""
        overlap = self.start < other.end and other.start < self.end
        return self != other and self.filename == other.filename and overlap


def _encoding_of(source: bytes) -> str:
    return tokenize.detect_encoding(io.BytesIO(source).readline)[0]


def _lines(source: bytes) -> list[str]:
    """As `patch` sees them: only a line feed ends one, and a byte-order mark belongs to the first."""
    text = source.decode(_encoding_of(source).removesuffix("-sig"))
    return io.StringIO(text, newline="\n").readlines()


class Patch:
    """`originals` holds the bytes of each file, as they were when the edits were made."""

    def __init__(self, originals: Mapping[str, bytes], edits: Iterable[FileEdit]) -> None:
        edits, self._originals = list(dict.fromkeys(edits)), originals
        self.sources: dict[str, bytes] = {}
        for filename in sorted({edit.filename for edit in edits}):
            encoding = _encoding_of(originals[filename])
            document = Document(filename, originals[filename].decode(encoding))
            own = [Edit(document, e.start, e.end, e.text) for e in edits if e.filename == filename]
            self.sources[filename] = spliced(document, own).encode(encoding)

    @property
    def folder(self) -> Path:
        """Where `patch -p1` takes the diff: the working folder, unless a file lies outside it."""
        here = Path.cwd().resolve()
        if all(Path(filename).is_relative_to(here) for filename in self.sources):
            return here
        return Path(os.path.commonpath([os.path.dirname(filename) for filename in self.sources]))

    def _diff_lines(self, filename: str) -> Iterator[str]:
        name = Path(filename).relative_to(self.folder).as_posix()
        name += "\t" * (" " in name)  # or `patch` would end the name at the space
        old, new = _lines(self._originals[filename]), _lines(self.sources[filename])
        for line in difflib.unified_diff(old, new, f"a/{name}", f"b/{name}", n=2):
            yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"

    @property
    def diff(self) -> str:
        return "".join(line for filename in self.sources for line in self._diff_lines(filename))

    def why_not_to_write(self) -> str:
        for filename in self.sources:
            if not os.access(filename, os.W_OK) or not os.access(os.path.dirname(filename), os.W_OK):
                return f"{filename} is read-only"
            if Path(filename).read_bytes() != self._originals[filename]:
                return f"{filename} has changed since it was tried"
        return ""

    def write(self) -> None:
        for filename, source in self.sources.items():
            replace_file(Path(filename), source)
