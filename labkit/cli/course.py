"""The commands for the course, and for the machine that runs it."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from labkit.publish import PublishError

if TYPE_CHECKING:
    from labkit.machine import Host


def open_course(arguments: argparse.Namespace) -> None:
    from labkit.publish.lab import open_lab

    open_lab(arguments.folder, port=arguments.port, browser=not arguments.no_browser)


def doctor(arguments: argparse.Namespace) -> None:
    machine = _host(arguments.device)
    print("Trying torch.compile, which takes up to a minute the first time.", file=sys.stderr)
    print(machine.report())


def reproduce_results(arguments: argparse.Namespace) -> None:
    from labkit.reproduce import EXPERIMENTS, reproduce

    # Checked here, since a ValueError from within an experiment is a bug and must keep its traceback.
    _host(arguments.device)
    if unknown := [name for name in arguments.only or () if name not in EXPERIMENTS]:
        raise PublishError(f"There is no experiment {unknown[0]!r}. Choose from {', '.join(EXPERIMENTS)}.")
    report = reproduce(device=arguments.device, budget_s=arguments.budget, only=arguments.only)
    print(report.to_json() if arguments.json else report)
    if report.interrupted:
        raise KeyboardInterrupt


def slides(arguments: argparse.Namespace) -> None:
    from labkit.publish.slides.build import build_slides

    build_slides(
        arguments.notebooks,
        arguments.out,
        execute=not arguments.no_execute,
        plan=arguments.plan,
        limit_s=arguments.timeout,
    )


def classroom(arguments: argparse.Namespace) -> None:
    from labkit.publish.classroom import show_class

    show_class(arguments.folder, arguments.out, names=arguments.names, every=arguments.watch)


def publish_links(arguments: argparse.Namespace) -> None:
    from labkit.publish.links import publish

    print(publish(arguments.url, Path.cwd(), branch=arguments.branch))


def warm_cache(arguments: argparse.Namespace) -> None:
    from labkit.publish.files import course_notebooks
    from labkit.publish.warm import warm

    warm(arguments.notebooks or course_notebooks())


def _host(device: str | None) -> Host:
    from labkit.machine import host

    try:
        return host(device)
    except ValueError as error:
        raise PublishError(error) from None
