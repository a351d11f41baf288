"""Show a student who has passed how their implementation differs from the reference."""

import difflib
from collections.abc import Iterator
from pathlib import Path

from headcheck.course.assignment import Assignment
from headcheck.course.check import check_folder
from headcheck.course.documents import check_report
from headcheck.course.implementations import find_solution
from headcheck.course.modules import module_name, top_of
from headcheck.course.options import Options
from headcheck.course.snapshot import take_solution
from headcheck.course.view import CourseReport
from headcheck.engine.model import Executor
from headcheck.support.errors import UsageError
from headcheck.support.reporting import Report
from headcheck.support.reporting.blocks import Block, Code, Gap, Paragraph


class DiffReport(Report):
    """A unified diff, or the check that must pass before there is one."""

    def blocks(self) -> Iterator[Block]:
        if not self:
            yield from CourseReport(self["check"]).blocks()
            yield Gap()
            yield Paragraph("The reference is shown once both your implementation and your tests pass.")
        elif self["diff"]:
            yield Code(self["diff"], "diff")
        else:
            yield Code(f"{self['implementation']} is the same as the reference.")


def _unified_diff(entry: Path, folder: Path, assignment: Assignment) -> str:
    """File by file. Of the student's helpers, only those that the reference has too are compared."""
    taken = take_solution(entry, assignment.module, within=folder, also=assignment.siblings)
    theirs = {path: data.decode() for path, data in taken.items() if path.endswith(".py")}
    own = [path for path in theirs if top_of(module_name(path)) == assignment.module]
    paths = sorted({*own, *assignment.files})
    lines: list[str] = []
    for path in paths:
        sides = theirs.get(path, "").splitlines(), assignment.files.get(path, "").splitlines()
        label = "the reference" if len(paths) == 1 else f"the reference's {path}"
        lines += difflib.unified_diff(*sides, str(entry.parent / path), label, lineterm="")
    return "\n".join(lines)


def diff(folder: Path, assignment: Assignment, executor: Executor, options: Options) -> DiffReport:
    """Check the folder, and compare its implementation with the reference if it passes."""
    if not assignment.diff or assignment.server is not None:
        raise UsageError(f"{assignment.path}: this assignment does not show its reference")
    if (file := find_solution(folder, assignment.module, assignment.is_package)) is None:
        cause = f"there is no {assignment.module}.py in it" if folder.is_dir() else "no such folder"
        raise UsageError(f"{folder}: {cause}")
    result = check_folder(folder, assignment, executor, options)
    return DiffReport(
        {
            "format": "headcheck.diff",
            "version": 1,
            "assignment": assignment.name,
            "passed": result.passed,
            "implementation": str(file),
            "check": check_report(result),
            "diff": _unified_diff(file, folder, assignment) if result.passed else None,
        }
    )
