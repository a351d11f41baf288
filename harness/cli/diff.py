"""headcheck diff"""

import argparse
from pathlib import Path

from headcheck.cli import common
from headcheck.support.errors import UsageError

EXAMPLE = "headcheck diff work/"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a folder that passes `headcheck check`")
    common.add_assignment(parser)
    common.add_executor(parser)
    parser.set_defaults(profile="default", no_cache=False)


def run(arguments: argparse.Namespace) -> int:
    import difflib

    from rich.console import Console
    from rich.text import Text

    from headcheck.course.assignment import load_assignment
    from headcheck.course.check import check_folder, find_solution
    from headcheck.course.documents import check_report
    from headcheck.support.files import read_source
    from headcheck.support.reporting.markup import printable

    assignment, folder = load_assignment(arguments.assignment), arguments.folder
    if not assignment.diff:
        raise UsageError(f"{assignment.path}: this assignment does not show its reference")
    if (file := find_solution(folder, assignment.module)) is None:
        cause = f"there is no {assignment.module}.py in it" if folder.is_dir() else "no such folder"
        raise UsageError(f"{folder}: {cause}")
    options = common.options_from(arguments, assignment)
    with common.executor_from(arguments) as executor:
        result = check_folder(folder, assignment, executor, options)
    if not result.passed:
        common.finish(check_report(result), arguments, options)
        print("\nThe reference is shown once both your implementation and your tests pass.")
        return 1
    options.progress.clear()
    sides = read_source(file).splitlines(), assignment.reference.splitlines()
    lines = list(difflib.unified_diff(*sides, str(file), "the reference", lineterm=""))
    console, colours = Console(highlight=False, soft_wrap=True), {"+": "green", "-": "red", "@": "cyan"}
    for line in lines or [f"{file} is the same as the reference."]:
        console.print(Text(printable(line), colours.get(line[:1], "")))
    return 0
