"""Containment changes no honest verdict."""

import shutil
from pathlib import Path

import pytest

from headcheck import sandbox
from headcheck.course.assignment import load_assignment
from headcheck.course.check import check_folder
from headcheck.course.documents import check_report
from headcheck.course.options import Options
from headcheck.engine.local import LocalExecutor

ROOT = Path(__file__).parents[2]


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "tests"),
    [(ROOT / "examples/intervals", "examples/intervals/test_model.py"), ("heads", "bench/class_suite.py")],
    ids=["intervals", "heads"],
)
def test_the_report_is_the_same_contained_or_not(tmp_path, name, tests):
    if not all(each.on for each in sandbox.available()):
        pytest.skip("needs every protection")
    assignment = load_assignment(name)
    (tmp_path / f"{assignment.module}.py").write_text(assignment.reference, "utf-8")
    shutil.copy(ROOT / tests, tmp_path / "test_mine.py")
    with LocalExecutor(1) as executor:
        contained, free = (
            check_report(check_folder(tmp_path, assignment, executor, Options(policy=policy)))
            for policy in (sandbox.Policy(hidden=(str(tmp_path),)), None)
        )
    assert contained["passed"] and contained == free
