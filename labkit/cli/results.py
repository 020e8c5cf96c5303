"""The commands that read saved results."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from labkit.cli.output import checked_output, deliver
from labkit.publish import PublishError

if TYPE_CHECKING:
    pass


def show(arguments: argparse.Namespace) -> None:
    from labkit.diagnosis.pairs import side_by_side
    from labkit.saving import UnreadableResult, load

    out = arguments.out and checked_output(arguments.out)
    try:
        results = [load(path) for path in filter(None, (arguments.file, arguments.other))]
        shown = side_by_side(*results) if arguments.other else results[0]
    except (UnreadableResult, TypeError) as error:
        raise PublishError(error) from None
    deliver(shown, out, sys.stdout, "\n" + "".join(f"{result.provenance}\n" for result in results))


def check(arguments: argparse.Namespace) -> int:
    """Status 2 says that nothing was checked, so a CI job can tell that from a regression."""
    from labkit.diagnosis import regression
    from labkit.saving import UnreadableResult, load

    names = ("flops", "operators", "memory", "time")
    limits = {name: limit for name in names if (limit := getattr(arguments, name)) is not None}
    try:
        result = regression.check(load(arguments.base), load(arguments.new), **limits)
    except (UnreadableResult, regression.CannotCheck, OSError) as error:
        print(f"labkit check: {error}", file=sys.stderr)
        return 2
    print(result)
    return 0 if result.passed else 1
