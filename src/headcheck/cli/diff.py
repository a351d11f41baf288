"""headcheck diff"""

import argparse
from pathlib import Path

from headcheck import api
from headcheck.cli import common

EXAMPLE = "headcheck diff work/"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a folder that passes `headcheck check`")
    common.add_assignment(parser)
    common.add_executor(parser)


def run(arguments: argparse.Namespace) -> int:
    report = api.diff(
        arguments.folder, assignment=arguments.assignment, **common.executor_keywords(arguments)
    )
    return common.finish(report, arguments)
