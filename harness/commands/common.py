"""Options that mean the same in every command, and what they are turned into."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headcheck.errors import UsageError
from headcheck.properties.profiles import PROFILES

if TYPE_CHECKING:
    from headcheck.assignment import Assignment
    from headcheck.engine.model import Executor
    from headcheck.options import Options

MAX_JOBS = 256


def number(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    """An argparse type for a number from `low` to `high`."""

    def convert(text: str) -> float:
        with contextlib.suppress(ValueError):
            if low <= (value := kind(text)) <= high:
                return value
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a {'whole ' * (kind is int)}number from {low} to {high}"
        )

    return convert


def add_assignment(parser: argparse.ArgumentParser) -> None:
    text = "a built-in assignment or an assignment.toml (default: heads)"
    parser.add_argument("--assignment", default="heads", metavar="NAME_OR_TOML", help=text)


def add_executor(parser: argparse.ArgumentParser) -> None:
    """--seed, --jobs, --scheduler and --timeout."""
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
    text = "seconds that one test may take on correct code"
    add("--timeout", type=number(float, 0.5, 86400), metavar="SECONDS", help=text)


def add_run(parser: argparse.ArgumentParser) -> None:
    """What verify, mutate and check share."""
    add_assignment(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    parser.add_argument(
        "--profile", choices=PROFILES, default="default", help="how far the properties search"
    )
    add_executor(parser)
    parser.add_argument("--no-cache", action="store_true", help="neither read nor write cached results")


def add_grading(parser: argparse.ArgumentParser) -> None:
    text = "how much to say of survivors, up to what the assignment allows"
    parser.add_argument("--hints", choices=("none", "function", "symptom", "witness"), help=text)
    text = "run every test on every mutant, and name the tests that add no kill"
    parser.add_argument("--matrix", action="store_true", help=text)
    parser.add_argument("--all-mutants", action="store_true", help="run the ungraded mutants too")


def options_from(arguments: argparse.Namespace, assignment: Assignment) -> Options:
    from headcheck.assignment import HINT_LEVELS
    from headcheck.engine.cache import Cache
    from headcheck.options import Options
    from headcheck.progress import StderrProgress

    hints = getattr(arguments, "hints", None)
    if hints and HINT_LEVELS.index(hints) > HINT_LEVELS.index(assignment.most_hints):
        raise UsageError(f"--hints {hints}: this assignment gives hints up to {assignment.most_hints!r}")
    if (report := getattr(arguments, "json", None)) and (
        report.is_dir() or report.suffix in (".py", ".toml")
    ):
        raise UsageError(f"{report}: --json needs the name of a file that it may replace with the report")
    return Options(
        seed=arguments.seed,
        profile=arguments.profile,
        hints=hints,
        matrix=getattr(arguments, "matrix", False),
        all_mutants=getattr(arguments, "all_mutants", False),
        timeout=arguments.timeout,
        cache=Cache(enabled=not arguments.no_cache),
        progress=StderrProgress(),
    )


@contextlib.contextmanager
def executor_from(arguments: argparse.Namespace) -> Iterator[Executor]:
    from headcheck.engine.local import LocalExecutor

    if arguments.scheduler is None:
        executor: Executor = LocalExecutor(arguments.jobs)
    else:
        from headcheck.engine.distributed import DaskExecutor

        executor = DaskExecutor(arguments.scheduler, arguments.jobs)
    with contextlib.closing(executor):
        yield executor


def finish(report: dict[str, Any], arguments: argparse.Namespace, options: Options) -> int:
    """Print the report, write it if asked to, and give the exit code."""
    from headcheck.files import write_json
    from headcheck.report.terminal import show

    options.progress.clear()
    try:
        show(report)
    finally:
        if getattr(arguments, "json", None):
            write_json(arguments.json, report)
    return 0 if report["passed"] else 1
