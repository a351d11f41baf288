"""Flags that mean the same in every command, and how a command ends."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from headcheck.api import PROFILES, HarnessError, Report, StderrProgress
from headcheck.api import check_outputs as check_outputs

MAX_JOBS = 256
_FORMATS = ("json", "junit", "html")  # each is a flag that names a file


def number(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    """An argparse type for a number from `low` to `high`."""

    def convert(text: str) -> float:
        with contextlib.suppress(ValueError):
            if low <= (value := kind(text)) <= high:
                return value
        noun = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {noun} from {low} to {high}")

    return convert


def add_assignment(parser: argparse.ArgumentParser) -> None:
    """Add --assignment."""
    text = "a built-in assignment or an assignment.toml (default: heads)"
    parser.add_argument("--assignment", default="heads", metavar="NAME_OR_TOML", help=text)


def add_executor(parser: argparse.ArgumentParser) -> None:
    """Add --seed, --jobs, --scheduler and --timeout."""
    add = parser.add_argument
    add(
        "--seed", type=number(int, 0, 2**63), default=0, metavar="N", help="of every random draw (default: 0)"
    )
    add(
        "--jobs",
        "-j",
        type=number(int, 1, MAX_JOBS),
        metavar="N",
        help="runs at a time (default: every core)",
    )
    add("--scheduler", metavar="ADDRESS", help="run on the Dask cluster at this address")
    text = "seconds that one test may take on correct code, and in the gate on a mutant that is not stuck"
    add("--timeout", type=number(float, 0.5, 86400), metavar="SECONDS", help=text)


def add_run(parser: argparse.ArgumentParser) -> None:
    """Add the flags that verify, mutate, check and assignment share."""
    add_assignment(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    parser.add_argument("--junit", type=Path, metavar="FILE", help="also write JUnit XML")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as a web page")
    parser.add_argument(
        "--profile", choices=PROFILES, default="default", help="how far the properties search"
    )
    add_executor(parser)
    parser.add_argument("--no-cache", action="store_true", help="neither read nor write cached results")


def add_grading(parser: argparse.ArgumentParser) -> None:
    """Add --hints, --matrix and --all-mutants."""
    text = "how much to say of survivors, up to what the assignment allows"
    parser.add_argument("--hints", choices=("none", "function", "symptom", "witness"), help=text)
    text = "run every test on every mutant, and name the tests that add no kill"
    parser.add_argument("--matrix", action="store_true", help=text)
    parser.add_argument("--all-mutants", action="store_true", help="run the ungraded mutants too")


def _outputs(arguments: argparse.Namespace) -> dict[str, Path]:
    return {name: path for name in _FORMATS if (path := getattr(arguments, name, None))}


def executor_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags of `add_executor`, and a progress display, as keywords of `headcheck.api`."""
    flags = ("seed", "jobs", "scheduler", "timeout")
    return {name: getattr(arguments, name) for name in flags} | {"progress": StderrProgress()}


def run_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags of `add_run` as keywords. An output file that cannot be written is refused here."""
    check_outputs((), **_outputs(arguments))
    flags = ("assignment", "profile", "no_cache")
    return {name: getattr(arguments, name) for name in flags} | executor_keywords(arguments)


def grading_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags of `add_grading` as keywords."""
    return {name: getattr(arguments, name) for name in ("hints", "matrix", "all_mutants")}


def finish(report: Report, arguments: argparse.Namespace, errors: Sequence[str] = ()) -> int:
    """Print the report, write the files asked for, and give the exit code. With `errors` there is none."""
    try:
        report.show()
    finally:
        for name, path in _outputs(arguments).items():
            report.write(path, name)
    if errors:
        raise HarnessError(errors[0])
    return 0 if report else 1
