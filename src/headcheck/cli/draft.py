"""headcheck draft"""

import argparse
from pathlib import Path

from headcheck import api
from headcheck.cli import common

EXAMPLE = "headcheck draft solution/lm tests --out course"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", type=Path, metavar="REFERENCE", help="your solution: a module or a package")
    add("tests", type=Path, metavar="TESTS", help="a file or folder of tests that pass on it")
    add(
        "--out",
        type=Path,
        default=Path(),
        metavar="DIR",
        help="for assignment.toml and mutants/ (default: .)",
    )
    add("--module", metavar="NAME", help="the name that the tests import (default: read from them)")
    add("--mutants", type=int, default=12, metavar="N", help="the most to draft (default: 12)")
    add("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    common.add_executor(parser)
    add("--no-cache", action="store_true", help="neither read nor write cached results")


def run(arguments: argparse.Namespace) -> int:
    api.check_outputs(json=arguments.json)
    keywords = {name: getattr(arguments, name) for name in ("out", "module", "mutants", "no_cache")}
    report = api.draft(
        arguments.reference, arguments.tests, **keywords, **common.executor_keywords(arguments)
    )
    return common.finish(report, arguments)
