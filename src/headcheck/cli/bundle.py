"""headcheck bundle"""

import argparse
from pathlib import Path

from headcheck import api
from headcheck.cli import common

EXAMPLE = "headcheck bundle gradescope --out autograder.zip --assignment course/assignment.toml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("platform", choices=api.PLATFORMS, metavar="PLATFORM", help=", ".join(api.PLATFORMS))
    text = "a zip for Gradescope; a folder, or a zip, for the others"
    add("--out", type=Path, required=True, metavar="PATH", help=text)
    common.add_assignment(parser)
    text = "of every random draw (default: 0)"
    add("--seed", type=common.number(int, 0, 2**63), default=0, metavar="N", help=text)
    text = "the platform's limit for one submission (default: 600; 120 for PrairieLearn)"
    add("--time-limit", type=common.number(int, 8, 86400), metavar="SECONDS", help=text)
    text = "a further package that the assignment needs; may be repeated"
    add("--with", dest="packages", action="append", default=[], metavar="PACKAGE", help=text)
    text = "PrairieLearn: the name under which you will push the image"
    add("--image", default="YOUR-ACCOUNT/headcheck", metavar="NAME", help=text)
    text = "Classroom 50: grade tests too, which lets students read the reference and the mutants"
    add("--publish-answers", action="store_true", help=text)


def run(arguments: argparse.Namespace) -> int:
    flags = {
        name: getattr(arguments, name)
        for name in ("assignment", "seed", "time_limit", "packages", "image", "publish_answers")
    }
    return common.finish(api.bundle(arguments.platform, arguments.out, **flags), arguments)
