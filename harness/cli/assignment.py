"""headcheck assignment"""

import argparse

from headcheck.cli import common

EXAMPLE = "headcheck assignment course/intervals/assignment.toml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "an assignment.toml, its folder, or a built-in name (default: heads)"
    parser.add_argument("which", nargs="?", metavar="NAME_OR_TOML", help=text)
    common.add_run(parser)


def run(arguments: argparse.Namespace) -> int:
    from headcheck.course.assignment import load_assignment
    from headcheck.course.soundness import examine
    from headcheck.support.files import write_json
    from headcheck.support.reporting.markup import printable

    assignment = load_assignment(arguments.which or arguments.assignment)
    options = common.options_from(arguments, assignment)
    findings = []
    with common.executor_from(arguments) as executor:
        for finding in examine(assignment, executor, options):
            findings.append({"check": finding.check, "faults": finding.faults})
            options.progress.clear()
            print(
                printable(
                    "\n      ".join(
                        [f"{'FAIL' if finding.faults else 'ok':<6}{finding.check}", *finding.faults]
                    )
                )
            )
    passed = not any(finding["faults"] for finding in findings)
    print(printable(f"\n{assignment.name} is {'' if passed else 'not '}ready to hand out."))
    if arguments.json:
        report = {"format": "headcheck.soundness", "version": 1, "assignment": assignment.name}
        write_json(arguments.json, report | {"passed": passed, "checks": findings})
    return 0 if passed else 1
