"""A cached result is used only while nothing that could change it has changed."""

import pytest

from headcheck.course.assignment import load_assignment
from headcheck.engine import cache as caching
from headcheck.engine.cache import Cache


class Counting:
    def __init__(self, executor):
        self.slots, self.runs, self._executor = executor.slots, 0, executor

    def run(self, job):
        self.runs += 1
        return self._executor.run(job)


def append(path, text="\n# changed\n"):
    path.write_text(path.read_text() + text)


CHANGES = {
    "test": lambda work, course, patch: append(work / "test_it.py"),
    "helper": lambda work, course, patch: append(work / "helper.py"),
    "conftest": lambda work, course, patch: (work / "conftest.py").touch(),
    "outside data": lambda work, course, patch: append(work.parent / "outside.txt", "\n"),
    "reference": lambda work, course, patch: append(course / "reference.py"),
    "decoy": lambda work, course, patch: append(course / "decoys" / "by_points.py"),
    "mutant": lambda work, course, patch: (course / "mutants" / "twice.toml").unlink(),
    "seed": lambda work, course, patch: {"seed": 1},
    "versions": lambda work, course, patch: patch.setattr(caching, "installed", lambda: ["pytest-99"]),
    "damage": lambda work, course, patch: [p.write_text("{") for p in Cache().folder.iterdir()] and None,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_a_miss(change, grade, folder, example, executor, tmp_path, monkeypatch):
    monkeypatch.setenv("HEADCHECK_CACHE_DIR", str(tmp_path / "cache"))
    outside = tmp_path / "outside.txt"
    outside.write_text("1")
    test = f"import helper\ndef test_a(): assert helper.ONE == int(open({str(outside)!r}).read())"
    work, counting = folder({"test_it.py": test, "helper.py": "ONE = 1"}), Counting(executor)

    def run(**options):
        counting.runs = 0
        report = grade(work, assignment=load_assignment(example), executor=counting, cache=Cache(), **options)
        return report, counting.runs > 0

    first, ran = run()
    assert ran
    assert run() == (first, False)
    assert run(**CHANGES[change](work, example, monkeypatch) or {})[1]
