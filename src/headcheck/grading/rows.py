"""Keep one small row for each student, from which every file about the whole class is made."""

import sys
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from headcheck.course.marks import CAUGHT, Document, Marks, graded_mutants, rounded
from headcheck.course.points import function_of
from headcheck.grading.overrides import Override
from headcheck.grading.people import Student
from headcheck.support.names import printable

GradeStatus = Literal["graded", "review", "missing", "refused", "error"]


@dataclass(frozen=True, slots=True)
class GradeRow:
    """One student's result."""

    student: Student
    status: GradeStatus
    marks: Marks | None  # what was measured, which under review is not yet a grade
    override: Override | None = None
    notes: tuple[str, ...] = ()
    problem: str = ""  # why the instructor should look
    caught: dict[str, bool] = field(default_factory=dict)  # by mutant; empty where no test counted
    broken: tuple[str, ...] = ()  # the properties that ran on their implementation, and failed
    stopped: tuple[str, ...] = ()  # those that could not run, since an import failed
    void: str = ""  # why none of their tests counts
    tests: int = 0
    valid_tests: int = 0
    unchecked: str = ""  # why some or all of the properties could not import their implementation
    absent: tuple[str, ...] = ()  # the parts that earn points and were not handed in
    digest: str | None = None  # of their files
    parts: dict[str, float] = field(default_factory=dict)  # the share of each part's properties that hold
    faults: tuple[str, ...] = ()  # the mutants that fail as their implementation does
    copies: tuple[str, ...] = ()  # their files with copies of properties that were not handed out
    unfinished: bool = False  # a property ran out of time, or took its process down
    untouched: bool = False  # they handed in the stubs

    @property
    def _earned(self) -> Marks | None:
        return None if self.status == "review" else self.marks

    @property
    def points(self) -> float | None:
        """The grade, after any override. None is no grade, which is never written as a zero."""
        override = self.override or Override()
        if override.points is not None:
            return override.points
        return max(0.0, rounded(self._earned.points + (override.adjust or 0))) if self._earned else None

    @property
    def passed(self) -> bool | None:
        """Whether they passed, after any override. None where that is not decided."""
        if self.override and self.override.passed is not None:
            return self.override.passed
        return self._earned.passed if self._earned else None


def withheld(record: Document) -> list[str]:
    """The causes for which a checked submission gets no grade until the instructor has looked."""
    obstacles = record["check"].get("obstacles", [])
    causes = [obstacle["cause"] for obstacle in obstacles if obstacle["blocks_grade"]]
    if record["incomplete"]:  # what could not be unpacked may be the part that seems absent
        causes += [f"{each['cause']} {record['notes'][0]}" for each in obstacles if each["kind"] == "absent"]
        if any(
            found.get("obstacle") == "file"
            for found in (record["check"]["verify"] or {}).get("properties", ())
        ):
            causes.append(f"A property missed a file. {record['notes'][0]}")
    return list(dict.fromkeys(causes))


def notes_on(record: Document) -> tuple[str, ...]:
    """What was done to a submission's files, in unpacking them and in checking them."""
    return tuple(dict.fromkeys([*record["notes"], *(record["check"] or {}).get("notes", ())]))


def _one_line(text: str | None) -> str:
    return printable(" ".join((text or "").split()))


def _is_stopped(found: Document, verify: Document) -> bool:
    return verify.get("problem_kind") == "unimportable" or found.get("failure") == "import"


def _shares(verify: Document) -> dict[str, float]:
    """By the assignment's parts, or else by file of properties, or by property if there is one file."""
    if verify.get("problem") or any(_is_stopped(found, verify) for found in verify["properties"]):
        return {}
    if verify.get("parts"):
        return {part["name"]: part["held"] / (part["counted"] or 1) for part in verify["parts"]}
    by_file = len({found.get("group") for found in verify["properties"]}) > 1
    held = defaultdict(list)
    for found in verify["properties"]:
        name = found["group"] if by_file else function_of(found["name"]).removeprefix("test_")
        held[sys.intern(name)].append(found["status"] == "passed")
    return {name: fmean(results) for name, results in held.items()}


def row_of(student: Student, record: Document, override: Override | None, marks: Marks | None) -> GradeRow:
    """The row for a submission's record."""
    check, notes = record["check"], notes_on(record)
    if check is None:
        return GradeRow(student, record["status"], None, override, notes, record["error"])
    tests, verify = check["mutate"]["tests"], check["verify"] or {"properties": []}
    private = check.get("for_the_instructor", {})
    valid, obstacles = sum(test["valid"] for test in tests), check.get("obstacles", [])
    ran = [] if verify.get("problem") else verify["properties"]
    failed = [found for found in ran if found["status"] == "failed" and not found.get("unwritten")]
    unloaded = [
        each["cause"]
        for each in obstacles
        if (each["part"], each["kind"]) == ("implementation", "not-imported")
    ]
    unchecked = _one_line(verify.get("problem") or " ".join(unloaded))
    doubts = [
        *notes[: record["incomplete"]],
        *(each["cause"] for each in obstacles if each["kind"] != "absent"),
    ]
    return GradeRow(
        student,
        record["status"],
        marks,
        override,
        notes,
        problem=" ".join(withheld(record) or doubts),
        caught={sys.intern(m["id"]): m["status"] in CAUGHT for m in graded_mutants(check)} if valid else {},
        broken=tuple(sys.intern(found["name"]) for found in failed if found.get("failure") != "import"),
        stopped=tuple(found["name"] for found in verify["properties"] if _is_stopped(found, verify)),
        parts=_shares(verify),
        faults=tuple(dict.fromkeys(private.get("faults", ()))),
        copies=tuple(private.get("copies", ())),
        unfinished=any(found.get("failure") == "unfinished" for found in failed),
        untouched=bool(verify.get("untouched")),
        digest=record["inputs"]["files"],
        void=_one_line(check["mutate"].get("problem")),
        tests=len(tests),
        valid_tests=valid,
        unchecked=unchecked,
        absent=tuple(each["part"] for each in obstacles if each["kind"] == "absent"),
    )
