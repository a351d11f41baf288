"""headcheck start"""

import argparse
from pathlib import Path

from headcheck import api
from headcheck.cli import common

EXAMPLE = "headcheck start work/"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="created if missing; no file is overwritten")
    common.add_assignment(parser)


def run(arguments: argparse.Namespace) -> int:
    return common.finish(api.start(arguments.folder, assignment=arguments.assignment), arguments)
