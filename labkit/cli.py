"""The `labkit` command.

Each command imports what it needs when it runs: `doctor` and `reproduce` work without Jupyter, and
`--help` without torch.
"""

from __future__ import annotations

import argparse
import io
import math
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from labkit.diagnosis.errors import CannotDiagnose
from labkit.publish import PublishError
from labkit.recording.trace_files import UnreadableTrace

if TYPE_CHECKING:
    from labkit.core.results import Result
    from labkit.diagnosis.lanes import Lane
    from labkit.diagnosis.result import DiagnosedRun
    from labkit.machine import Host


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Results hold µ and ×, which a redirected stream on Windows may not be able to encode.
        sys.stdout.reconfigure(errors="replace")
    try:
        return arguments.run(arguments) or 0
    except (PublishError, CannotDiagnose, UnreadableTrace, OSError, MemoryError) as error:
        print(f"labkit {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"labkit {arguments.command}: interrupted", file=sys.stderr)
        return 130


def _lab(arguments: argparse.Namespace) -> None:
    from labkit.publish.lab import open_lab

    open_lab(arguments.folder, port=arguments.port, browser=not arguments.no_browser)


def _doctor(arguments: argparse.Namespace) -> None:
    machine = _host(arguments.device)
    print("Trying torch.compile, which takes up to a minute the first time.", file=sys.stderr)
    print(machine.report())


def _reproduce(arguments: argparse.Namespace) -> None:
    from labkit.reproduce import EXPERIMENTS, reproduce

    # Checked here, since a ValueError from within an experiment is a bug and must keep its traceback.
    _host(arguments.device)
    if unknown := [name for name in arguments.only or () if name not in EXPERIMENTS]:
        raise PublishError(f"There is no experiment {unknown[0]!r}. Choose from {', '.join(EXPERIMENTS)}.")
    report = reproduce(device=arguments.device, budget_s=arguments.budget, only=arguments.only)
    print(report.to_json() if arguments.json else report)
    if report.interrupted:
        raise KeyboardInterrupt


def _diagnose(arguments: argparse.Namespace) -> int:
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
        if is_for_the_trace_reader(_path(words[0])):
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
    parser.add_argument("traces", nargs="+", type=_path, metavar="TRACE")
    _add_diagnose_options(parser.add_argument)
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
    out, perfetto = (path and _checked_output(path, rank) for path in (arguments.out, arguments.perfetto))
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
            below = (
                f"Saved the timeline for Perfetto to {_write(partial(save_for_perfetto, lanes), perfetto)}\n"
            )
    finally:
        _deliver(result, out, console, below)


def _checked_output(path: Path, rank: str | None = None) -> Path:
    """Checked before the program runs, which can take hours, and absolute, since it may change folder."""
    from labkit.saving.destination import require_replaceable

    path = path.absolute() if rank is None else path.absolute().with_stem(f"{path.stem}.rank{rank}")
    require_replaceable(path)
    return path


def _deliver(result: Result, out: Path | None, console: TextIO, below: str = "") -> None:
    """Saved first, since printing fails once Ctrl-C has ended the `tee` that reads it."""
    from labkit.saving import save

    try:
        below += f"Saved to {_write(partial(save, result), out)}\n" if out else ""
    finally:
        try:
            console.write(f"\n{result}\n{below}")  # in one piece, since other ranks write too
            console.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), console.fileno())  # or Python tries again as it exits


def _write(save: Callable[[Path], Path], out: Path) -> Path:
    try:
        return save(out)
    except FileExistsError:  # the program itself has written a file of that name meanwhile
        return save(out.with_stem(f"{out.stem}.labkit"))


def _show(arguments: argparse.Namespace) -> None:
    from labkit.diagnosis.pairs import side_by_side
    from labkit.saving import UnreadableResult, load

    out = arguments.out and _checked_output(arguments.out)
    try:
        results = [load(path) for path in filter(None, (arguments.file, arguments.other))]
        shown = side_by_side(*results) if arguments.other else results[0]
    except (UnreadableResult, TypeError) as error:
        raise PublishError(error) from None
    _deliver(shown, out, sys.stdout, "\n" + "".join(f"{result.provenance}\n" for result in results))


def _slides(arguments: argparse.Namespace) -> None:
    from labkit.publish.slides.build import build_slides

    build_slides(
        arguments.notebooks,
        arguments.out,
        execute=not arguments.no_execute,
        plan=arguments.plan,
        limit_s=arguments.timeout,
    )


