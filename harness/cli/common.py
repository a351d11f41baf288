"""Options that mean the same in every command, and what they are turned into."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headcheck.properties.profiles import PROFILES
from headcheck.support.errors import UsageError

if TYPE_CHECKING:
    from headcheck.course.assignment import Assignment
    from headcheck.course.options import Options
    from headcheck.engine.model import Executor

MAX_JOBS = 256
# No report has such a name, so it is a slip that would destroy code, data or weights.
_NEVER_REPLACED = (".py", ".toml", ".csv", ".tsv", ".npy", ".safetensors")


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


def check_outputs(inputs: Iterable[Path | None] = (), **outputs: Path | None) -> None:
    """Before any work: each flag's file can be written, and is neither an input nor another flag's."""
    from headcheck.support.files import check_writable

    taken = {os.path.realpath(path) for path in inputs if path}
    for flag, path in outputs.items():
        if path is None:
            continue
        check_writable(path)
        if path.is_dir() or path.suffix.lower() in _NEVER_REPLACED or os.path.realpath(path) in taken:
            raise UsageError(f"{path}: --{flag} needs the name of a file that it may replace")
        taken.add(os.path.realpath(path))


def options_from(arguments: argparse.Namespace, assignment: Assignment) -> Options:
    from headcheck.course.assignment import HINT_LEVELS
    from headcheck.course.options import Options
    from headcheck.engine.cache import Cache
    from headcheck.support.progress import StderrProgress

    hints = getattr(arguments, "hints", None)
    if hints and HINT_LEVELS.index(hints) > HINT_LEVELS.index(assignment.most_hints):
        raise UsageError(f"--hints {hints}: this assignment gives hints up to {assignment.most_hints!r}")
    check_outputs(json=getattr(arguments, "json", None))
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


def _suggest_assignment(work: Path, chosen: str) -> None:
    """Forgetting --assignment fails everything, for reasons that do not point at the flag."""
    from headcheck.course.assignment_file import built_in

    def is_for(name: str) -> bool:
        files = (f"{name}.py", f"test_{name}.py")
        return work.name in files or any(os.path.lexists(work / file) for file in files)

    names = built_in()
    likely = [name for name in names if is_for(name)]
    if chosen in names and likely and chosen not in likely:
        advice = f"for `{likely[0]}`, add --assignment {likely[0]}"
        print(f"Note: this was checked as the `{chosen}` assignment; {advice}", file=sys.stderr)


def finish(
    report: dict[str, Any], arguments: argparse.Namespace, options: Options, work: Path | None = None
) -> int:
    """Print the report on the file or folder `work`, write it if asked to, and give the exit code."""
    from headcheck.course.view import show
    from headcheck.support.files import write_json

    options.progress.clear()
    try:
        show(report)
    finally:
        if getattr(arguments, "json", None):
            write_json(arguments.json, report)
    if work and not report["passed"]:
        _suggest_assignment(work, arguments.assignment)
    return 0 if report["passed"] else 1
