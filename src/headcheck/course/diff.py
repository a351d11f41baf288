"""Show a student who has passed how their implementation differs from the reference."""

import difflib
from collections.abc import Iterator
from pathlib import Path

from headcheck.course.assignment import Assignment
from headcheck.course.check import check_folder
from headcheck.course.documents import check_report
from headcheck.course.handin.prepare import Work, prepare
from headcheck.course.modules import module_name, top_of
from headcheck.course.options import Options
from headcheck.course.report import CourseReport
from headcheck.engine.model import Executor
from headcheck.support.errors import UsageError
from headcheck.support.reporting import Report, heading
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


def _unified_diff(work: Work, folder: Path, assignment: Assignment) -> str:
    """File by file. Of the student's helpers, only those that the reference has too are compared."""
    theirs, ours = (
        {path: data.decode(errors="replace") for path, data in files.items() if path.endswith(".py")}
        for files in (work.solution or {}, assignment.work())
    )
    own = [path for path in theirs if assignment.repository or top_of(module_name(path)) == assignment.module]
    paths, beside = sorted({*own, *ours}), folder if assignment.repository else (folder / work.name).parent
    lines: list[str] = []
    for path in paths:
        sides = theirs.get(path, "").splitlines(), ours.get(path, "").splitlines()
        label = "the reference" if len(paths) == 1 else f"the reference's {path}"
        lines += difflib.unified_diff(*sides, str(beside / path), label, lineterm="")
    return "\n".join(lines)


def diff(folder: Path, assignment: Assignment, executor: Executor, options: Options) -> DiffReport:
    """Check the folder, and compare its implementation with the reference if it passes."""
    if not assignment.diff or assignment.server is not None:
        raise UsageError(f"{assignment.path}: this assignment does not show its reference")
    if not folder.is_dir():
        raise UsageError(f"{folder}: no such folder")
    if (work := prepare(folder, assignment)).solution is None:
        raise UsageError(f"{folder}: there is no {assignment.handed_in_as} in it")
    result = check_folder(folder, assignment, executor, options)
    about = {
        "implementation": str(folder / work.name),
        "check": check_report(result),
        "diff": _unified_diff(work, folder, assignment) if result.passed else None,
    }
    return DiffReport(heading("diff", result.passed, assignment=assignment.name) | about)
