"""`labkit tune` and `labkit compare`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable

from labkit.cli import values
from labkit.cli.output import checked_output, deliver
from labkit.publish import PublishError


def add_trial_options(add: Callable[..., object]) -> None:
    add("--out", type=values.path, metavar="FILE", help="also save the result, as .json or as an .html page")
    add("--budget", type=values.seconds, default=600, metavar="S", help="end within S seconds (default: 600)")
    add(
        "--steps",
        type=values.steps,
        metavar="N",
        help="steps in each run (default: about two seconds' worth)",
    )


def _after_dashes(words: list[str]) -> list[str]:
    return words[words[:1] == ["--"] :]


def tune(arguments: argparse.Namespace) -> int:
    words = _after_dashes(arguments.program) if arguments.module is None else arguments.module
    if not words:
        raise PublishError("Name the program, as in `labkit tune train.py` or `labkit tune -m train`.")
    out = arguments.out and checked_output(arguments.out)

    from labkit.trials.order import Command
    from labkit.tuning.instrument import MOST_ERROR, menu_without
    from labkit.tuning.programs.instrument import Options, tune_program

    try:
        menu_without(arguments.without)
        options = Options(
            arguments.budget,
            arguments.steps,
            MOST_ERROR if arguments.lossy else None,
            arguments.other_randomness,
            arguments.without,
            arguments.write,
            progress=sys.stderr.isatty(),
        )
    except ValueError as error:
        raise PublishError(error) from None
    command = Command(words[0], tuple(words[1:]), arguments.module is not None, tuple(arguments.own))
    result = tune_program(command, options)
    deliver(result, out, sys.stdout)
    is_unwritten = arguments.write and result.diff and not result.was_written
    return 130 if result.interrupted else 1 if result.obstacle or is_unwritten else 0


def compare(arguments: argparse.Namespace) -> None:
    out = arguments.out and checked_output(arguments.out)

    from labkit.trials.order import Command
    from labkit.tuning.programs.bench import CannotTune
    from labkit.tuning.programs.instrument import Options, compare_programs

    old, new = (
        Command(script, tuple(_after_dashes(arguments.rest))) for script in (arguments.old, arguments.new)
    )
    try:
        options = Options(arguments.budget, arguments.steps, progress=sys.stderr.isatty())
    except ValueError as error:
        raise PublishError(error) from None
    try:
        result = compare_programs(old, new, options)
    except CannotTune as error:
        raise PublishError(error) from None
    deliver(result, out, sys.stdout)
