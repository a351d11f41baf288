"""Write one grade in each platform's result format. All text is sent as plain text."""

import json
import math
from dataclasses import dataclass

from headcheck.course.marks import Document, rounded
from headcheck.support.reporting.markup import fenced, printable, without_commands

MAX_TEXT = 40_000  # characters
NOT_A_ZERO = "That is no fault of yours, and it is not a zero. Tell your instructor."


@dataclass(frozen=True)
class Section:
    """The tests or the implementation, with its feedback."""

    name: str
    points: float
    max_points: float
    passed: bool
    text: str


@dataclass(frozen=True)
class Grade:
    """A submission's grade. With no parts there is no grade, and `summary` says why."""

    summary: str
    parts: tuple[Section, ...] = ()
    passed: bool = False
    seconds: float = 0.0
    protections: tuple[str, ...] = ()

    @property
    def points(self) -> float:
        """What the parts earned together."""
        return rounded(sum(part.points for part in self.parts))

    @property
    def max_points(self) -> float:
        """What the parts could earn together."""
        return rounded(sum(part.max_points for part in self.parts))

    @property
    def text(self) -> str:
        """All of the feedback."""
        return _cut("\n\n".join([self.summary, *(part.text for part in self.parts)]))


def failure(what: str) -> Grade:
    """The result where the fault is ours or the platform's."""
    return Grade(f"Not graded: {what}. {NOT_A_ZERO}")


def out_of_time(seconds: int) -> Grade:
    """The result where grading was stopped at the time limit."""
    return Grade(
        f"Not graded: grading did not finish in {seconds} s. This is not a zero. "
        "If your tests are slow, make them quicker and hand in again; if not, tell your instructor."
    )


def _cut(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode().replace("\0", "")
    return text if len(text) <= MAX_TEXT else text[:MAX_TEXT] + "\n[The rest is left out.]"


def gradescope(grade: Grade) -> Document:
    """Gradescope's results.json."""
    tests = [
        {
            "name": part.name,
            "number": str(number),
            "score": part.points,
            "max_score": part.max_points,
            "status": "passed" if part.passed else "failed",
            "output": _cut(part.text),
            "output_format": "text",
            "visibility": "visible",
        }
        for number, part in enumerate(grade.parts, 1)
    ]
    return {
        **({"score": grade.points} if grade.parts else {}),
        "execution_time": round(grade.seconds),
        "output": _cut(grade.summary),
        "output_format": "text",
        "visibility": "visible",
        "stdout_visibility": "hidden",  # our own errors may quote the assignment's files
        "extra_data": {"graded": bool(grade.parts), "passed": grade.passed, "protections": grade.protections},
        "tests": tests,
    }


def classroom50(grade: Grade) -> Document:
    """What the bundle's autograder.py writes for Classroom 50, which takes whole points only."""
    left, tests = math.floor(grade.points + 0.5), []
    for part in grade.parts:  # the total is rounded once, halves up, and the last part takes up the rest
        score = min(
            int(part.max_points), left if part is grade.parts[-1] else math.floor(part.points + 0.5), left
        )
        tests.append(
            {"test-name": part.name, "passed": part.passed, "score": score, "max-score": int(part.max_points)}
        )
        left -= score
    total = math.floor(grade.points + 0.5) - left
    result = {"score": total, "max-score": int(grade.max_points), "tests": tests}
    return {
        "headline": without_commands(printable(_cut(grade.summary).partition("\n")[0])),
        "result": result if grade.parts else None,
        "body": f"### {total} of {grade.max_points:g} points\n\n{fenced(grade.text, 'text')}\n",
    }


def prairielearn(grade: Grade) -> Document:
    """PrairieLearn's results.json."""
    if not grade.parts:
        return {"gradable": False, "message": _cut(grade.summary), "tests": []}
    tests = [
        {
            "name": part.name,
            "description": "Passed" if part.passed else "Not passed",
            "points": part.points,
            "max_points": part.max_points,
            "output": _cut(part.text),
        }
        for part in grade.parts
    ]
    score = grade.points / grade.max_points if grade.max_points else float(grade.passed)
    return {"gradable": True, "score": score, "message": _cut(grade.summary), "tests": tests}


def result_file(platform: str, grade: Grade) -> str:
    """The text of a platform's result file."""
    write = {"gradescope": gradescope, "classroom50": classroom50, "prairielearn": prairielearn}[platform]
    return json.dumps(write(grade), indent=2) + "\n"
