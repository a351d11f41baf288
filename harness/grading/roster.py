"""The class list, and which submission is whose."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path

from headcheck.grading.intake import Person, Submission
from headcheck.grading.tables import Line, read_table
from headcheck.support.errors import UsageError
from headcheck.support.names import fold, listed, same_key

_COLUMNS = {
    "name": ["name", "full name", "student name"],
    "student": ["student"],
    "first": ["first name", "given name"],
    "last": ["last name", "surname", "family name"],
    "submission": ["submission", "folder"],
    "id": ["id"],
    "canvas id": ["canvas id", "canvas user id"],
    "identifier": ["identifier"],
    "student id": ["student id", "sis user id", "sid", "id number", "student number"],
    "login": ["login", "sis login id", "login id", "username", "netid", "user id"],
    "email": ["email", "email address"],
    "section": ["section"],
    "late": ["late"],
    "status": ["status"],
    "submitted": ["submitted", "submitted at", "submission time"],
    "due": ["due", "due date", "deadline"],
    "modified": ["last modified (grade)"],
}
_KEYS = [
    "name",
    "student",
    "last",
    "submission",
    "id",
    "canvas id",
    "identifier",
    "student id",
    "login",
    "email",
]


@dataclass(frozen=True, slots=True)
class Enrolled:
    person: Person
    submission: str = ""
    late: bool | None = None
    submitted: datetime | None = None
    due: datetime | None = None
    grade_modified: str = ""  # Moodle's own text, which its import wants back


@dataclass(frozen=True, slots=True)
class Student:
    """One row of the gradebook: a submission, a roster entry, or the two matched."""

    name: str
    person: Person
    submission: Submission | None
    late: bool = False
    enrolled: bool | None = None  # None where there is no roster
    grade_modified: str = ""


def read_roster(path: Path) -> list[Enrolled]:
    roster: dict[tuple[Person, str], Enrolled] = {}
    for line in read_table(path, _COLUMNS, _KEYS):
        if fold(line["student"]) in ("pointspossible", "studenttest") or not any(line[key] for key in _KEYS):
            continue  # Canvas's rows about the columns, and its Test Student
        entry = _enrolled(line)
        if roster.setdefault((entry.person, entry.submission), entry) is not entry:
            raise UsageError(
                f"{line.where}: {entry.person.name} is listed twice; remove one, or give each an id"
            )
    if not roster:
        raise UsageError(f"{path}: no students under the header")
    return list(roster.values())


def _enrolled(line: Line) -> Enrolled:
    for column in ("id", "canvas id", "student id"):
        if re.fullmatch(r"\d[.,]\d+E\+\d+", line[column], re.IGNORECASE):
            raise line.error(column, "a spreadsheet has rounded it; save the column as text")
    number, canvas_id, student_id = (
        re.sub(r"^(\d+)\.0+$", r"\1", line[c]) for c in ("id", "canvas id", "student id")
    )
    if {"student", "id", "section"} <= line.cells.keys():  # Canvas's gradebook
        canvas_id = number
    participant = re.fullmatch(r"\D+ ?(\d+)", line["identifier"]) if " " in line["identifier"] else None
    student_id = (
        student_id or (number if number != canvas_id else "") or ("" if participant else line["identifier"])
    )
    name = line["name"] or line["student"] or f"{line['first']} {line['last']}".strip()
    person = Person(
        name=name
        or line["submission"]
        or line["login"]
        or line["email"]
        or student_id
        or canvas_id
        or line["identifier"],
        canvas_id=canvas_id,
        moodle_id=participant[1] if participant else "",
        student_id=student_id,
        login=line["login"],
        email=line["email"],
        section=line["section"],
    )
    late = line.flag("late")
    if late is None and re.search(r"(?i)\blate\b", line["status"]):
        late = True
    due = line.moment("due", day_ends=True)
    return Enrolled(
        person, line["submission"], late, line.moment("submitted"), due, line["modified"].strip("-")
    )


def _spellings(name: str) -> set[str]:
    """The name run together as Canvas writes it, from each of its words on, accented letters kept or not."""
    words = re.split(r"[\s,_]+", name.strip())
    orders = [" ".join(words[start:] + words[:start]) for start in range(len(words))]
    return {fold(order) for order in orders} | {
        fold(order.encode("ascii", "ignore").decode()) for order in orders if fold(order).isascii()
    }


def _handles(person: Person) -> set[str]:
    ids = (person.login, person.email, person.email.partition("@")[0], person.student_id, person.canvas_id)
    return set(map(same_key, ids))


def _tagged(person: Person) -> set[str]:
    ids = {
        "canvas": person.canvas_id,
        "moodle": person.moodle_id,
        "id": person.student_id,
        "email": person.email,
    }
    return {f"{kind} {same_key(value).lstrip('0')}" for kind, value in ids.items() if value}


# The ways to match, surest first: what a submission and a roster entry must have in common.
_RULES: list[tuple[Callable[[Submission], set[str]], Callable[[Enrolled], set[str]]]] = [
    (lambda s: {same_key(s.name)}, lambda e: {same_key(e.submission)}),
    (lambda s: _tagged(s.person), lambda e: _tagged(e.person)),
    (lambda s: {same_key(s.name)}, lambda e: _handles(e.person)),
    (
        lambda s: {f"{fold(s.person.name)} {s.person.canvas_id or s.person.moodle_id}"},
        lambda e: {
            f"{name} {e.person.student_id}" for name in _spellings(e.person.name) if e.person.student_id
        },
    ),
    (lambda s: {same_key(s.person.name)}, lambda e: {same_key(e.person.name)}),
    (lambda s: {fold(s.person.name)}, lambda e: _spellings(e.person.name)),
    (lambda s: {s.person.canvas_id}, lambda e: {e.person.student_id}),
]


def _contradict(one: Person, other: Person) -> bool:
    """Whether their ids prove two people of one name to be different people."""
    pairs = (
        (one.canvas_id, other.canvas_id),
        (one.moodle_id, other.moodle_id),
        (one.student_id, other.student_id),
    )
    return any(a and b and a != b for a, b in pairs) and not _tagged(one) & _tagged(other)


def _match(submissions: list[Submission], roster: list[Enrolled]) -> dict[str, int]:
    """The roster index for each submission's name. A pair is made only where neither has a rival."""
    matched: dict[str, int] = {}
    for number, (of_submission, of_entry) in enumerate(_RULES):
        taken = set(matched.values())
        entries: dict[str, set[int]] = defaultdict(set)
        for index, entry in enumerate(roster):
            if index not in taken:
                for key in of_entry(entry) - {""}:
                    entries[key].add(index)
        candidates = {
            submission.name: {
                index
                for key in of_submission(submission)
                for index in entries.get(key, ())
                if number == 0 or not _contradict(submission.person, roster[index].person)
            }
            for submission in submissions
            if submission.name not in matched
        }
        claims = Counter(index for found in candidates.values() for index in found)
        for name, found in candidates.items():
            if len(found) == 1 and claims[min(found)] == 1:
                matched[name] = min(found)
    return matched


