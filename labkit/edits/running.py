"""Runs new text where it will stand: as the body of the user's function, or as lines pasted into it."""

from __future__ import annotations

import gc
import inspect
import linecache
import re
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any

from labkit.core import threads
from labkit.core.frames import variables_of
from labkit.core.interrupts import run_interruptibly
from labkit.core.settings import assigned
from labkit.edits.documents import Document


def _functions_of(filenames: Collection[str]) -> list[FunctionType]:
    return [f for f in gc.get_objects() if type(f) is FunctionType and f.__code__.co_filename in filenames]


def _differs(old: Document, new: Document, index: int) -> bool:
    return old.text != new.text and old.codes[index].co_code != new.codes[index].co_code


@contextmanager
def swapped(versions: Mapping[Document, Document]) -> Iterator[None]:
    """Give every function from these documents the code that it has in the new version.

    No module is executed again. Tracebacks and locations show the new lines meanwhile.
    """
    documents = {document.filename: document for document in versions}
    # An edit neither adds, drops nor reorders functions, so the two versions pair up by position.
    originals = {id(b): a for old, new in versions.items() for a, b in zip(old.codes, new.codes, strict=True)}
    lines = {
        new.filename: (len(new.text), None, new.text.splitlines(keepends=True), new.filename)
        for new in versions.values()
    }
    for code in threads.changes_by_other_threads(lambda obj: False).codes:
        document = documents.get(code.co_filename)
        if (
            document
            and (index := document.index_of(code)) is not None
            and _differs(document, versions[document], index)
        ):
            raise threads.SharedWithAThread(
                f"Another thread may be running {code.co_qualname}, and would run the edit before it has "
                "been checked. Stop that thread first."
            )
    changed: dict[FunctionType, CodeType] = {}
    with ExitStack() as undo:
        undo.enter_context(assigned(linecache.cache, **lines))
        try:
            for function in _functions_of(documents) if versions else ():
                document = documents[function.__code__.co_filename]
                if (index := document.index_of(function.__code__)) is not None:
                    changed[function] = function.__code__
                    function.__code__ = versions[document].codes[index]
            yield
        finally:
            for function, code in changed.items():
                function.__code__ = code
            if any(isinstance(c, CodeType) for code in changed.values() for c in code.co_consts):
                for function in _functions_of(documents):  # closures that were made meanwhile, and kept
                    function.__code__ = originals.get(id(function.__code__), function.__code__)


class Scope:
    """The variables of the user's function or module, at one moment."""

    def __init__(self, frame: FrameType | None) -> None:
        self.globals: dict[str, Any] = frame.f_globals if frame else {}
        self.is_a_function = bool(frame and frame.f_code.co_flags & inspect.CO_OPTIMIZED)
        self.locals = variables_of(frame) if frame and frame.f_locals is not self.globals else {}
        code = frame.f_code if frame and self.is_a_function else None
        self._assignable = {*code.co_varnames, *code.co_cellvars} if code else None
        self._mentioned = {*code.co_varnames, *code.co_cellvars, *code.co_names} if code else set()

    @property
    def variables(self) -> dict[str, Any]:
        return self.globals | self.locals

    def is_taken(self, name: str) -> bool:
        """Also a variable that the function assigns or reads only further down."""
        return name in self.globals or name in self.locals or name in self._mentioned

    def can_assign(self, name: str) -> bool:
        """Assigning to a global inside a function would make it a local variable, which has no value yet."""
        return self._assignable is None or name in self._assignable or not self.is_taken(name)

    def prepared(self, text: str, extra: Mapping[str, Any]) -> Callable[[], dict[str, Any]]:
        """A function that runs `text` as if it stood there, and returns the variables afterwards.

        It assigns to none of the real variables, and keeps only those alive that the text mentions.
        """
        words = set(re.findall(r"\w+", text))
        outer = {name: value for name, value in self.globals.items() if name in words}
        own = {name: value for name, value in (self.locals | dict(extra)).items() if name in words}
        if self.is_a_function:
            body = textwrap.indent(f"{text}\nreturn __import__('builtins').locals()", "    ")
            exec(compile(f"def _pasted({', '.join(own)}):\n{body}", "<pasted>", "exec"), outer)
            return lambda: outer | run_interruptibly(outer["_pasted"], **own)
        code, namespace = compile(text, "<pasted>", "exec"), dict[str, Any]()

        def run() -> dict[str, Any]:
            namespace.update(outer | own)
            run_interruptibly(exec, code, namespace)
            return dict(namespace)

        return run
