"""Who is in a class: as a download names them, as a roster lists them, and the two matched."""

import re
from dataclasses import dataclass
from datetime import datetime

from headcheck.grading.tree import Folder

_GROUP_WORD = re.compile(r"(?i)team|group|grupp|grupo|groep|[ée]quip|squad|групп|команд|小组|グループ")


@dataclass(frozen=True, slots=True)
class Person:
    """What a platform or a roster says of a student. Any of it may be empty."""

    name: str = ""
    canvas_id: str = ""
    moodle_id: str = ""
    student_id: str = ""
    login: str = ""
    email: str = ""
    section: str = ""

    @property
    def tag(self) -> str:
        """An id that tells two people of one name apart."""
        return self.canvas_id or self.moodle_id or self.student_id or self.login or self.email


@dataclass(frozen=True, slots=True)
class Submission:
    """One student's or one group's files, not yet opened."""

    name: str  # unique in its class
    person: Person
    folder: Folder
    late: bool = False  # as the platform marked it
    submitted: datetime | None = None


@dataclass(frozen=True, slots=True)
class Worksheet:
    """The words of a Moodle grading worksheet. Moodle imports only those of the language that it wrote."""

    identifier: str = "Identifier"
    name: str = "Full name"
    email: str = "Email address"
    grade: str = "Grade"
    modified: str = "Last modified (grade)"
    participant: str = "Participant "  # stands before each number
    maximum: float | None = None


@dataclass(frozen=True, slots=True)
class Enrolled:
    """One row of a roster."""

    person: Person
    submission: str = ""  # the name of their work in the download, if the instructor gave it
    late: bool | None = None
    submitted: datetime | None = None
    due: datetime | None = None
    grade_modified: str = ""  # Moodle's own text, which its import wants back
    group: str = ""
    named: bool = True  # false where an id stands in for the name
    worksheet: Worksheet | None = None


@dataclass(frozen=True, slots=True)
class Student:
    """One row of the gradebook: a submission, a roster entry, or the two matched."""

    name: str
    person: Person
    submission: Submission | None
    entry: Enrolled  # a blank one if they are on no roster
    late: bool = False
    enrolled: bool | None = None  # None where there is no roster
    group: str = ""  # the name of the submission that they share with others
    unaccounted: bool = False  # no work is under their name, but some other work may be theirs


def is_group_name(name: str) -> bool:
    """Whether a name has a word for a team in it. Most groups' names do, but not all."""
    return bool(_GROUP_WORD.search(name))
