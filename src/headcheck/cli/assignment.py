"""headcheck assignment"""

import argparse

from headcheck import api
from headcheck.cli import common

EXAMPLE = "headcheck assignment course/intervals/assignment.toml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "an assignment.toml, its folder, or a built-in name (default: heads)"
    parser.add_argument("which", nargs="?", metavar="NAME_OR_TOML", help=text)
    common.add_run(parser)


def run(arguments: argparse.Namespace) -> int:
    keywords = common.run_keywords(arguments) | {"assignment": arguments.which or arguments.assignment}
    return common.finish(api.assignment(**keywords), arguments)
