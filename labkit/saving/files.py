"""The file that holds a result. docs/saving.md describes it."""

from __future__ import annotations

import html
import json
import os
import re
from datetime import UTC, datetime
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from labkit.core.results import Provenance, Result
from labkit.files import read_text, replace_file
from labkit.machine import host
from labkit.recording.trace_files import what_trace
from labkit.saving.cells import notebook_name, with_cells_named
from labkit.saving.destination import require_replaceable
from labkit.saving.encoding import decode, encode

FORMAT = 1
# A file stores the name on the left, so a class can move or be renamed.
KINDS = {
    "advise": "inplace.advising.results:Advice",
    "autograd_graph": "graphs.autograd:AutogradGraph",
    "blame": "inplace.blaming.result:Blame",
    "ceilings": "machine.ceilings:Ceilings",
    "check": "diagnosis.regression:Check",
    "compare": "timing.results:Comparison",
    "compare_programs": "tuning.programs.result:ProgramComparison",
    "compiled_graph": "graphs.compiled:CompiledGraph",
    "diagnose": "diagnosis.result:DiagnosedRun",
    "footprint": "memory.result:Footprint",
    "host": "machine.description:Host",
    "jit_graph": "graphs.torchscript:JitGraph",
    "reproduce": "reproduce.report:Report",
    "side_by_side": "diagnosis.pairs:SideBySide",
    "sweep": "timing.results:Sweep",
    "tune": "tuning.result:Tuning",
    "tune_program": "tuning.programs.result:ProgramTuning",
    "xray": "layers.result:XRay",
}
_IN_A_PAGE = re.compile(r'<template id="labkit-result">(.*?)</template>', re.DOTALL)


class UnreadableResult(ValueError):
    """The file is damaged, is no saved result, or comes from a later release."""


def _class_of(kind: str) -> type[Result]:
    module, _, name = KINDS[kind].partition(":")
    return getattr(import_module(f"labkit.{module}"), name)


def _kind_of(result: object) -> str:
    home = f"{type(result).__module__.removeprefix('labkit.')}:{type(result).__name__}"
    for kind, known in KINDS.items():
        if known == home:
            return kind
    raise TypeError(
        f"save takes the result of an instrument and then a path, and got a {type(result).__name__}. "
        'Write save(diagnose(train), "run.json"), or save(run.result, "run.json") after a with block.'
    )


def _here_and_now() -> Provenance:
    machine = host()
    try:
        release = metadata.version("torch-labkit")
    except metadata.PackageNotFoundError:  # run from a checkout that is not installed
        release = "unknown"
    date = datetime.now(UTC).isoformat(timespec="seconds")
    return Provenance(machine.summary, {"labkit": release, **machine.versions}, date, notebook_name())


def save(result: Result, path: str | os.PathLike[str]) -> Path:
    """Write a result as JSON, or as an offline page if the path ends in .html. `load` reads both."""
    kind, path = _kind_of(result), Path(path).expanduser()
    require_replaceable(path)
    provenance, data = result.provenance or _here_and_now(), encode(result.as_shown(), type(result))
    if result.provenance is None:  # a loaded result's cells are not those of this kernel
        data = with_cells_named(data)
    document = {
        "format": FORMAT,
        "kind": kind,
        "provenance": encode(provenance, Provenance),
        "result": data,
    }
    text = json.dumps(document, allow_nan=False)
    if path.suffix.lower() in (".html", ".htm"):
        from labkit.views.page import page  # JSON alone needs no plotly

        text = page(decode(data, type(result)), kind, provenance, text)
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, text.encode(errors="replace"))
    return path


def _document(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Give the path that `save` wrote.")
    if trace := what_trace(path):
        raise UnreadableResult(f"{path} is no saved result. It is {trace}.")
    try:
        text = read_text(path)
        embedded = _IN_A_PAGE.search(text) if text.lstrip().startswith("<") else None
        document = json.loads(html.unescape(embedded[1]) if embedded else text)
    except (ValueError, RecursionError):
        raise UnreadableResult(
            f"{path} is truncated or damaged, or labkit did not write it: it holds no complete JSON. "
            "Copy it again, or save the result again."
        ) from None
    if (
        not isinstance(document, dict)
        or not isinstance(document.get("format"), int)
        or "kind" not in document
    ):
        raise UnreadableResult(f"{path} is JSON, but not a result that labkit's `save` wrote.")
    return document


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote. The result prints and plots as before, and has a `.provenance`."""
    document = _document(path := Path(path).expanduser())
    if document["format"] > FORMAT or str(document["kind"]) not in KINDS:
        raise UnreadableResult(
            f"{path} comes from a newer labkit: it holds a result of {document['kind']} in format "
            f"{document['format']}, and this release reads formats up to {FORMAT}. Update labkit."
        )
    try:
        result = decode(document["result"], _class_of(document["kind"]))
        vars(result)["provenance"] = decode(document["provenance"], Provenance)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        what = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UnreadableResult(
            f"{path} is damaged: {what}. Copy it again, or save the result again."
        ) from None
    return result
