"""Nothing passes unseen: untested lines, broken test files, skips, git's failures, empty baselines."""

import subprocess
from pathlib import Path

import pytest

from headcheck import api

ALL = ("--operators", "mutmut,tensor,structural", "--no-explain")


def test_an_untested_raise_fails(calc):
    calc.edit(
        "calc.py", "def add(a, b):\n", "def add(a, b):\n    if not a:\n        raise ValueError('zero')\n"
    )
    assert calc.command("--no-explain") == 0
    alive = {line: status for line, status in calc.statuses(*ALL).items() if status != "killed"}
    assert alive == {"if False:": "survived", "pass": "uncovered"}


def test_a_changed_line_that_no_test_runs_fails_without_a_mutant(calc):
    calc.commit()
    added = """\
try:
    import os
except ImportError:
    import sys
class Shape:
    def area(self):
        "For subclasses."
        raise NotImplementedError
def add(a, b):
    try:
        import json
    except KeyError:
        import csv

        # Neither of these runs.
        import abc
        import re  # headcheck: ignore
"""
    calc.edit("calc.py", "def add(a, b):\n", added)
    report = calc.report("--since", "HEAD", "--fail-under", "0", *ALL)
    assert [line["line"] for line in report["untested"]] == [3, 4, 12, 13, 16] and report["mutants"] == []
    assert report["problems"] == ["5 changed lines that no test runs"]
    assert "UNTESTED  calc.py:3-4" in calc.out


@pytest.mark.full
def test_a_changed_line_that_only_a_subprocess_runs_is_tested(calc):
    run = "subprocess.run([sys.executable, '-c', 'import calc; calc.add(1, 2)'], check=True)"
    calc.write({"test_add.py": f"import subprocess, sys\ndef test_add():\n    {run}"}).commit()
    calc.edit("calc.py", "def add(a, b):\n", "def add(a, b):\n    import json\n")
    assert calc.report("--since", "HEAD")["untested"] == []


def test_a_test_file_that_cannot_be_imported_fails_and_blocks_the_baseline(calc):
    calc.write(dict.fromkeys(("test_times.py", "test_more.py"), "import not_installed"))
    assert calc.report("--fail-under", "0")["problems"] == ["2 test files cannot be imported"]
    assert calc.out.count("LEFT OUT") == 1 and "test_more.py, test_times.py: cannot be loaded" in calc.out
    update = ("--baseline", "known.txt", "--update-baseline")
    assert calc.command(*update) == 2 and "not_installed" in calc.err
    assert not (calc.root / "known.txt").exists()
    assert calc.command(*update, "--allow-import-errors") == 0


def test_skipped_tests_are_counted_and_named_where_they_would_cover(calc):
    tests = """
        import pytest, calc
        @pytest.fixture
        def product():
            return calc.times(2, 3)
        @pytest.mark.skip(reason="no backend")
        def test_times(product):
            assert product == 6
        @pytest.mark.skip(reason="no backend")
        def test_other():
            assert calc.add(1, 2) == 3
    """
    found = calc.write({"test_times.py": tests}).mutants()
    assert found["return a / b"]["skipped_tests"] == ["test_times.py::test_times"]
    assert "2 tests skipped" in calc.out and "no backend" in calc.out and "LEFT OUT" not in calc.out


def test_a_git_command_that_fails_is_an_error_in_its_own_words(calc, monkeypatch):
    calc.commit()
    blob = subprocess.check_output(["git", "rev-parse", "HEAD:calc.py"], text=True).strip()
    calc.edit("calc.py", "a + b", "b + a")
    (calc.root / ".git" / "objects" / blob[:2] / blob[2:]).unlink()
    assert calc.command("--since", "HEAD") == 2 and "fatal:" in calc.err

    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(calc.root / "none"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    assert calc.command("--since", "HEAD") == 2
    assert "dubious ownership" in calc.err and "not in a repository" not in calc.err


@pytest.mark.parametrize("text", ["", "# A baseline [structural: included]\n"])
def test_an_empty_baseline_accepts_no_survivor(calc, text):
    calc.edit("calc.py", "    return a + b", "    a.bit_length()\n    return a + b")
    Path("known.txt").write_text(text)
    assert calc.report("--baseline", "known.txt", *ALL)["problems"] == ["1 new survivor"]


def test_a_baseline_outlasts_renaming_a_parameter(calc):
    (calc.root / "test_times.py").unlink()
    assert api.gate(baseline="known.txt", update_baseline=True)
    calc.commit()
    calc.edit("calc.py", "times(a, b):\n    return a * b", "times(x, y):\n    return x * y")
    report = api.gate(baseline="known.txt", since="HEAD")
    assert report and report.stale == [] and [entry["accepted"] for entry in report.mutants] == [True]
    calc.edit("calc.py", "x * y", "x * x")
    assert not api.gate(baseline="known.txt")
