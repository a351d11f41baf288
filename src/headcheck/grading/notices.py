"""Say what the instructor should know about a class as a whole, before importing its grades."""

import csv
import io
from collections import Counter
from contextlib import suppress

from headcheck.course.marks import maximum
from headcheck.course.points import Points
from headcheck.grading.gradebook import moodle_csv, worksheet_of
from headcheck.grading.intake import Shape
from headcheck.grading.people import Worksheet
from headcheck.grading.rows import GradeRow
from headcheck.grading.store import Store
from headcheck.support.names import listed

MOST_NAMED = 20
NEARLY_ALL, FEWEST = 0.8, 3  # the share of the class, and the least number of students
_TICK = "tick the box that allows updating records modified more recently in Moodle"


def _names(rows: list[GradeRow]) -> str:
    return listed([row.student.name for row in rows], MOST_NAMED)


def _zeros(rows: list[GradeRow], weights: Points, module: str) -> list[str]:
    """Each part that earned nothing in a grade that stands, so that no zero is silent."""
    graded = [row for row in rows if row.status == "graded" and not row.override]
    kinds = {
        f"No {module} was handed in": [row for row in graded if "implementation" in row.absent],
        "Only the stubs were handed in": [row for row in graded if row.untouched and weights.implementation],
        f"No property holds for {module}": [
            row
            for row in graded
            if weights.implementation and row.marks and row.marks.implementation_score == 0
            if not (row.untouched or row.unchecked)
        ],
        f"{module} broke the assignment's rules": [
            row for row in graded if row.unchecked and weights.implementation and not row.problem
        ],
        "No tests were handed in": [row for row in graded if "tests" in row.absent],
        "No test counts": [row for row in graded if row.void and weights.tests and "tests" not in row.absent],
    }
    return [f"{kind}, so that part earned 0: {_names(found)}." for kind, found in kinds.items() if found]


def _outlasting(rows: list[GradeRow], store: Store) -> list[str]:
    """Each override that is older than the work that it applies to."""
    now = {row.student.name: (row.digest, repr(row.override) if row.override else "") for row in rows}
    stale = store.older_than_the_work(now)
    return [
        f"The override for {row.student.name} is older than their work, which now earns "
        f"{row.marks.points if row.marks else 0:g}. Remove it, or edit its reason to confirm it."
        for row in rows
        if row.student.name in stale
    ]


def _failed_by_nearly_all(rows: list[GradeRow]) -> list[str]:
    """What nearly everyone fails may be the assignment's fault."""
    tried = [row for row in rows if row.marks and row.marks.implementation_score is not None]
    counts = Counter(name for row in tried for name in {*row.broken, *row.stopped})
    common = sorted(name for name, count in counts.items() if count >= max(FEWEST, NEARLY_ALL * len(tried)))
    if not common:
        return []
    return [
        f"The assignment may be at fault: at least {min(map(counts.__getitem__, common))} of {len(tried)} "
        f"implementations fail {listed(common)}. Check that the contract asks for it, and that the "
        "libraries are installed."
    ]


def _exported(text: str) -> dict[str, list[str]]:
    """The grade and the time of each identifier in a moodle.csv of ours."""
    return {cells[0]: cells[3:] for cells in csv.reader(io.StringIO(text)) if len(cells) == 5 and cells[0]}


def _for_moodle(rows: list[GradeRow], store: Store, most: float) -> list[str]:
    """Moodle skips in silence a row that is older than the grade it has, or is above its maximum."""
    words, notes, before = worksheet_of(rows), [], {}
    with suppress(OSError, ValueError, csv.Error):
        before = _exported((store.folder / "moodle.csv").read_text("utf-8"))
    now = _exported(moodle_csv(rows))
    stale = [
        key
        for key, (grade, time) in before.items()
        if grade and key in now and now[key][0] != grade and now[key][1] == time
    ]
    if stale:
        notes.append(
            f"moodle.csv changes the grade of {listed(stale)}. If the earlier one was imported, Moodle skips "
            f"those rows: give a fresh worksheet as --roster, or {_TICK}."
        )
    if words.modified != Worksheet().modified and any(row.student.entry.grade_modified for row in rows):
        notes.append(
            f"Moodle reads back only English dates. To replace a grade that it already has, {_TICK}."
        )
    if words.maximum is not None and words.maximum != most:
        notes.append(
            f"Moodle's maximum is {words.maximum:g} and the assignment's {most:g}. No grade is rescaled."
        )
    return notes


def class_notes(rows: list[GradeRow], shape: Shape, weights: Points, module: str, store: Store) -> list[str]:
    """The notes. Call this before the class's files are written, as it compares them with the last run's."""
    most, notes = maximum(weights), _zeros(rows, weights, module)
    notes += _failed_by_nearly_all(rows) + _outlasting(rows, store)
    if slow := [row for row in rows if row.unfinished and row.status == "graded" and not row.override]:
        notes.append(f"A property hung or crashed for: {_names(slow)}. If it was only slow, raise --timeout.")
    if copied := [row for row in rows if row.copies]:
        notes.append(
            f"Their tests have copies of properties that were not handed out, and count: {_names(copied)}."
        )
    if gone := store.strangers([row.student.name for row in rows if row.student.submission]):
        notes.append(
            f"Graded here before, but not in this class, and so in no gradebook file: {listed(gone)}."
        )
    if over := [row for row in rows if (row.points or 0) > most]:
        notes.append(f"An override gives more than the {most:g} points of the assignment to {_names(over)}.")
    nameless = [row for row in rows if row.student.submission and not row.student.person.tag]
    if shape == "canvas" and nameless:
        notes.append(
            f"Without a Canvas id, as under anonymous grading, so that canvas.csv cannot carry their grades: "
            f"{_names(nameless)}. Enter them in SpeedGrader, or download again once the names are shown."
        )
    return notes + _for_moodle(rows, store, most)
