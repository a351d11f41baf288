"""The commands on an assignment: those of a student, and those of an instructor."""

import argparse
from pathlib import Path

from headcheck import api
from headcheck.cli import generated
from headcheck.cli.common import add_formats, answer, asks, call, exit_code, number, runs

MAX_JOBS = 256


def _add_assignment(parser: argparse.ArgumentParser) -> None:
    text = "a built-in assignment or an assignment.toml (default: heads)"
    parser.add_argument("--assignment", default="heads", metavar="NAME_OR_TOML", help=text)


def _add_seed(parser: argparse.ArgumentParser) -> None:
    text = "of every random draw (default: 0)"
    parser.add_argument("--seed", type=number(int, 0, 2**63), default=0, metavar="N", help=text)


def _add_executor(parser: argparse.ArgumentParser, cache: bool = False) -> None:
    add = parser.add_argument
    _add_seed(parser)
    text = "runs at a time (default: every core)"
    add("--jobs", "-j", type=number(int, 1, MAX_JOBS), metavar="N", help=text)
    add("--scheduler", metavar="ADDRESS", help="run on the Dask cluster at this address")
    text = "seconds that one test may take on correct code, and in the gate on a mutant that is not stuck"
    add("--timeout", type=number(float, 0.5, 86400), metavar="SECONDS", help=text)
    if cache:
        add("--no-cache", action="store_true", help="neither read nor write cached results")


def _add_run(parser: argparse.ArgumentParser) -> None:
    """Add the flags that verify, mutate, check and assignment share."""
    _add_assignment(parser)
    add_formats(parser, "json", "junit", "html")
    text = "how far the properties search"
    parser.add_argument("--profile", choices=api.PROFILES, default="default", help=text)
    _add_executor(parser, cache=True)


def _add_hints(parser: argparse.ArgumentParser) -> None:
    text = "how much to say of survivors, up to what the assignment allows"
    parser.add_argument("--hints", choices=("none", "function", "symptom", "witness"), help=text)


def _add_grading(parser: argparse.ArgumentParser) -> None:
    _add_run(parser)
    _add_hints(parser)
    text = "run every test on every mutant, and name the tests that add no kill"
    parser.add_argument("--matrix", action="store_true", help=text)
    parser.add_argument("--all-mutants", action="store_true", help="run the ungraded mutants too")


def check(parser: argparse.ArgumentParser) -> None:
    text = "a folder with tests and an implementation (default: the properties and the reference)"
    parser.add_argument("folder", nargs="?", type=Path, metavar="DIR", help=text)
    parser.add_argument("--only", metavar="NAME", help="check one function, class or part")
    parser.add_argument("--all-findings", action="store_true", help="show every finding, not the first three")
    _add_grading(parser)
    asks(parser, api.check, "headcheck check work/ --only pool")


def verify(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help="default: the reference")
    _add_run(parser)
    asks(parser, api.verify, "headcheck verify my/heads.py --json report.json")


def mutate(parser: argparse.ArgumentParser) -> None:
    text = "a file or folder of tests (default: the assignment's own properties)"
    parser.add_argument("suite", nargs="*", type=Path, metavar="SUITE", help=text)
    _add_grading(parser)
    text = "the suite is not a student's: let it import all of headcheck and inspect the code"
    parser.add_argument("--trusted", action="store_true", help=text)
    generated.add_arguments(parser)
    runs(parser, _mutate, "headcheck mutate tests/ --hints witness", generated.EXAMPLE)


def _mutate(arguments: argparse.Namespace) -> int:
    if generated.is_wanted(arguments):
        return generated.run(arguments)
    if len(arguments.suite) > 1:
        raise api.UsageError("give one file or folder of tests; only --generated takes several")
    return answer(api.mutate, arguments, suite=next(iter(arguments.suite), None))


def start(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="created if missing; no file is overwritten")
    _add_assignment(parser)
    asks(parser, api.start, "headcheck start work/")


