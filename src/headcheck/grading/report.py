"""The reports that `headcheck.api.grade` returns: of a class, and of one grade made again."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from headcheck.grading.rows import GradeRow
from headcheck.support.files import read_text
from headcheck.support.names import listed
from headcheck.support.reporting import Report
from headcheck.support.reporting.blocks import Block, Case, Code, Gap, Paragraph, Table


def student_fields(row: GradeRow) -> dict[str, Any]:
    """A student's entry in the class's report."""
    marks = row.marks if row.status != "missing" else None
    return {
        "submission": row.student.name,
        "status": row.status,
        "points": row.points,
        "passed": row.passed,
        "score": marks and marks.score,
        "tests": row.tests,
        "test_points": marks and marks.tests,
        "implementation_points": marks and marks.implementation,
        "late": row.student.late,
        "overridden": row.override is not None,
        "problem": row.problem or None,
        "notes": list(row.notes),
    }


def student_cells(student: dict[str, Any]) -> tuple[str, str, str]:
    """A student's name, their points, and the rest in a few words."""
    points = "no grade" if student["points"] is None else f"{student['points']:g} points"
    facts = [] if student["status"] == "graded" else [student["status"]]
    if student["status"] == "graded" and student["tests"]:
        facts.append(f"score {student['score']:.2f}")
    tags = {"passed": "passed", "late": "late", "overridden": "override"}
    facts += [tag for key, tag in tags.items() if student[key]]
    return student["submission"], points, ", ".join(facts)


class ClassReport(Report):
    """A graded class. It has `passed` if everyone has a grade, whether or not they passed themselves."""

    def title(self) -> str:
        return f"{self['assignment']}: the class"

    def errors(self) -> list[str]:
        """Why headcheck itself left some grades blank, if it did."""
        failed = [s["submission"] for s in self["students"] if s["status"] == "error" and s["points"] is None]
        if not failed:
            return []
        return [f"headcheck failed on {listed(failed)}, left blank. The same command retries only those."]

    def summary(self) -> list[str]:
        """The lines that follow the students': the counts, what to look at, and where the files are."""
        students = self["students"]
        counts = Counter(student["status"] for student in students)
        said = [f"{counts['graded']} graded", f"{sum(s['passed'] is True for s in students)} passed"]
        others = {"review": "to review", "missing": "missing", "refused": "refused"}
        said += [f"{counts[status]} {words}" for status, words in others.items() if counts[status]]
        lines = [f"{', '.join(said)}."]
        if self["reused"]:
            lines.append(f"{self['reused']} kept from an earlier run.")
        lines += [
            f"{each['count']} graded again, for a change in: {', '.join(each['inputs'])}."
            for each in self["regraded"]
        ]
        lines += [f"Look at: {s['submission']}: {s['problem']}" for s in students if s["problem"]]
        lines += [f"Look at: {note}" for note in self["notes"]]
        return [
            *lines,
            f"In {self['out']}: index.html, grades.csv, canvas.csv, moodle.csv, feedback/ and reports/",
        ]

    def blocks(self) -> Iterator[Block]:
        yield Table(("submission", "grade", ""), list(map(student_cells, self["students"])))
        yield Gap()
        yield from map(Paragraph, self.summary())

    def cases(self) -> Iterator[Case]:
        for student in self["students"]:
            status: Literal["passed", "failure", "error"] = "passed" if student["passed"] else "failure"
            name, points, facts = student_cells(student)
            message = student["problem"] or f"{points}: {facts}"
            yield Case(self["assignment"], name, "error" if student["points"] is None else status, message)

    def render(self, format: str) -> str:
        """As `Report.render`. The HTML is the instructor's page, as it stands in the output folder."""
        return (
            read_text(Path(self["out"], "index.html"), 2**30) if format == "html" else super().render(format)
        )


class ReplayReport(Report):
    """One grade made again. It has `passed` if it could be run, and no verdict differs from the record's."""

    def title(self) -> str:
        return f"{self['assignment']}: a replay of {self['submission']}"

    def summary(self) -> list[str]:
        """The feedback, and how the replay compares with the record."""
        lines = [
            self["feedback"],
            f"Replayed with seed {self['seed']}, into {self['file']}. No grade was changed.",
        ]
        if self["recorded_at"] is None:
            return [
                *lines,
                "There is no recorded grade to compare it with." if self else "Nothing could be run.",
            ]
        lines += [f"Not as recorded: {line}." for line in self["changed_conditions"]]
        comparison = "DIFFER from" if self["changed_verdicts"] else "are the same as"
        lines.append(f"The verdicts {comparison} those of {self['recorded_at']}.")
        lines += [f"  {line}" for line in self["changed_verdicts"]]
        if self["recorded_points"] != self["points"]:
            was, now = (
                "blank" if self[key] is None else f"{self[key]:g}" for key in ("recorded_points", "points")
            )
            lines.append(f"The points were {was}, and would now be {now}.")
        return lines

    def blocks(self) -> Iterator[Block]:
        feedback, *rest = self.summary()
        yield from (Code(feedback), Gap())
        yield from map(Paragraph, rest)
