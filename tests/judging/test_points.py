"""From a check report to points."""

import pytest

from headcheck.course.marks import Marks, mark, maximum, rounded
from headcheck.course.points import Points

WEIGHTS = Points(tests=60, implementation=40, cap=0.5)


def report(score, required="killed", implementation=None, passed=False):
    rows = [("s1", required, True, True), ("m1", "survived", True, False), ("x1", "survived", False, True)]
    mutants = [dict(zip(("id", "status", "graded", "required"), row, strict=True)) for row in rows]
    verify = None if implementation is None else {"score": implementation}
    return {"passed": passed, "mutate": {"score": score, "mutants": mutants}, "verify": verify}


@pytest.mark.parametrize(
    ("check", "marks", "points"),
    [
        (report(1, implementation=1, passed=True), Marks(1, 1, True, 60, 40), 100),
        (report(0.75, "timeout"), Marks(0.75, tests=45), 45),
        (report(0.75, "equivalent"), Marks(0.75, tests=45), 45),
        (report(0.75, "survived", 0.5), Marks(0.75, 0.5, False, 30, 20, True, ("s1",)), 50),
        (report(0.25, "uncovered", 1 / 3), Marks(0.25, 1 / 3, False, 15, 13.33, False, ("s1",)), 28.33),
        (report(0), Marks(), 0),
    ],
)
def test_a_missed_required_mutant_caps_the_test_points(check, marks, points):
    assert mark(check, WEIGHTS) == marks and marks.points == points


def test_halves_go_to_the_student():
    assert [rounded(x) for x in (0.125, 2.675, 1.005, 1.00499999)] == [0.13, 2.68, 1.01, 1.0]


def test_the_maximum_is_both_weights():
    assert maximum(Points(0.1, 0.2)) == 0.3
