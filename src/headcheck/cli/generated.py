"""headcheck mutate --generated"""

import argparse
import gc
import os
import sys
from pathlib import Path
from typing import Any

from headcheck import api
from headcheck.cli.common import FORMATS, add_formats, call, finish, outputs

EXAMPLE = "headcheck mutate --generated --source src --since origin/main --html mutants.html"

# Each flag has its argument's name, or None for a switch, and its help.
_CHOOSING = {
    "source": ("PATH", "mutate this file or folder of a project"),
    "config": ("FILE", "read [tool.headcheck] from this TOML file instead"),
    "operators": ("NAMES", "which of mutmut,tensor,structural to run (default: all)"),
    "ignore_operators": ("NAMES", "leave out these operators or families, such as mutmut.string"),
    "only": ("ID", "run this mutant afresh, or all of a module or function"),
    "shard": ("K/N", "run part K of N"),
}
_RUNNING = {
    "since": ("REF", "only changed lines, and what changed or deleted tests had killed"),
    "fail_under": ("SCORE", "such as 0.8 or 80%% (default: no survivor)"),
    "equivalents": ("FILE", "ids that no test can kill, each with a reason"),
    "recheck_equivalents": (None, "run the whole suite on them, not only the tests that reach them"),
    "baseline": ("FILE", "known survivors: fail only on others"),
    "update_baseline": (None, "write this run's survivors to the baseline"),
    "allow_import_errors": (None, "go on without the test files that cannot be imported"),
    "quick": (None, "let mutants share a process, and give a survivor only the tests that reach it"),
    "time_budget": ("TIME", "stop after 90 (seconds) or 10m, with a partial report that does not pass"),
    "no_explain": (None, "do not compare the survivors' calls with the original's"),
    "write_tests": ("DIR", "write a proven test for each survivor; runs your code on new inputs, contained"),
    "allow_uncontained": (None, "let --write-tests go on where a protection is missing"),
}
_SHOWING = {
    "list": (None, "print the mutants and run nothing"),
    "show": ("ID", "print this mutant's diff and run nothing"),
    "merge": ("JSON", "judge the shards' --json reports as one run"),
    "github": (None, "also print annotations and write the step summary"),
}
_FLAGS = _CHOOSING | _RUNNING | _SHOWING
_REPEATABLE = ("source", "ignore_operators", "only", "show")
_CLASHES = {
    "merge": [
        name
        for name in (*_CHOOSING, *_RUNNING, "matrix", "list", "show")
        if name not in ("config", "fail_under", "no_explain")
    ],
    "list": ["since", "update_baseline", "write_tests", *FORMATS],
    "show": ["since", "update_baseline", "write_tests", *FORMATS],
}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add --generated and the flags that need it to `mutate`."""
    group = parser.add_argument_group(
        "generated mutants", "Settings are also read from [tool.headcheck] in pyproject.toml."
    )
    group.add_argument("--generated", action="store_true", help="make the mutants from the source")
    for name, (metavar, text) in _FLAGS.items():
        options: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
        if metavar in ("PATH", "FILE", "JSON", "DIR"):
            options["type"] = Path
        if name in _REPEATABLE:
            options["action"] = "append"
        elif name == "merge":
            options["nargs"] = "+"
        group.add_argument(_flag(name), help=text, **options)
    add_formats(group, "stryker", "markdown")


def _given(arguments: argparse.Namespace, *names: str) -> list[str]:
    values = ((name, getattr(arguments, name)) for name in names)
    return [_flag(name) for name, value in values if value is not None and value is not False]


def is_wanted(arguments: argparse.Namespace) -> bool:
    """Whether --generated is given. Its other flags are refused without it."""
    if not arguments.generated and (given := _given(arguments, *_FLAGS, "stryker", "markdown")):
        raise api.UsageError(f"{given[0]} needs --generated")
    return bool(arguments.generated)


def _refuse_clashes(arguments: argparse.Namespace) -> None:
    """Flags that cannot work together are refused before any time is spent."""
    if given := _given(arguments, "hints", "all_mutants"):
        raise api.UsageError(f"{given[0]} is for curated mutants: leave it out, or leave out --generated")
    for name, others in _CLASHES.items():
        if (one := _given(arguments, name)) and (other := _given(arguments, *others)):
            raise api.UsageError(f"{one[0]} cannot be used with {other[0]}")


def _tell_github(report: api.Report) -> None:
    sys.stdout.write(report.render("github"))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(summary).open("a", encoding="utf-8") as file:
                file.write(report.render("markdown"))
        except OSError as error:
            raise api.UsageError(f"{summary}: the step summary cannot be written: {error.strerror}") from None


def run(arguments: argparse.Namespace) -> int:
    """List, run or merge, and return the exit code."""
    gc.set_threshold(20_000)  # syntax trees are many objects and little garbage
    _refuse_clashes(arguments)
    files = outputs(arguments)
    api.check_outputs([arguments.baseline, arguments.equivalents, *(arguments.merge or ())], **files)
    if arguments.list or arguments.show:
        listed = call(api.list_mutants, arguments, only=[*(arguments.only or ()), *(arguments.show or ())])
        return finish(listed, arguments, "diff" if arguments.show else "text")
    if arguments.merge:
        report = api.merge_shards(arguments.merge, fail_under=arguments.fail_under)
    else:
        report = call(api.gate, arguments, outputs=list(files.values()))
    code = finish(report, arguments)
    if arguments.github:
        _tell_github(report)
    return code
