"""headcheck verify"""

import argparse
from pathlib import Path

from headcheck import api
from headcheck.cli import common

EXAMPLE = "headcheck verify my/heads.py --json report.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help="default: the reference")
    common.add_run(parser)


def run(arguments: argparse.Namespace) -> int:
    return common.finish(api.verify(arguments.file, **common.run_keywords(arguments)), arguments)
