"""`labkit diagnose`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from labkit.cli import values
from labkit.cli.output import checked_output, deliver, write_result
from labkit.diagnosis.errors import CannotDiagnose

if TYPE_CHECKING:
    from labkit.diagnosis.lanes import Lane
    from labkit.diagnosis.result import DiagnosedRun


def add_diagnose_options(add: Callable[..., object]) -> None:
    add("--steps", type=values.steps, metavar="N", help="stop the program after N steps")
    add("--out", type=values.path, metavar="FILE", help="also save the report, as .json or as an .html page")
    add(
        "--perfetto",
        type=values.path,
        metavar="FILE",
        help="also save the whole timeline, as JSON for Perfetto",
    )


def diagnose(arguments: argparse.Namespace) -> int:
    from labkit.diagnosis import program
    from labkit.diagnosis.traces.paths import is_for_the_trace_reader, require_script

    words = (
        arguments.program[arguments.program[:1] == ["--"] :] if arguments.module is None else arguments.module
    )
    if not words:
        raise CannotDiagnose(
            "Name the program, as in `labkit diagnose train.py` or `labkit diagnose -m train`, or a "
            "trace, as in `labkit diagnose trace.json.gz`."
        )
    if arguments.module is None:
        if is_for_the_trace_reader(values.path(words[0])):
            return _diagnose_traces(words, arguments)
        require_script(Path(words[0]))
    rank = os.environ.get("RANK", "0") if os.environ.get("WORLD_SIZE", "1") != "1" else None
    out, perfetto = _checked_outputs(arguments, rank)
    chosen = (program.script if arguments.module is None else program.module)(words[0], words[1:])
    chosen = program.with_own_folders(chosen, arguments.own)
    if rank is not None:
        chosen = chosen._replace(name=f"{chosen.name}, rank {rank}")
    console = sys.stdout  # the program may replace it
    return program.run_watched(chosen, arguments.steps, partial(_deliver_diagnosis, out, perfetto, console))


def _diagnose_traces(words: Sequence[str], arguments: argparse.Namespace) -> int:
    """A trace has no arguments of its own, so the command's options may also follow it."""
    parser = argparse.ArgumentParser(prog="labkit diagnose")
    parser.add_argument("traces", nargs="+", type=values.path, metavar="TRACE")
    add_diagnose_options(parser.add_argument)
    parser.parse_intermixed_args(words, arguments)
    if arguments.steps:
        raise CannotDiagnose("--steps stops a running program, and a trace is read whole. Leave it out.")
    out, perfetto = _checked_outputs(arguments)

    from labkit.diagnosis.traces.reporting import diagnose_traces

    lanes: list[Lane] = []
    result = diagnose_traces(arguments.traces, lanes.extend if perfetto else None)
    _deliver_diagnosis(out, perfetto, sys.stdout, result, lanes)
    return 0


def _checked_outputs(
    arguments: argparse.Namespace, rank: str | None = None
) -> tuple[Path | None, Path | None]:
    out, perfetto = (path and checked_output(path, rank) for path in (arguments.out, arguments.perfetto))
    if out and perfetto and out.resolve() == perfetto.resolve():
        raise CannotDiagnose(f"--out and --perfetto both name {out}. Give each a file of its own.")
    return out, perfetto


def _deliver_diagnosis(
    out: Path | None, perfetto: Path | None, console: TextIO, result: DiagnosedRun, lanes: Sequence[Lane] = ()
) -> None:
    """`lanes` are those of the whole run."""
    from labkit.saving.perfetto import save_for_perfetto

    below = f"The run has no timeline, so {perfetto} was not written.\n" if perfetto and not lanes else ""
    try:
        if perfetto and lanes:
            written = write_result(partial(save_for_perfetto, lanes), perfetto)
            below = f"Saved the timeline for Perfetto to {written}\n"
    finally:
        deliver(result, out, console, below)
