"""Write grades.csv, and the files that Canvas and Moodle import."""

from headcheck.course.marks import Marks
from headcheck.grading.people import Worksheet
from headcheck.grading.rows import GradeRow
from headcheck.support.reporting.spreadsheet import to_csv

Cell = str | float | bool | None


def grades_csv(rows: list[GradeRow], max_points: float) -> str:
    """The instructor's table, with a row for each student."""
    table = [_columns(row, max_points) for row in rows]
    return to_csv([list(table[0]), *(list(line.values()) for line in table)])


def _columns(row: GradeRow, max_points: float) -> dict[str, Cell]:
    marks, who = row.marks, row.student.person
    absent = [f"No {part} found." for part in row.absent if part != "tests"]
    notes = [row.problem, *row.notes, row.void, "" if row.problem else row.unchecked, *absent]
    return {
        "submission": row.student.name,
        "score": marks.score if marks else None,
        "passed": row.passed,
        "points": row.points,
        "max_points": max_points,
        "status": row.status,
        "late": row.student.late,
        "test_points": marks.tests if marks else None,
        "implementation_points": marks.implementation if marks else None,
        "implementation_score": marks.implementation_score if marks else None,
        "required_missed": " ".join((marks or Marks()).required_missed),
        "valid_tests": row.valid_tests if row.status in ("graded", "review") else None,
        "dropped_tests": row.tests - row.valid_tests if row.status in ("graded", "review") else None,
        "override": (row.override.reason or "yes") if row.override else "",
        "name": who.name,
        "id": who.student_id or who.canvas_id or who.moodle_id,
        "email": who.email,
        "notes": " ".join(dict.fromkeys(filter(None, notes))),
        "group": row.student.group,
    }


def canvas_csv(rows: list[GradeRow], column: str) -> str:
    """A gradebook for Canvas to import, with the points under the heading `column`.

    A student with no grade has no row, since a blank cell would erase the grade that Canvas has.
    """
    table: list[list[Cell]] = [["Student", "ID", "SIS User ID", "SIS Login ID", "Section", column]]
    for row in (row for row in rows if row.points is not None):
        who = row.student.person
        sis_id = "" if who.student_id == who.canvas_id else who.student_id  # a roster's `id` may be either
        table.append([who.name, who.canvas_id, sis_id, who.login, who.section, row.points])
    return to_csv(table)


def worksheet_of(rows: list[GradeRow]) -> Worksheet:
    """The words of the roster's Moodle worksheet, or else the English ones."""
    return next(filter(None, (row.student.entry.worksheet for row in rows)), Worksheet())


def moodle_csv(rows: list[GradeRow]) -> str:
    """A grading worksheet for Moodle to import, in the language of the one that was given as the roster."""
    words = worksheet_of(rows)
    table: list[list[Cell]] = [[words.identifier, words.name, words.email, words.grade, words.modified]]
    for row in rows:
        who = row.student.person
        identifier = f"{words.participant}{who.moodle_id}" if who.moodle_id else ""
        table.append([identifier, who.name, who.email, row.points, row.student.entry.grade_modified])
    return to_csv(table)
