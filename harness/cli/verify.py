"""headcheck verify"""

import argparse
from pathlib import Path

from headcheck.cli import common
from headcheck.support.errors import UsageError

EXAMPLE = "headcheck verify my/heads.py --json report.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help="default: the reference")
    common.add_run(parser)


def run(arguments: argparse.Namespace) -> int:
    from headcheck.course.assignment import load_assignment
    from headcheck.course.documents import verify_report
    from headcheck.course.snapshot import take_solution
    from headcheck.course.verify import verify

    assignment = load_assignment(arguments.assignment)
    options = common.options_from(arguments, assignment)
    file = arguments.file
    if file and file.is_dir():
        file /= f"{assignment.module}.py"
    if file and file.exists() and file.suffix != ".py":
        raise UsageError(f"{file}: an implementation is a .py file")
    solution = take_solution(file, assignment.module) if file else None
    with common.executor_from(arguments) as executor:
        result = verify(assignment, executor, options, solution, str(file or "the reference"))
    return common.finish(verify_report(result), arguments, options, file)
