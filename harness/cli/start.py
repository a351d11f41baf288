"""headcheck start"""

import argparse
import os
import shlex
from pathlib import Path

from headcheck.cli import common
from headcheck.support.errors import UsageError

EXAMPLE = "headcheck start work/"
_PLAIN_EXAMPLE = '''"""Your tests. headcheck runs them on correct and on faulty implementations."""

import {module}


def test_the_module_has_its_names():
    assert hasattr({module}, "{name}")
'''


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="created if missing; no file is overwritten")
    common.add_assignment(parser)


def run(arguments: argparse.Namespace) -> int:
    from headcheck.course.assignment import load_assignment
    from headcheck.course.stubs import stubs
    from headcheck.support.files import read_text, write_atomic
    from headcheck.support.reporting.markup import printable

    assignment, folder = load_assignment(arguments.assignment), arguments.folder
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder}: not a folder")
    module = assignment.module
    plain = _PLAIN_EXAMPLE.format(module=module, name=next(iter(assignment.public), "__name__"))
    files = {
        f"{module}.py": stubs(assignment.reference, assignment.public),
        f"test_{module}.py": read_text(assignment.example) if assignment.example else plain,
    }
    if assignment.contract:
        files[f"contract{assignment.contract.suffix}"] = read_text(assignment.contract)
    for name, text in files.items():
        kept = os.path.lexists(folder / name)
        if not kept:
            write_atomic(folder / name, text)
        print(
            printable(f"kept  {folder / name} (it was already there)" if kept else f"wrote {folder / name}")
        )
    chosen = [] if arguments.assignment == "heads" else ["--assignment", arguments.assignment]
    print(printable(f"\nNext: {shlex.join(['headcheck', 'check', str(folder), *chosen])}"))
    return 0