def enrol(
    submissions: list[Submission], roster: list[Enrolled] | None, due: datetime | None = None
) -> tuple[list[Student], list[str]]:
    """Everyone who handed in or should have, sorted by name; and notes for the instructor."""
    matched = _match(submissions, roster or [])
    students, undated = [], []
    for submission in submissions:
        known = roster[matched[submission.name]] if roster and submission.name in matched else None
        entry = known or Enrolled(Person())
        person = replace(submission.person, **{k: v for k, v in asdict(entry.person).items() if v})
        deadline, submitted = entry.due or due, entry.submitted or submission.submitted
        if entry.late is not None:
            late = entry.late
        elif deadline and submitted:
            late = submitted > deadline
        else:
            late = submission.late
            undated += [submission.name] if deadline else []
        enrolled = None if roster is None else known is not None
        students.append(Student(submission.name, person, submission, late, enrolled, entry.grade_modified))
    taken = {same_key(student.name) for student in students}
    present = set(matched.values())
    for index, entry in enumerate(roster or []):
        if index not in present:
            who = entry.person
            name = entry.submission or who.name
            while same_key(name) in taken:
                name += f"_{who.tag or 'roster'}"
            taken.add(same_key(name))
            students.append(Student(name, who, None, enrolled=True, grade_modified=entry.grade_modified))
    notes = []
    if strangers := [student.name for student in students if student.enrolled is False]:
        notes.append(
            f"Not matched to the roster: {listed(strangers, 20)}. One may belong to a student shown as "
            "missing, so missing work is left blank. Name each in the roster's `submission` column."
        )
    if undated:
        notes.append(f"No time of submission to compare with the due date: {listed(undated)}.")
    return sorted(students, key=lambda student: same_key(student.name)), notes
