"""headcheck mutate"""

import argparse
from pathlib import Path

from headcheck import api
from headcheck.cli import common, generated

EXAMPLE = f"headcheck mutate tests/ --hints witness\n{generated.EXAMPLE}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a file or folder of tests (default: the assignment's own properties)"
    parser.add_argument("suite", nargs="*", type=Path, metavar="SUITE", help=text)
    common.add_run(parser)
    common.add_grading(parser)
    text = "the suite is not a student's: let it import all of headcheck and inspect the code"
    parser.add_argument("--trusted", action="store_true", help=text)
    generated.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if generated.is_wanted(arguments):
        return generated.run(arguments)
    if len(arguments.suite) > 1:
        raise api.UsageError("give one file or folder of tests; only --generated takes several")
    keywords = common.run_keywords(arguments) | common.grading_keywords(arguments)
    report = api.mutate(*arguments.suite, trusted=arguments.trusted, **keywords)
    return common.finish(report, arguments, report.errors())
