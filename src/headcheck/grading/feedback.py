"""Write what one student is told. All about mutants comes from a report already cut to the hint level."""

from collections.abc import Sequence

from headcheck.course.marks import CAUGHT, Document, Marks, graded_mutants, maximum, rounded
from headcheck.course.points import Points
from headcheck.course.report import CourseReport
from headcheck.grading.rows import GradeRow


def check_text(check: Document) -> str:
    """The check report for its student, less notes and points. Of a held-out mutant: only if it died."""
    mutants = [
        {**m, "killed_by": None, "status": "killed" if m["status"] in CAUGHT else "survived"}
        if m["held_out"]
        else m
        for m in check["mutate"]["mutants"]
    ]
    return str(
        CourseReport(
            {**check, "notes": [], "points": None, "mutate": {**check["mutate"], "mutants": mutants}}
        )
    )


def _tests_lines(check: Document, marks: Marks, weights: Points) -> list[str]:
    mutants, most = graded_mutants(check), weights.tests
    killed = sum(mutant["status"] in CAUGHT for mutant in mutants)
    if not (mutants and most):
        return []
    lines = [
        f"Tests: {marks.tests:g} of {most:g}.",
        f"  They killed {killed} of the {len(mutants)} graded mutants: "
        f"{most:g} × {killed}/{len(mutants)} = {rounded(most * marks.score):g}.",
    ]
    if marks.capped:
        missed = ", ".join(marks.required_missed)
        lines.append(
            f"  While a required mutant survives ({missed}), "
            f"the most is {most:g} × {weights.cap:g} = {marks.tests:g}."
        )
    return lines


def _implementation_lines(verify: Document | None, marks: Marks, weights: Points) -> list[str]:
    earned, most = marks.implementation, weights.implementation
    heading = f"Implementation: {earned:g} of {most:g}."
    if verify is None or verify.get("problem"):
        return [heading, "  No property could be checked." if verify else "  None was found."]
    held, counted = verify.get("held"), verify.get("counted")
    if parts := [part for part in verify.get("parts", ()) if part["counted"]]:
        shares = [f"{part['weight']:g} × {part['held']:.6g}/{part['counted']}" for part in parts]
        total = sum(part["weight"] for part in verify["parts"])
        sum_ = " + ".join(shares) if total == most else f"{most:g} × ({' + '.join(shares)}) / {total:g}"
        why = f"By the properties that hold in {', '.join(part['name'] for part in parts)}: {sum_}"
    elif counted:
        why = f"It holds {held:g} of the {counted} scored properties: {most:g} × {held:g}/{counted}"
    else:
        why = f"Its score is {verify['score']:.6g}: {most:g} × {verify['score']:.6g}"
    return [heading, f"  {why} = {earned:g}."]


def points_lines(check: Document, marks: Marks, weights: Points) -> list[str]:
    """How the points came about, in sums that can be checked by hand."""
    lines = _tests_lines(check, marks, weights)
    if weights.implementation:
        both = bool(lines)
        lines += _implementation_lines(check["verify"], marks, weights)
        if both:
            lines.append(f"Together: {marks.tests:g} + {marks.implementation:g} = {marks.points:g}.")
    return lines


def notes_lines(notes: Sequence[str]) -> list[str]:
    """The notes on a student's files, under a heading."""
    return ["About your files:", *(f"  {note}" for note in notes)] if notes else []


def _override_line(row: GradeRow) -> str:
    assert row.override
    adjust, reason = row.override.adjust, row.override.reason
    how = "set the grade" if adjust is None else f"changed the points by {adjust:+g}"
    if adjust is not None and row.marks and row.points is not None:
        floor = ", and a grade stops at 0" if row.marks.points + adjust < 0 else ""
        how += f", from {row.marks.points:g} to {row.points:g}{floor}"
    return f"Your instructor {how}{': ' + reason if reason else '.'}"


def feedback(row: GradeRow, check: Document | None, details: str, weights: Points, title: str) -> str:
    """The student's text file. `details` is the rendering of their check report."""
    if row.points is None:
        result = ["Not graded yet."]
    else:
        verdict = {True: " Passed.", False: " Not passed.", None: ""}[row.passed]
        result = [f"{row.points:g} of {maximum(weights):g} points.{verdict}"]
    if check and row.marks:
        if row.status == "review":
            result += [
                f"Part of your work could not be marked, so your instructor decides. {row.problem}",
                "So far:",
            ]
        result += points_lines(check, row.marks, weights)
    elif row.status == "missing":
        result.append("No submission was found under your name.")
    elif row.status == "refused":
        result.append(f"Your submission could not be opened. {row.problem}")
    else:  # our error may quote the assignment's own files, so it is not repeated here
        result.append(
            "The grader failed on this submission. That is no fault of yours, and it is not a zero."
        )
    if row.override:
        result.append(_override_line(row))
    if row.student.group:
        result.append(f"This is the work of {row.student.group}.")
    if row.student.late:
        result.append("Handed in late.")
    parts = [[f"{title}: {row.student.person.name}"], result, notes_lines(row.notes), [details.strip("\n")]]
    return "\n\n".join(filter(None, ("\n".join(part) for part in parts))) + "\n"
