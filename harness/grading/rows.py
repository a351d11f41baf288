"""What is kept in memory of each student: one small row, from which every class-wide file is made."""

import sys
from dataclasses import dataclass, field
from typing import Literal

from headcheck.grading.overrides import Override
from headcheck.grading.points import CAUGHT, Marks, Report, graded_mutants, rounded
from headcheck.grading.roster import Student
from headcheck.support.names import printable

Status = Literal["graded", "missing", "refused", "error"]


@dataclass(frozen=True, slots=True)
class Row:
    student: Student
    status: Status
    marks: Marks | None  # None is no grade, which is never written as a zero
    override: Override | None = None
    notes: tuple[str, ...] = ()
    problem: str = ""  # why the instructor should look
    caught: dict[str, bool] = field(default_factory=dict)  # by mutant; empty where no test counted
    broken: tuple[str, ...] = ()  # the properties that their implementation fails
    void: str = ""  # why none of their tests counts
    tests: int = 0
    valid_tests: int = 0

    @property
    def points(self) -> float | None:
        override = self.override or Override()
        if override.points is not None:
            return override.points
        return max(0.0, rounded(self.marks.points + (override.adjust or 0))) if self.marks else None

    @property
    def passed(self) -> bool | None:
        if self.override and self.override.passed is not None:
            return self.override.passed
        return self.marks.passed if self.marks else None


def row_of(student: Student, record: Report, override: Override | None, marks: Marks | None) -> Row:
    check, notes = record["check"], tuple(record["notes"])
    if check is None:
        return Row(student, record["status"], None, override, notes, record["error"])
    tests, void = check["mutate"]["tests"], check["mutate"].get("problem")
    valid = sum(test["valid"] for test in tests)
    properties = check["verify"]["properties"] if check["verify"] else []
    return Row(
        student,
        "graded",
        marks,
        override,
        notes,
        problem=notes[0] if record["incomplete"] else "",
        caught={sys.intern(m["id"]): m["status"] in CAUGHT for m in graded_mutants(check)} if valid else {},
        broken=tuple(sys.intern(p["name"]) for p in properties if p["status"] == "failed"),
        void=printable(" ".join((void or "").split())),
        tests=len(tests),
        valid_tests=valid,
    )
