"""Read the instructor's own decisions, which count on every run and are never rewritten."""

import difflib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from headcheck.grading.people import Student
from headcheck.grading.tables import Sheet
from headcheck.support.errors import UsageError
from headcheck.support.names import listed, same_key

TEMPLATE = "submission,points,adjust,passed,reason\n"

_COLUMNS = {
    "submission": ["submission", "student", "name", "email", "id"],
    "points": ["points", "grade"],
    "adjust": ["adjust", "adjustment"],
    "passed": ["passed"],
    "reason": ["reason", "note", "comment"],
}


@dataclass(frozen=True, slots=True)
class Override:
    """The instructor's decision on one student."""

    points: float | None = None  # replaces the points earned
    adjust: float | None = None  # is added to them
    passed: bool | None = None
    reason: str = ""


class Directory:
    """Finds a student by the name in grades.csv, or by a name, id, login or email that only one has."""

    def __init__(self, students: list[Student]) -> None:
        self._exact = {same_key(student.name): student for student in students}
        self._others: dict[str, list[Student]] = defaultdict(list)
        self._groups: dict[str, list[Student]] = defaultdict(list)
        for student in students:
            if student.group:
                self._groups[same_key(student.group)].append(student)
            who = student.person
            handed_in_as = student.submission.person.name if student.submission else ""
            handles = (
                who.name,
                handed_in_as,
                who.canvas_id,
                who.moodle_id,
                who.student_id,
                who.login,
                who.email,
            )
            for key in set(map(same_key, handles)) - {""}:
                self._others[key].append(student)

    def members(self, name: str) -> list[Student]:
        """Those who share the submission of this name. Nobody, if it is a student's own name."""
        key = same_key(name)
        return [] if key in self._exact else self._groups.get(key, [])

    def find(self, name: str, where: str) -> Student:
        """The one student whom `name` means. `where` starts the message if there is none."""
        key = same_key(name)
        found = [self._exact[key]] if key in self._exact else self._others.get(key, [])
        if len(found) == 1:
            return found[0]
        if found:
            raise UsageError(
                f"{where}: {name!r} could be {listed([s.name for s in found])}; use one of those"
            )
        close = difflib.get_close_matches(key, self._exact, n=1)
        advice = f"; did you mean {self._exact[close[0]].name!r}?" if close else ""
        raise UsageError(f"{where}: nobody in the class or on the roster is called {name!r}{advice}")


def read_overrides(path: Path, students: list[Student]) -> tuple[dict[str, Override], list[str]]:
    """The overrides by student's name, and notes. One that cannot be applied is an error, never dropped.

    One for a group's submission counts for each member who has none of their own.
    """
    sheet, directory = Sheet(path), Directory(students)
    own: dict[str, Override] = {}
    shared: dict[str, Override] = {}
    if not sheet.text.strip():
        return {}, []
    for line in sheet.lines(_COLUMNS, ["submission"]):
        override = Override(line.number("points"), line.number("adjust"), line.flag("passed"), line["reason"])
        members = directory.members(line["submission"])
        names = [student.name for student in members or [directory.find(line["submission"], line.where)]]
        name, overrides = (members[0].group, shared) if members else (names[0], own)
        if names[0] in overrides:
            raise UsageError(f"{line.where}: a second override for {name}; keep one")
        if override.points is not None and override.points < 0:
            raise line.error("points", "it cannot be negative; to take points off, use the adjust column")
        if override.points is not None and override.adjust is not None:
            raise UsageError(f"{line.where}: give points or adjust for {name}, not both")
        if override == Override(reason=override.reason):
            unread = f" ({listed(sheet.unread)} is not read)" if sheet.unread else ""
            raise UsageError(
                f"{line.where}: nothing to change for {name}{unread}; fill in points, adjust or passed"
            )
        overrides.update(dict.fromkeys(names, override))
    if not sheet.unread:
        return shared | own, []
    unread = f"{path.name}: these columns are not read, and change no grade: {listed(sheet.unread)}."
    return shared | own, [f"{unread} The columns are {', '.join(_COLUMNS)}."]
