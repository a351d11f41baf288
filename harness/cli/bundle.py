"""headcheck bundle"""

import argparse
from pathlib import Path

from headcheck.cli import common

EXAMPLE = "headcheck bundle gradescope --out autograder.zip --assignment course/assignment.toml"

_NEXT = {
    "gradescope": "Upload it under Configure Autograder.",
    "classroom": "Commit its .github folder to the template repository. Students can read all that is in it: "
    "the reference, the properties, the mutants and the decoys.",
    "prairielearn": "Build and push its image folder as {image}; copy its question folder into the course.",
}


def _requirement(text: str) -> str:
    if not text.isprintable() or not text[:1].isalnum():
        raise argparse.ArgumentTypeError(f"{text!r} is not a requirement, such as pandas==2.3.0")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("platform", choices=_NEXT, metavar="PLATFORM", help=", ".join(_NEXT))
    text = "a zip for Gradescope; a folder, or a zip, for the others"
    add("--out", type=Path, required=True, metavar="PATH", help=text)
    common.add_assignment(parser)
    text = "of every random draw (default: 0)"
    add("--seed", type=common.number(int, 0, 2**63), default=0, metavar="N", help=text)
    text = "the platform's limit for one submission (default: 600; 120 for PrairieLearn)"
    add("--time-limit", type=common.number(int, 8, 86400), metavar="SECONDS", help=text)
    text = "a further package that the assignment needs; may be repeated"
    add(
        "--with",
        dest="packages",
        action="append",
        default=[],
        type=_requirement,
        metavar="PACKAGE",
        help=text,
    )
    text = "PrairieLearn: the name under which you will push the image"
    add("--image", default="YOUR-ACCOUNT/headcheck", metavar="NAME", help=text)


def run(arguments: argparse.Namespace) -> int:
    from headcheck.bundles.build import PLATFORMS, lay_out, write
    from headcheck.course.assignment import load_assignment
    from headcheck.support.reporting.markup import printable

    name, assignment = arguments.platform, load_assignment(arguments.assignment)
    files = lay_out(
        name, assignment, arguments.seed, arguments.time_limit, arguments.packages, arguments.image
    )
    out = write(name, files, arguments.out, assignment)
    print(printable(f"Wrote {out}, for the assignment {assignment.name}."))
    mutants, decoys = sum(mutant.held_out for mutant in assignment.mutants), len(assignment.held_out_decoys)
    if mutants or decoys:
        fate = "Included" if PLATFORMS[name].private else "Left out, as students can read the repository"
        print(f"{fate}: the held-out mutants ({mutants}) and decoys ({decoys}).")
    print(printable(_NEXT[name].format(image=arguments.image)))
    return 0
