"""headcheck grade"""

import argparse
from pathlib import Path

from headcheck import api
from headcheck.cli import common

EXAMPLE = """
headcheck grade submissions.zip --out grades --roster roster.csv
headcheck grade submissions.zip --out grades --only student-07
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        type=Path,
        metavar="CLASS",
        help="a folder or zip: plain, or from Canvas, Moodle or Gradescope",
    )
    add(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="for the results; a second run resumes the first, with its options",
    )
    text = "a built-in assignment or an assignment.toml (default: the one that DIR remembers, or heads)"
    add("--assignment", metavar="NAME_OR_TOML", help=text)
    add("--roster", type=Path, metavar="CSV", help="the class list, to show missing work and fill in ids")
    add("--due", metavar="TIME", help="work submitted after this is shown as late")
    add("--date-order", choices=("dmy", "mdy"), help="how to read a date such as 3/4/2026")
    add("--overrides", type=Path, metavar="CSV", help="your own decisions (default: DIR/overrides.csv)")
    add("--column", metavar="TITLE", help="the assignment's column in Canvas (default: its name)")
    text = "how much the feedback says of survivors, up to what the assignment allows"
    add("--hints", choices=("none", "function", "symptom", "witness"), help=text)
    add("--only", metavar="NAME", help="replay one recorded grade and compare; changes no grade")
    add("--allow-uncontained", action="store_true", help="go on even where a protection is missing")
    common.add_executor(parser)
    parser.set_defaults(seed=None)  # DIR remembers it


def _say(text: str) -> None:
    print(api.without_commands(api.printable(text)), flush=True)


def run(arguments: argparse.Namespace) -> int:
    flags = (
        "assignment",
        "roster",
        "due",
        "date_order",
        "overrides",
        "column",
        "hints",
        "only",
        "allow_uncontained",
    )
    keywords = {name: getattr(arguments, name) for name in flags} | common.executor_keywords(arguments)
    report = api.grade(arguments.source, arguments.out, log=_say, **keywords)
    _say("\n".join(["", *report.summary()]))
    if errors := report.errors():
        raise api.HarnessError(errors[0])
    return 0 if report else 1
