"""Work out the points that a check report earns."""

from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

from headcheck.course.points import Points

Document = dict[str, Any]

CAUGHT = ("killed", "timeout")


@dataclass(frozen=True, slots=True)
class Marks:
    """What a submission earned, before any override."""

    score: float = 0.0  # the tests' mutation score
    implementation_score: float | None = None  # None where no implementation was handed in
    passed: bool = False
    tests: float = 0.0
    implementation: float = 0.0
    capped: bool = False  # whether the cap took points off
    required_missed: tuple[str, ...] = ()

    @property
    def points(self) -> float:
        """The sum of both parts."""
        return rounded(self.tests + self.implementation)


def rounded(points: float) -> float:
    """Round to hundredths, with halves going to the student."""
    return float(Decimal(f"{points:.9f}").quantize(Decimal("0.01"), ROUND_HALF_UP))


def maximum(weights: Points) -> float:
    """The most that can be earned."""
    return rounded(weights.tests + weights.implementation)


def graded_mutants(check: Document) -> list[Document]:
    """The mutants that count towards the score."""
    return [m for m in check["mutate"]["mutants"] if m["graded"] and m["status"] != "equivalent"]


def mark(check: Document, weights: Points) -> Marks:
    """The marks for a check report."""
    score, verify = check["mutate"]["score"], check["verify"]
    missed = tuple(m["id"] for m in graded_mutants(check) if m["required"] and m["status"] not in CAUGHT)
    share = min(score, weights.cap) if missed else score
    return Marks(
        score=score,
        implementation_score=verify["score"] if verify else None,
        passed=check["passed"],
        tests=rounded(weights.tests * share),
        implementation=rounded(weights.implementation * verify["score"]) if verify else 0.0,
        capped=share < score,
        required_missed=missed,
    )