def _class(arguments: argparse.Namespace) -> None:
    from labkit.publish.classroom import show_class

    show_class(arguments.folder, arguments.out, names=arguments.names, every=arguments.watch)


def _publish(arguments: argparse.Namespace) -> None:
    from labkit.publish.links import publish

    print(publish(arguments.url, Path.cwd(), branch=arguments.branch))


def _warm(arguments: argparse.Namespace) -> None:
    from labkit.publish.files import course_notebooks
    from labkit.publish.warm import warm

    warm(arguments.notebooks or course_notebooks())


def _host(device: str | None) -> Host:
    from labkit.machine import host

    try:
        return host(device)
    except ValueError as error:
        raise PublishError(error) from None


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds, such as 3 or 0.5")


def _steps(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of steps, such as 50")
    return int(text)


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _add_diagnose_options(add: Callable[..., object]) -> None:
    add("--steps", type=_steps, metavar="N", help="stop the program after N steps")
    add("--out", type=_path, metavar="FILE", help="also save the report, as .json or as an .html page")
    add("--perfetto", type=_path, metavar="FILE", help="also save the whole timeline, as JSON for Perfetto")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="labkit", description="A lab on why PyTorch code is fast or slow.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], object], text: str) -> Callable[..., object]:
        subparser = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        subparser.set_defaults(run=run)
        return subparser.add_argument

    device_help = "cpu, cuda, cuda:1 or mps (default: LABKIT_DEVICE, else CUDA if present, else the CPU)"

    add = command("lab", _lab, "copy the course to a work folder and open it in JupyterLab")
    add("folder", nargs="?", type=_path, default="course", metavar="DIR", help="default: ./course")
    add("--port", type=_port, help="default: the first free one from 8888")
    add("--no-browser", action="store_true", help="only print the address")

    add = command("diagnose", _diagnose, "run a script once or read its traces, and say what makes it slow")
    _add_diagnose_options(add)
    add("--own", action="append", default=[], metavar="DIR", help="a folder of your own code")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and then its own arguments")
    add(
        "program",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT ...",
        help="a script and then its own arguments, or torch.profiler's traces (.json, .json.gz, or a folder)",
    )

    add = command("show", _show, "print a saved result, or set two saved diagnoses side by side")
    add("file", type=_path, metavar="FILE")
    add("other", nargs="?", type=_path, metavar="LATER", help="a second diagnosis")
    add("--out", type=_path, metavar="FILE", help="also save what is shown, as .json or as an .html page")

    add = command("doctor", _doctor, "describe this machine and what works on it")
    add("--device", metavar="D", help=device_help)

    add = command("reproduce", _reproduce, "run the headline experiments, without Jupyter")
    add("--device", metavar="D", help=device_help)
    add("--json", action="store_true", help="print JSON in place of the table")
    add(
        "--budget",
        type=_seconds,
        default=3.0,
        metavar="S",
        help="seconds for a race of short calls; long ones get a multiple (default: 3)",
    )
    add("--only", nargs="+", metavar="NAME", help="run only these experiments")

    add = command("slides", _slides, "run notebooks and write an offline deck and a page to read of each")
    add("notebooks", nargs="*", type=_path, metavar="NOTEBOOK", help="default: the whole course")
    add("--out", type=_path, required=True, metavar="DIR", help="the folder for the decks and their index")
    add("--no-execute", action="store_true", help="use the outputs saved in the notebooks")
    add(
        "--timeout", type=_seconds, default=600, metavar="S", help="the longest a cell may run (default: 600)"
    )
    add(
        "--plan",
        metavar="NAME",
        help="one deck for a workshop: 90-minutes, half-day, day-1, day-2, or a file",
    )

    add = command("class", _class, "pool the learners' progress files into one page to project")
    add("folder", type=_path, metavar="FOLDER", help="searched for progress files, with its subfolders")
    add("--out", type=_path, default="class.html", metavar="FILE", help="default: ./class.html")
    add("--names", action="store_true", help="show the names of the files, and so of the learners")
    add(
        "--watch",
        type=_seconds,
        nargs="?",
        const=5.0,
        metavar="S",
        help="refresh every S seconds (default: 5)",
    )

    add = command("publish", _publish, "write the repository's address into the notebooks and the README")
    add("url", metavar="URL", help="the https:// address from which the repository is cloned")
    add("--branch", default="main", help="the repository's default branch, for the links (default: main)")

    add = command("warm", _warm, "run the course once to fill the compile cache")
    add("notebooks", nargs="*", type=_path, metavar="NOTEBOOK", help="default: the whole course")
    return parser
