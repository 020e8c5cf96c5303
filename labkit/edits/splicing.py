"""An edit, and the text that some edits make of a document."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable
from typing import NamedTuple

from labkit.core.frames import cell_name
from labkit.edits.documents import Document


class Edit(NamedTuple):
    """New text for the bytes from `start` to `end`. With the two equal, it is an insertion."""

    document: Document
    start: int
    end: int
    text: str

    def overlaps(self, other: Edit) -> bool:
        touching = (self.start, self.end) == (other.start, other.end)
        return self.document is other.document and (
            touching or self.start < other.end and other.start < self.end
        )


def spliced(document: Document, edits: Iterable[Edit], span: tuple[int, int] | None = None) -> str:
    """The document, or a span of it, with the edits that lie in it. An edit replaces any inside it."""
    cursor, end = span or (0, len(document.data))
    pieces = []
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end > edit.start, -edit.end)):
        if edit.document is document and cursor <= edit.start and edit.end <= end:
            pieces += [document.between(cursor, edit.start), edit.text]
            cursor = edit.end
    return "".join([*pieces, document.between(cursor, end)])


def edited(edits: Iterable[Edit]) -> dict[Document, Document]:
    """Each document that has an edit, and its new version."""
    edits = list(edits)
    documents = dict.fromkeys(edit.document for edit in edits)
    return {document: Document(document.filename, spliced(document, edits)) for document in documents}


def diff_of(filename: str, old: str, new: str) -> str:
    name = cell_name(filename) or os.path.basename(filename)
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), name, name, n=1, lineterm="")
    return "".join(line + "\n" for line in lines)
