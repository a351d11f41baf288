"""Most of these tests use the intervals example: the engine is the same, and a run without torch is cheap."""

import itertools
import shutil
import textwrap
from pathlib import Path

import pytest

from headcheck.cli import main
from headcheck.course.assignment import load_assignment
from headcheck.course.check import check_folder
from headcheck.course.documents import check_report
from headcheck.course.options import Options
from headcheck.engine.local import LocalExecutor

EXAMPLE = Path(__file__).parents[2] / "examples" / "intervals"


@pytest.fixture(scope="session")
def intervals():
    return load_assignment(EXAMPLE)


@pytest.fixture(scope="session")
def executor():
    with LocalExecutor(2) as running:
        yield running


@pytest.fixture
def example(tmp_path):
    """A copy of the example assignment that a test may edit."""
    return Path(shutil.copytree(EXAMPLE, tmp_path / "course"))


@pytest.fixture
def folder(tmp_path):
    """Write files to a new folder. A lone string is a test file that already imports what it needs."""
    numbers = itertools.count()

    def write(files):
        root = tmp_path / f"work{next(numbers)}"
        root.mkdir()
        if isinstance(files, str):
            files = {"test_it.py": "import os, sys, pytest, intervals\n" + textwrap.dedent(files)}
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return root

    return write


class Graded(dict):
    """The report of `mutate`, with the questions that tests ask of it."""

    @property
    def killed(self):
        return {mutant["id"] for mutant in self["mutants"] if mutant["status"] in ("killed", "timeout")}

    @property
    def dropped(self):
        return {test["id"].rpartition("::")[2]: test["reason"] for test in self["tests"] if not test["valid"]}

    def mutant(self, name):
        return next(mutant for mutant in self["mutants"] if mutant["id"] == name)


@pytest.fixture
def check(folder, intervals, executor):
    def run(files, assignment=intervals, executor=executor, **options):
        root = files if isinstance(files, Path) else folder(files)
        return check_report(check_folder(root, assignment, executor, Options(**options)))

    return run


@pytest.fixture
def grade(check):
    return lambda files, **options: Graded(check(files, **options)["mutate"])


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run
