"""headcheck check"""

import argparse
from pathlib import Path

from headcheck import api
from headcheck.cli import common

EXAMPLE = "headcheck check work/ --only pool"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a folder with tests and an implementation (default: the properties and the reference)"
    parser.add_argument("folder", nargs="?", type=Path, metavar="DIR", help=text)
    parser.add_argument("--only", metavar="NAME", help="check one function, class or part")
    parser.add_argument("--all-findings", action="store_true", help="show every finding, not the first three")
    common.add_run(parser)
    common.add_grading(parser)


def run(arguments: argparse.Namespace) -> int:
    report = api.check(
        arguments.folder,
        only=arguments.only,
        all_findings=arguments.all_findings,
        **common.run_keywords(arguments),
        **common.grading_keywords(arguments),
    )
    return common.finish(report, arguments, report.errors())
