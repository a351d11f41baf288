"""The engine, tested as it tests others: on generated projects, with plain pytest as the oracle."""

import tempfile

import pytest
from hypothesis import given, seed, settings

from headcheck.engine.distributed import DaskExecutor

from .habits import HABITS, KNOWN_LIMITS, SLOW_HABITS
from .lab import verdicts
from .projects import SLOW, Piece, Project, histories
from .properties import (
    QUICK,
    agrees_with_pytest,
    cache_changes_nothing,
    division_changes_nothing,
    matches_pytest,
)


@seed(0)
@settings(SLOW, max_examples=3)
@given(histories(most=2))
def test_verdicts_are_pytests_and_a_cached_run_equals_a_fresh_one(lab, history):
    project, edited = history
    agrees_with_pytest(lab, project)
    cache_changes_nothing(lab, edited)


@pytest.mark.parametrize(
    "habit",
    [
        pytest.param(
            habit,
            marks=()
            if habit in ("glob", "variable", "by-value", "seeded-at-import", "import-hook")
            else pytest.mark.full,
        )
        for habit in HABITS | SLOW_HABITS
    ],
)
def test_each_habit_before_and_after_its_test_is_weakened(lab, habit):
    project = Project((Piece(habit),))
    agrees_with_pytest(lab, project)
    matches_pytest(lab, cache_changes_nothing(lab, project.with_piece(0, strong=False)))


def test_a_monorepo_with_its_settings_and_conftest_above_the_project(lab):
    project = Project((Piece("configure-hook"), Piece("deselected", 1, strong=False)), in_monorepo=True)
    assert all(test["valid"] for test in agrees_with_pytest(lab, project)["tests"])
    matches_pytest(lab, cache_changes_nothing(lab, project.with_piece(0, strong=False)))


@pytest.mark.full
@pytest.mark.xfail(strict=True, raises=AssertionError)
@pytest.mark.parametrize("habit", KNOWN_LIMITS)
def test_a_known_limit(lab, habit):
    agrees_with_pytest(lab, Project((Piece(habit, strong=False),)))


def test_a_new_process_reuses_the_kills_after_a_test_is_appended(lab):
    project = Project((Piece("looks-upward"), Piece("plain", 1, tested=False)))
    lab.start(project)
    kills = sum(verdicts(lab.gate(*QUICK)).values())
    lab.cool()
    lab.edit(project.with_piece(1, tested=True))
    report = lab.gate(*QUICK)
    assert report["passed"] and report["reused"] == kills > 0


def test_jobs_and_shards_change_nothing(lab):
    report = agrees_with_pytest(lab, Project((Piece("uuid-in-id", strong=False),)))
    for way in ("jobs", "shards"):
        division_changes_nothing(lab, report, way)


@pytest.mark.full
def test_a_dask_worker_learns_the_allowance_and_keeps_to_it(lab, scheduler):
    lab.start(Project((Piece("writes-outside"), Piece("deletes-outside", 1))))
    report = lab.gate("--no-cache", "--scheduler", scheduler)
    found = {(entry["function"], entry["status"], *entry["refused"]) for entry in report["mutants"]}
    assert found == {("f0", "killed"), ("f1", "survived", f"delete {lab.outside}/precious1")}
    assert (lab.outside / "result0").read_text() == "5" and (lab.outside / "precious1").exists()


def test_a_dask_worker_needs_none_of_the_judges_files(lab, scheduler, monkeypatch):
    """While a job runs, the judge's project, cache and temporary files are not where it has them."""
    lab.start(Project((Piece("plain", strong=False),)))
    (temporary := lab.folder / "tmp").mkdir(exist_ok=True)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    here, run = lab.gate("--no-cache", "--jobs", 1), DaskExecutor.run

    def run_elsewhere(executor, job):
        away = lab.folder.rename(lab.folder.with_name("away"))
        try:
            return run(executor, job)
        finally:
            away.rename(lab.folder)

    monkeypatch.setattr(DaskExecutor, "run", run_elsewhere)
    there = lab.gate("--no-cache", "--jobs", 1, "--scheduler", scheduler)
    assert there["mutants"] == here["mutants"]
    assert [entry["kind"] for entry in there["mutants"] if entry["status"] == "survived"] == ["indistinct"]
