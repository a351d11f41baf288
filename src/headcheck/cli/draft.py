"""headcheck draft"""

import argparse
from pathlib import Path

from headcheck import api
from headcheck.cli import common

EXAMPLE = """
headcheck draft solution/lm tests --out course
headcheck draft . tests --mutants 0 --out ../course
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "reference", type=Path, metavar="REFERENCE", help="your solution: a module, a package or a repository"
    )
    add("tests", type=Path, metavar="TESTS", help="a file or folder of tests that pass on it")
    add(
        "--out",
        type=Path,
        default=Path(),
        metavar="DIR",
        help="for assignment.toml and mutants/ (default: .)",
    )
    add("--module", metavar="NAME", help="the name that the tests import (default: read from them)")
    add("--mutants", type=int, default=12, metavar="N", help="the most to draft, or 0 (default: 12)")
    text = "a path in the repository that students hand in (default: read from the tests); may be repeated"
    add("--student-file", dest="student_files", action="append", default=[], metavar="PATH", help=text)
    text = "take mutants only from this file or folder; may be repeated"
    add("--source", type=Path, action="append", default=[], metavar="PATH", help=text)
    add("--time-budget", type=float, default=60, metavar="SECONDS", help="for trying mutants (default: 60)")
    add("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    common.add_executor(parser)
    add("--no-cache", action="store_true", help="neither read nor write cached results")


def run(arguments: argparse.Namespace) -> int:
    api.check_outputs(json=arguments.json)
    keywords = {
        name: getattr(arguments, name)
        for name in ("out", "module", "student_files", "mutants", "source", "time_budget", "no_cache")
    }
    report = api.draft(
        arguments.reference, arguments.tests, **keywords, **common.executor_keywords(arguments)
    )
    return common.finish(report, arguments)
