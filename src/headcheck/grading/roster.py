"""Read the class list, and join it to the submissions."""

import re
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path

from headcheck.grading import moodle
from headcheck.grading.matching import is_under_own_name, match
from headcheck.grading.people import Enrolled, Person, Student, Submission, Worksheet
from headcheck.grading.tables import Sheet, SheetRow
from headcheck.support.errors import UsageError
from headcheck.support.names import fold, listed, same_key
from headcheck.support.notes import note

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
    "group": ["group", "group name", "team", "Gruppe", "groupe", "grupo"],
    "late": ["late"],
    "status": ["status", "statut"],
    "submitted": ["submitted", "submitted at", "submission time", "last modified (submission)"],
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
_UNMATCHED = (
    "Not matched to the roster: {}. One may belong to a student shown as missing, so missing work is left "
    "blank. Name each in the roster's `submission` column."
)
_PERHAPS_GROUPS = (
    "Not under their sender's name, and so perhaps a group's: {}. A student shown as missing may be a "
    "teammate, so missing work is left blank. Give the roster a `group` column."
)
_UNNUMBERED = (
    "Left without an identifier in moodle.csv, as the number may be a group's: {}. Give the assignment's "
    "grading worksheet as --roster."
)
_UNDATED = "No time of submission to compare with the due date: {}."
_LATE = re.compile(r"(?i)\b(late|zu spät|en retard)\b")  # in the status of a Moodle worksheet


def _students_of_canvas(lines: list[SheetRow]) -> list[SheetRow] | None:
    """A Canvas gradebook's rows without those about its columns and its test student. None for others."""
    names = [fold(line["student"] or line["last"] + line["first"]) for line in lines]
    columns = lines[0].cells.keys() if lines else set()
    if "id" not in columns or not ({"student", "section"} <= columns or "pointspossible" in names):
        return None
    start = next((index for index, line in enumerate(lines) if line["id"] or line["section"]), 0)
    others = ("pointspossible", "studenttest")
    return [line for line, name in zip(lines[start:], names[start:], strict=True) if name not in others]


def read_roster(path: Path, date_order: str | None = None) -> list[Enrolled]:
    """The students in a Canvas gradebook, a Moodle grading worksheet, or a CSV of the instructor's own."""
    sheet, columns, worksheet = Sheet(path, date_order), dict(_COLUMNS), None
    if found := moodle.worksheet_columns(*sheet.as_it_stands()):
        worksheet, headings = found
        columns |= {column: [*columns[column], heading] for column, heading in headings.items()}
        del columns["id"]  # in German, the heading of the identifier
    lines = sheet.lines(columns, _KEYS)
    canvas = _students_of_canvas(lines)
    roster: dict[tuple[Person, str], Enrolled] = {}
    if canvas is not None:
        lines = canvas
    elif sheet.unread and worksheet is None:  # a platform's export always has other columns
        note(f"{path}: these columns are not read: {listed(sheet.unread, 20)}")
    for line in lines:
        if fold(line["student"]) in ("pointspossible", "studenttest") or not any(line[key] for key in _KEYS):
            continue
        entry = _enrolled(line, canvas is not None, worksheet)
        if roster.setdefault((entry.person, entry.submission), entry) is not entry:
            raise UsageError(
                f"{line.where}: {entry.person.name} is listed twice; remove one, or give each an id"
            )
    if not roster:
        raise UsageError(f"{path}: no students under the header")
    return list(roster.values())


def _id(line: SheetRow, column: str) -> str:
    if re.fullmatch(r"\d[.,]\d+E\+\d+", line[column], re.IGNORECASE):
        raise line.error(column, "a spreadsheet has rounded it; save the column as text")
    return re.sub(r"^(\d+)\.0+$", r"\1", line[column])


