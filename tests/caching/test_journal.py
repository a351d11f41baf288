"""A stored value is returned only while its dependencies are as they were."""

import time
from types import SimpleNamespace

import pytest

from headcheck.engine.caching.journal import VERSIONS, Journal
from headcheck.engine.caching.stamps import Stamps
from headcheck.engine.model import CodeUnderTest, Environment, Limits, Settings, Suite
from headcheck.engine.runner import Runner


def stamps(files=None, remote=False):
    suite, executor = Suite(files or {}, ()), SimpleNamespace(remote=remote)
    return Stamps(Runner(executor, Environment(native=True), suite, CodeUnderTest({}), Settings(), Limits()))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal"


def stands(path, dependency, before, after):
    Journal(path).put("a", "key", "value", [dependency], before)
    return Journal(path).get("a", "key", after) == "value"


@pytest.mark.parametrize(
    ("dependency", "changed", "expected"),
    [
        ("content:data/a.txt", {"data/a.txt": b"2"}, False),
        ("content:data/a.txt", {"data/b.txt": b"1"}, True),
        ("content:data/b.txt", {"data/b.txt": b""}, False),
        ("content:data", {"data/b/c.txt": b""}, False),
        ("content:data", {"data/a.txt": b"2", "README": b""}, True),
        ("existence:data/a.txt", {"data/a.txt": b"22"}, True),
        ("existence:data/b", {"data/b/c.txt": b""}, False),
        ("module:extra", {"src/extra/__init__.py": b""}, False),
        ("module:extra", {"other.py": b""}, True),
        ("native:", {"data/a.txt": b"2"}, False),
        ("unseen:subprocess.Popen", {}, False),
        ("forged", {}, False),
    ],
)
def test_a_dependency_in_the_tree(path, dependency, changed, expected):
    files = {"data/a.txt": b"1"}
    assert stands(path, dependency, stamps(files), stamps(files | changed)) == expected


def test_a_file_that_changed_while_the_runs_went_on_is_not_relied_on(path, tmp_path):
    during = stamps()
    time.sleep(0.02)  # a file's times come from a coarser clock
    (tmp_path / "data").write_text("1")
    assert not stands(path, f"content:{tmp_path / 'data'}", during, stamps())
    assert stands(path, f"content:{tmp_path / 'data'}", stamps(), stamps())


@pytest.mark.parametrize("dependency", ["variable:LEVEL", f"content:{__file__}"])
def test_the_surroundings_of_a_remote_worker_are_not_taken_for_the_judges(path, dependency):
    assert not stands(path, dependency, stamps(remote=True), stamps(remote=True))
    assert stands(path, dependency, stamps(), stamps())


def test_an_edit_can_be_undone_but_a_corrected_value_is_gone(path):
    versions = [stamps({"a": bytes(size)}) for size in range(VERSIONS + 1)]
    for number, version in enumerate(versions):
        journal = Journal(path)
        journal.put("a", "key", "wrong", [], version)
        journal.put("a", "key", number, ["content:a"], version)
    assert [Journal(path).get("a", "key", version) for version in versions] == [None, *range(1, VERSIONS + 1)]
    assert Journal(path).get("a", "another key", versions[-1]) is None


def test_damage_loses_only_the_damaged_lines(path):
    for name in "abc":
        Journal(path).put(name, "key", f"test_{name}", [], stamps())
    path.write_text(path.read_text().replace("test_b", "test_x")[:-5])
    Journal(path).put("d", "key", "test_d", [], stamps())
    assert [name for name in "abcd" if Journal(path).get(name, "key", stamps())] == ["a", "d"]


def test_the_file_stays_small(path):
    journal, now = Journal(path), stamps()
    for number in range(200):
        journal.put("a", "key", number, [], now)
    assert Journal(path).get("a", "key", now) == 199
    assert len(path.read_text().split("\n")) == 2 and Journal(path).get("a", "key", now) == 199
