"""The `labkit` command: its options, and which function runs each command.

Each command imports what it needs when it runs: `doctor` and `reproduce` work without Jupyter, and
`--help` without torch.
"""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Callable, Sequence

from labkit.cli import course, diagnosing, results, tuning, values
from labkit.diagnosis.errors import CannotDiagnose
from labkit.publish import PublishError
from labkit.recording.trace_files import UnreadableTrace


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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="labkit", description="A lab on why PyTorch code is fast or slow.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, run: Callable[[argparse.Namespace], object], text: str
    ) -> Callable[..., argparse.Action]:
        subparser = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        subparser.set_defaults(run=run)
        return subparser.add_argument

    device_help = "cpu, cuda, cuda:1 or mps (default: LABKIT_DEVICE, else CUDA if present, else the CPU)"

    add = command("lab", course.open_course, "copy the course to a work folder and open it in JupyterLab")
    add("folder", nargs="?", type=values.path, default="course", metavar="DIR", help="default: ./course")
    add("--port", type=values.port, help="default: the first free one from 8888")
    add("--no-browser", action="store_true", help="only print the address")

    add = command(
        "diagnose", diagnosing.diagnose, "run a script once or read its traces, and say what makes it slow"
    )
    diagnosing.add_diagnose_options(add)
    add("--own", action="append", default=[], metavar="DIR", help="a folder of your own code")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and then its own arguments")
    add(
        "program",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT ...",
        help="a script and then its own arguments, or torch.profiler's traces (.json, .json.gz, or a folder)",
    )

    add = command("tune", tuning.tune, "try edits on a script, and print a diff that is checked and faster")
    tuning.add_trial_options(add)
    add("--write", action="store_true", help="apply the diff to your files")
    add("--lossy", action="store_true", help="also try edits that compute with fewer digits")
    add("--other-randomness", action="store_true", help="allow edits that change the random numbers")
    add("--without", action="append", default=[], metavar="NAME", help="leave this remedy out")
    add("--own", action="append", default=[], metavar="DIR", help="a folder of your own code")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and then its own arguments")
    add("program", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="a script and then its own arguments")

    add = command(
        "compare", tuning.compare, "race two versions of a script, and say whether they train alike"
    )
    tuning.add_trial_options(add)
    add("old", metavar="OLD")
    add("new", metavar="NEW")
    add("rest", nargs=argparse.REMAINDER, metavar="ARGS ...", help="given to both").required = False

    add = command(
        "check", results.check, "fail if a saved diagnosis or footprint is worse than an earlier one"
    )
    add("base", type=values.path, metavar="BASE")
    add("new", type=values.path, metavar="NEW")
    for name, default in {"flops": "1%%", "operators": "5%%", "memory": "5%%", "time": "not judged"}.items():
        add(
            f"--{name}", type=values.percentage, metavar="P%", help=f"the growth allowed (default: {default})"
        )

    add = command("show", results.show, "print a saved result, or set two saved diagnoses side by side")
    add("file", type=values.path, metavar="FILE")
    add("other", nargs="?", type=values.path, metavar="LATER", help="a second diagnosis")
    add(
        "--out",
        type=values.path,
        metavar="FILE",
        help="also save what is shown, as .json or as an .html page",
    )

    add = command("doctor", course.doctor, "describe this machine and what works on it")
    add("--device", metavar="D", help=device_help)

    add = command("reproduce", course.reproduce_results, "run the headline experiments, without Jupyter")
    add("--device", metavar="D", help=device_help)
    add("--json", action="store_true", help="print JSON in place of the table")
    add(
        "--budget",
        type=values.seconds,
        default=3.0,
        metavar="S",
        help="seconds for a race of short calls; long ones get a multiple (default: 3)",
    )
    add("--only", nargs="+", metavar="NAME", help="run only these experiments")

    add = command(
        "slides", course.slides, "run notebooks and write an offline deck and a page to read of each"
    )
    add("notebooks", nargs="*", type=values.path, metavar="NOTEBOOK", help="default: the whole course")
    add(
        "--out",
        type=values.path,
        required=True,
        metavar="DIR",
        help="the folder for the decks and their index",
    )
    add("--no-execute", action="store_true", help="use the outputs saved in the notebooks")
    add(
        "--timeout",
        type=values.seconds,
        default=600,
        metavar="S",
        help="the longest a cell may run (default: 600)",
    )
    add(
        "--plan",
        metavar="NAME",
        help="one deck for a workshop: 90-minutes, half-day, day-1, day-2, part-two, or a file",
    )

    add = command("class", course.classroom, "pool the learners' progress files into one page to project")
    add("folder", type=values.path, metavar="FOLDER", help="searched for progress files, with its subfolders")
    add("--out", type=values.path, default="class.html", metavar="FILE", help="default: ./class.html")
    add("--names", action="store_true", help="show the names of the files, and so of the learners")
    add(
        "--watch",
        type=values.seconds,
        nargs="?",
        const=5.0,
        metavar="S",
        help="refresh every S seconds (default: 5)",
    )

    add = command(
        "publish", course.publish_links, "write the repository's address into the notebooks and the README"
    )
    add("url", metavar="URL", help="the https:// address from which the repository is cloned")
    add("--branch", default="main", help="the repository's default branch, for the links (default: main)")

    add = command("warm", course.warm_cache, "run the course once to fill the compile cache")
    add("notebooks", nargs="*", type=values.path, metavar="NOTEBOOK", help="default: the whole course")
    return parser
