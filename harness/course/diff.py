"""Show a student who has passed how their implementation differs from the reference."""

import difflib
from collections.abc import Iterator
from pathlib import Path

from headcheck.course.assignment import Assignment
from headcheck.course.check import check_folder, find_solution
from headcheck.course.documents import check_report
from headcheck.course.options import Options
from headcheck.course.view import CourseReport
from headcheck.engine.model import Executor
from headcheck.support.errors import UsageError
from headcheck.support.files import read_source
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


def _unified_diff(file: Path, assignment: Assignment) -> str:
    sides = read_source(file).splitlines(), assignment.reference.splitlines()
    return "\n".join(difflib.unified_diff(*sides, str(file), "the reference", lineterm=""))


def diff(folder: Path, assignment: Assignment, executor: Executor, options: Options) -> DiffReport:
    """Check the folder, and compare its implementation with the reference if it passes."""
    if not assignment.diff:
        raise UsageError(f"{assignment.path}: this assignment does not show its reference")
    if (file := find_solution(folder, assignment.module)) is None:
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
            "diff": _unified_diff(file, assignment) if result.passed else None,
        }
    )
