"""Lay out a student's starting files: the stubs, an example test and the contract."""

import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from headcheck.course.assignment import Assignment
from headcheck.support.errors import UsageError
from headcheck.support.files import read_text, write_atomic
from headcheck.support.reporting import Report, heading
from headcheck.support.reporting.blocks import Block, Code, Gap

_PLAIN_EXAMPLE = '''"""Your tests. headcheck runs them on correct and on faulty implementations."""

import {module}


def test_the_module_has_its_names():
    assert hasattr({module}, "{name}")
'''


class StartReport(Report):
    """The files that were written or kept, and the command to run next."""

    def blocks(self) -> Iterator[Block]:
        for file in self["files"]:
            kept = f"kept  {file['path']} (it was already there)"
            yield Code(f"wrote {file['path']}" if file["written"] else kept)
        yield from (Gap(), Code(f"Next: {self['next']}"))


def starting_files(assignment: Assignment) -> dict[str, str | bytes]:
    """The text of each file that a student starts from, by its path."""
    module = assignment.module
    plain = _PLAIN_EXAMPLE.format(module=module, name=next(iter(assignment.public), "__name__"))
    files: dict[str, str | bytes] = dict(assignment.stubs)
    if repository := assignment.repository:
        files |= repository.to_hand_out()
        if assignment.example:
            files[f"{repository.layout.tests}/test_mine.py"] = assignment.example_text
    else:
        files[f"test_{module}.py"] = assignment.example_text or plain
    if assignment.contract:
        files[f"contract{assignment.contract.suffix}"] = read_text(assignment.contract)
    return files


def write_missing(folder: Path, files: Mapping[str, str | bytes]) -> list[dict[str, object]]:
    """Write those of the files that are not there yet, and say of each whether it was written."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder}: not a folder")
    missing = [name for name in files if not os.path.lexists(folder / name)]
    for name in missing:
        write_atomic(folder / name, files[name])
    return [{"path": str(folder / name), "written": name in missing} for name in files]


def start(folder: Path, assignment: Assignment, named: str) -> StartReport:
    """Write the starting files. `named` is what the student gave as --assignment."""
    chosen = [] if named == "heads" else ["--assignment", named]
    files = write_missing(folder, starting_files(assignment))
    command = shlex.join(["headcheck", "check", str(folder), *chosen])
    return StartReport(heading("start", assignment=assignment.name, files=files, next=command))
