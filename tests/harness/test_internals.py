"""The engine's own failures: a library that has changed, and a disk that is full."""

import shutil
import subprocess
import sys
import types

import pytest

from headcheck.engine.local import LocalExecutor
from headcheck.support.errors import HarnessError

PATCH = """
from headcheck.engine.child import hypothesis_internals as h, pytest_internals as p
h.patch(), p.patch(native=True)
print(*h.HYPOTHESIS.skipped, *p.PYTEST.skipped)
"""
TEST = "def test_a(): assert not intervals.covers([(0, 1)], 1)\n"


@pytest.mark.skipif(pytest.version_tuple < (8, 4), reason="it has less to speed up")
def test_every_patch_finds_its_name():
    assert subprocess.check_output([sys.executable, "-c", PATCH], text=True).split() == []


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_renamed_hook_of_hypothesis_is_an_error_and_no_verdict(grade, tmp_path, monkeypatch, start):
    renaming = "from hypothesis.internal.conjecture import providers\ndel providers._get_local_constants\n"
    (tmp_path / "sitecustomize.py").write_text(renaming)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("HEADCHECK_START_METHOD", start)
    with LocalExecutor(1) as executor, pytest.raises(HarnessError, match=r"has no .*_get_local_constants"):
        grade(TEST, executor=executor)


@pytest.mark.parametrize(
    ("failure", "free", "ours"),
    [
        ("raise OSError(28, 'No space left on device')", 2**20, True),
        ("raise ValueError from OSError(28, 'No space left on device')", 2**20, True),
        ("os._exit(1)", 0, True),
        ("raise OSError(28, 'No space left on device')", 2**40, False),
        ("assert intervals.length([])", 2**20, False),
    ],
)
def test_a_failure_on_a_full_disk_is_ours(grade, monkeypatch, failure, free, ours):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=free))
    suite = f"{TEST}def test_writes(): {failure}\n"
    if ours:
        with pytest.raises(HarnessError, match="make room there, or set TMPDIR"):
            grade(suite)
    else:
        assert grade(suite).dropped.keys() == {"test_writes"}