def _enrolled(line: SheetRow, from_canvas: bool, worksheet: Worksheet | None) -> Enrolled:
    number, identifier = _id(line, "id"), line["identifier"]
    canvas_id = number if from_canvas else _id(line, "canvas id")
    participant = re.fullmatch(r"\D+ ?(\d+)", identifier) if worksheet or " " in identifier else None
    student_id = _id(line, "student id") or (number if number != canvas_id else "")
    student_id = student_id or ("" if participant else identifier)
    name = line["name"] or line["student"] or f"{line['first']} {line['last']}".strip()
    handle = line["submission"] or line["login"] or line["email"] or student_id or canvas_id or identifier
    moodle_id = participant[1] if participant else ""
    person = Person(
        name or handle, canvas_id, moodle_id, student_id, line["login"], line["email"], line["section"]
    )
    late = line.flag("late")
    if late is None and participant and _LATE.search(line["status"]):
        late = True
    elif late is None and participant and "extension" in line["status"].lower():
        late = False  # the worksheet's due date leaves an extension out
    # Moodle's own dates are in the user's language and calendar, and its status already says who was late.
    due, submitted = (
        line.moment(column, day_ends=column == "due", or_skip=bool(participant))
        for column in ("due", "submitted")
    )
    modified = line["modified"].strip("-")
    return Enrolled(
        person, line["submission"], late, submitted, due, modified, line["group"], bool(name), worksheet
    )


def _lateness(submission: Submission, entry: Enrolled, due: datetime | None) -> bool | None:
    """Whether the work was late. None if there is a deadline, but no time to compare it with."""
    deadline, submitted = entry.due or due, entry.submitted or submission.submitted
    if entry.late is not None:
        return entry.late
    if deadline and submitted:
        return submitted > deadline
    return None if deadline else submission.late


def _free_name(name: str, who: Person, taken: set[str]) -> str:
    while same_key(name) in taken:
        name += f"_{who.tag or 'roster'}"
    taken.add(same_key(name))
    return name


def enrol(
    submissions: list[Submission], roster: list[Enrolled] | None, due: datetime | None = None
) -> tuple[list[Student], list[str]]:
    """Everyone who handed in or should have, sorted by name; and notes for the instructor.

    Each known member of a group gets a row of their own, with the group's work.
    """
    entries = roster or []
    owners, whole = match(submissions, entries)
    strangers = [each for each in submissions if each.name not in owners]
    unnumbered = {each.name for each in strangers if each.person.moodle_id}  # it may be a group's number
    shared = {name for name in whole if name in owners and not entries[owners[name][0]].submission}
    shared |= {name for name, found in owners.items() if len(found) > 1}
    taken = {same_key(each.name) for each in submissions if each.name not in shared}
    students, undated, partly_known = [], [], []
    for submission in submissions:
        for entry in [entries[index] for index in owners.get(submission.name, ())] or [Enrolled(Person())]:
            name, group, person = submission.name, "", submission.person
            if name in shared:
                name, group, person = _free_name(entry.person.name, entry.person, taken), name, Person()
            elif name in unnumbered:
                person = replace(person, moodle_id="")
            elif person.canvas_id and name in owners and name not in whole:
                partly_known += [] if is_under_own_name(submission, entry) else [name]
            person = replace(person, **{key: value for key, value in asdict(entry.person).items() if value})
            late = _lateness(submission, entry, due)
            undated += [name] if late is None else []
            enrolled = None if roster is None else submission.name in owners
            late = submission.late if late is None else late
            students.append(Student(name, person, submission, entry, late, enrolled, group))
    present = {index for found in owners.values() for index in found}
    absent = [entry for index, entry in enumerate(entries) if index not in present]
    for entry in absent:
        name = _free_name(entry.submission or entry.person.name, entry.person, taken)
        unaccounted = bool(strangers or partly_known)
        students.append(Student(name, entry.person, None, entry, enrolled=True, unaccounted=unaccounted))
    lists = {
        _UNMATCHED: [each.name for each in strangers if roster is not None],
        _PERHAPS_GROUPS: partly_known if absent else [],
        _UNNUMBERED: sorted(unnumbered),
        _UNDATED: undated,
    }
    notes = [text.format(listed(names, 20)) for text, names in lists.items() if names]
    return sorted(students, key=lambda student: same_key(student.name)), notes
