"""headcheck check"""

import argparse
from pathlib import Path

from headcheck.cli import common
from headcheck.support.errors import HarnessError

EXAMPLE = "headcheck check work/ --matrix"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a folder with tests and an implementation (default: the properties and the reference)"
    parser.add_argument("folder", nargs="?", type=Path, metavar="DIR", help=text)
    common.add_run(parser)
    common.add_grading(parser)


def run(arguments: argparse.Namespace) -> int:
    from headcheck.course.assignment import load_assignment
    from headcheck.course.check import check_assignment, check_folder
    from headcheck.course.documents import check_report

    assignment = load_assignment(arguments.assignment)
    options = common.options_from(arguments, assignment)
    with common.executor_from(arguments) as executor:
        if arguments.folder:
            result = check_folder(arguments.folder, assignment, executor, options)
        else:
            result = check_assignment(assignment, executor, options)
    code = common.finish(check_report(result), arguments, options, arguments.folder)
    if result.mutate.errors:
        raise HarnessError(result.mutate.errors[0])
    return code
