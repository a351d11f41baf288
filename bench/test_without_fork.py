"""`check` without fork, as on macOS and Windows, beside the forked run: `pytest -s` on this file.

Each is a new process with an empty cache, and its CPU time includes its children's. The ratio is reported
beside its target; what is asserted is that both give the same report. HEADCHECK_BENCH_JOBS sets `--jobs`.
"""

import os
import shutil
from pathlib import Path

import pytest

from headcheck import api
from headcheck.course.assignment import load_assignment

from .baseline import check
from .make_class import suite

JOBS, TARGET = os.environ.get("HEADCHECK_BENCH_JOBS", "2"), 3
WITHOUT_FORK = {"HEADCHECK_START_METHOD": "spawn", "HEADCHECK_GUARD": "python"}
WRONG_TEST = "\n\ndef test_that_is_wrong():\n    assert heads.pool is None\n"


def stubs(work):
    api.start(work)


def finished(work):
    (work / "heads.py").write_text(load_assignment().reference, "utf-8")
    shutil.copy(Path(__file__).with_name("class_suite.py"), work / "test_heads.py")


def faulty(work):
    heads = load_assignment()
    (work / "heads.py").write_text(heads.mutants[0].apply(heads.reference), "utf-8")
    (work / "test_heads.py").write_text(suite(1) + WRONG_TEST, "utf-8")


@pytest.mark.parametrize("write", [stubs, finished, faulty])
def test_check_without_fork_beside_the_forked_run(write, benchmark, tmp_path):
    (work := tmp_path / "work").mkdir()
    write(work)
    forked, expected = check(work, tmp_path / "forked", JOBS)
    spawned, report = benchmark.pedantic(check, (work, tmp_path / "spawned", JOBS, WITHOUT_FORK), rounds=1)
    benchmark.extra_info.update(forked=forked, without_fork=spawned, ratio=spawned / forked)
    print(
        f"\n{write.__name__}: {forked:.1f} CPU s forked, and {spawned:.1f} without fork: "
        f"{spawned / forked:.1f} times (target {TARGET})"
    )
    assert report == expected
