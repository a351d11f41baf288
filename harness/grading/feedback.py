"""What one student is told. Everything about mutants comes from a report already cut to the hint level."""

from collections.abc import Sequence

from headcheck.course.assignment import Points
from headcheck.course.view import as_text
from headcheck.grading.points import CAUGHT, Marks, Report, maximum
from headcheck.grading.rows import Row


def check_text(check: Report) -> str:
    """The check report for its student. Of a held-out mutant it says only whether it was killed."""
    mutants = [
        {**m, "killed_by": None, "status": "killed" if m["status"] in CAUGHT else "survived"}
        if m["held_out"]
        else m
        for m in check["mutate"]["mutants"]
    ]
    return as_text({**check, "mutate": {**check["mutate"], "mutants": mutants}})


def points_lines(marks: Marks, weights: Points, module: str) -> list[str]:
    """How the points came about, a line for each part."""
    lines = [f"Tests: {marks.tests:g} of {weights.tests:g}, for a mutation score of {marks.score:.0%}."]
    if marks.capped:
        missed = ", ".join(marks.required_missed)
        lines.append(
            f"  At most {weights.cap:.0%} of these points count while a required mutant survives: {missed}."
        )
    if weights.implementation:
        share = marks.implementation_score
        why = "as none was handed in" if share is None else f"for holding {share:.0%} of the properties"
        lines.append(f"{module}.py: {marks.implementation:g} of {weights.implementation:g}, {why}.")
    return lines


def notes_lines(notes: Sequence[str]) -> list[str]:
    return ["About your files:", *(f"  {note}" for note in notes)] if notes else []


def feedback(row: Row, details: str, weights: Points, title: str, module: str) -> str:
    """The student's text file. `details` is the rendering of their check report."""
    if row.points is None:
        result = ["Not graded yet."]
    else:
        verdict = {True: " Passed.", False: " Not passed.", None: ""}[row.passed]
        result = [f"{row.points:g} of {maximum(weights):g} points.{verdict}"]
    if row.status == "graded" and row.marks:
        result += points_lines(row.marks, weights, module)
    elif row.status == "missing":
        result.append("No submission was found under your name.")
    elif row.status == "refused":
        result.append(f"Your submission could not be opened. {row.problem}")
    else:  # our error may quote the assignment's own files, so it is not repeated here
        result.append(
            "The grader failed on this submission. That is no fault of yours, and it is not a zero."
        )
    if row.override:
        how = (
            "set the grade"
            if row.override.adjust is None
            else f"changed the points by {row.override.adjust:+g}"
        )
        result.append(f"Your instructor {how}{': ' + row.override.reason if row.override.reason else '.'}")
    if row.student.late:
        result.append("Handed in late.")
    parts = [[f"{title}: {row.student.person.name}"], result, notes_lines(row.notes), [details.strip("\n")]]
    return "\n\n".join(filter(None, ("\n".join(part) for part in parts))) + "\n"