def diff(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a folder that passes `headcheck check`")
    _add_assignment(parser)
    _add_executor(parser)
    asks(parser, api.diff, "headcheck diff work/")


def draft(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = "your solution: a module, a package or a repository"
    add("reference", type=Path, metavar="REFERENCE", help=text)
    add("tests", type=Path, metavar="TESTS", help="a file or folder of tests that pass on it")
    text = "for assignment.toml and mutants/ (default: .)"
    add("--out", type=Path, default=Path(), metavar="DIR", help=text)
    add("--module", metavar="NAME", help="the name that the tests import (default: read from them)")
    add("--mutants", type=int, default=12, metavar="N", help="the most to draft, or 0 (default: 12)")
    text = "a path in the repository that students hand in (default: read from the tests); may be repeated"
    add("--student-file", dest="student_files", action="append", default=[], metavar="PATH", help=text)
    text = "take mutants only from this file or folder; may be repeated"
    add("--source", type=Path, action="append", default=[], metavar="PATH", help=text)
    add("--time-budget", type=float, default=60, metavar="SECONDS", help="for trying mutants (default: 60)")
    add_formats(parser, "json")
    _add_executor(parser, cache=True)
    asks(
        parser,
        api.draft,
        "headcheck draft solution/lm tests --out course",
        "headcheck draft . tests --mutants 0 --out ../course",
    )


def kit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    _add_assignment(parser)
    asks(parser, api.kit, "headcheck kit handout --assignment course/staff.toml")


def assignment(parser: argparse.ArgumentParser) -> None:
    text = "an assignment.toml, its folder, or a built-in name (default: heads)"
    parser.add_argument("which", nargs="?", metavar="NAME_OR_TOML", help=text)
    _add_run(parser)
    runs(parser, _assignment, "headcheck assignment course/intervals/assignment.toml")


def _assignment(arguments: argparse.Namespace) -> int:
    return answer(api.assignment, arguments, assignment=arguments.which or arguments.assignment)


def grade(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = "a folder or zip: plain, or from Canvas, Moodle or Gradescope"
    add("source", type=Path, metavar="CLASS", help=text)
    text = "for the results; a second run resumes the first, with its options"
    add("--out", type=Path, required=True, metavar="DIR", help=text)
    text = "a built-in assignment or an assignment.toml (default: the one that DIR remembers, or heads)"
    add("--assignment", metavar="NAME_OR_TOML", help=text)
    add("--roster", type=Path, metavar="CSV", help="the class list, to show missing work and fill in ids")
    add("--due", metavar="TIME", help="work submitted after this is shown as late")
    add("--date-order", choices=("dmy", "mdy"), help="how to read a date such as 3/4/2026")
    add("--overrides", type=Path, metavar="CSV", help="your own decisions (default: DIR/overrides.csv)")
    add("--column", metavar="TITLE", help="the assignment's column in Canvas (default: its name)")
    _add_hints(parser)
    add("--only", metavar="NAME", help="replay one recorded grade and compare; changes no grade")
    add("--allow-uncontained", action="store_true", help="go on even where a protection is missing")
    _add_executor(parser)
    parser.set_defaults(seed=None)  # DIR remembers it
    runs(
        parser,
        _grade,
        "headcheck grade submissions.zip --out grades --roster roster.csv",
        "headcheck grade submissions.zip --out grades --only student-07",
    )


def _grade(arguments: argparse.Namespace) -> int:
    def say(text: str) -> None:
        print(api.without_commands(api.printable(text)), flush=True)

    report = call(api.grade, arguments, log=say)
    say("\n".join(["", *report.summary()]))
    return exit_code(report)


def bundle(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("platform", choices=api.PLATFORMS, metavar="PLATFORM", help=", ".join(api.PLATFORMS))
    text = "a zip for Gradescope; a folder, or a zip, for the others"
    add("--out", type=Path, required=True, metavar="PATH", help=text)
    _add_assignment(parser)
    _add_seed(parser)
    text = "the platform's limit for one submission (default: 600; 120 for PrairieLearn)"
    add("--time-limit", type=number(int, 8, 86400), metavar="SECONDS", help=text)
    text = "a further package that the assignment needs; may be repeated"
    add("--with", dest="packages", action="append", default=[], metavar="PACKAGE", help=text)
    text = "PrairieLearn: the name under which you will push the image"
    add("--image", default="YOUR-ACCOUNT/headcheck", metavar="NAME", help=text)
    text = "Classroom 50: grade tests too, which lets students read the reference and the mutants"
    add("--publish-answers", action="store_true", help=text)
    example = "headcheck bundle gradescope --out autograder.zip --assignment course/assignment.toml"
    asks(parser, api.bundle, example)
