"""Every built-in assignment goes through the same commands."""

import csv
import shutil
from pathlib import Path

import pytest

from headcheck.course.assignment import load_assignment
from headcheck.course.assignment_file import built_in

ROOT = Path(__file__).parents[2]
each = pytest.mark.parametrize("name", built_in())


@each
def test_it_is_complete_and_every_gate_names_it(name):
    assignment = load_assignment(name)
    assert len(assignment.mutants) >= 8 and assignment.decoys
    assert all(mutant.symptom and mutant.hints for mutant in assignment.mutants)
    assert f"headcheck check --assignment {name} " in (ROOT / "tox.ini").read_text()
    assert f'"properties/{name}"' in (ROOT / "pyproject.toml").read_text()


@each
def test_start_lays_it_out(cli, tmp_path, name):
    code, out, _ = cli("start", tmp_path, "--assignment", name)
    assert code == 0 and "headcheck check" in out
    assert "NotImplementedError" in (tmp_path / f"{name}.py").read_text()
    assert f"import {name}" in (tmp_path / f"test_{name}.py").read_text()


@pytest.mark.full
@each
def test_grade_tells_a_solution_from_the_stubs(cli, tmp_path, name):
    for student in ("done", "started"):
        cli("start", tmp_path / "class" / student, "--assignment", name)
    assignment = load_assignment(name)
    shutil.copy(assignment.reference_path, tmp_path / "class/done")
    code, _, err = cli("grade", tmp_path / "class", "--out", tmp_path / "out", "--assignment", name)
    assert code == 0, err
    done, started = csv.DictReader((tmp_path / "out/grades.csv").read_text("utf-8-sig").splitlines())
    assert done["score"] == started["score"]
    assert float(done["points"]) - float(started["points"]) == pytest.approx(assignment.points.implementation)
