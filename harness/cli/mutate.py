"""headcheck mutate"""

import argparse
from pathlib import Path

from headcheck.cli import common, generated
from headcheck.support.errors import HarnessError

EXAMPLE = f"headcheck mutate tests/ --hints witness\n{generated.EXAMPLE}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a file or folder of tests (default: the assignment's own properties)"
    parser.add_argument("suite", nargs="?", type=Path, metavar="SUITE", help=text)
    common.add_run(parser)
    common.add_grading(parser)
    text = "the suite is not a student's: let it import all of headcheck and inspect the code"
    parser.add_argument("--trusted", action="store_true", help=text)
    generated.add_arguments(parser)


def names_properties(suite: Path, properties: Path) -> bool:
    """Is this the assignment's own suite, or the folder that holds it in an installation or a checkout?"""
    place = suite.resolve()
    package = place if place.name == "properties" else place.parent
    ours = package.name == "properties" and (package.parent / "oracles").is_dir()
    return place == properties.resolve() or (ours and place.name in ("properties", properties.name))


def run(arguments: argparse.Namespace) -> int:
    if generated.is_wanted(arguments):
        return generated.run(arguments)

    from headcheck.course.assignment import load_assignment
    from headcheck.course.documents import mutate_report
    from headcheck.course.mutate import mutate
    from headcheck.course.snapshot import model_suite, take_suite

    assignment = load_assignment(arguments.assignment)
    options = common.options_from(arguments, assignment)
    path, trusted, suite = arguments.suite, arguments.trusted, None
    if path and path.is_file() and names_properties(path.parent, assignment.properties):
        suite, trusted = model_suite(path, assignment.module, assignment.independent), True
    elif path and not (path.exists() and names_properties(path, assignment.properties)):
        suite = take_suite(path, assignment.module)
    with common.executor_from(arguments) as executor:
        result = mutate(assignment, executor, options, suite, str(path or "the properties"), trusted)
    code = common.finish(mutate_report(result), arguments, options, path)
    if result.errors:
        raise HarnessError(result.errors[0])
    return code
