"""A rerun redoes what a change could affect, and gives the verdicts of a fresh run."""

import pytest

from headcheck.engine.caching.journal import Journal
from headcheck.engine.hunt import Hunter
from headcheck.gate.judging import verdicts

QUICK = "--no-explain"


@pytest.fixture
def hunted(monkeypatch):
    """The functions whose mutants were run since it was last read."""
    seen, hunt = [], Hunter.hunt

    def noting(self, mutant, *arguments, **named):
        seen.append(mutant.id.partition(":")[0])
        return hunt(self, mutant, *arguments, **named)

    def take():
        found = set(seen)
        seen.clear()
        return found

    monkeypatch.setattr(Hunter, "hunt", noting)
    return take


def test_only_what_a_change_could_affect_is_redone(calc, hunted):
    first = calc.statuses()
    assert hunted() == {"calc.add", "calc.times"}
    calc.write({"NOTES.md": "Prose changes nothing."})
    assert calc.statuses() == first and hunted() == set()
    calc.edit("calc.py", "a * b", "b * a")
    assert calc.command() == 0 and hunted() == {"calc.times"}
    calc.edit("test_add.py", "== 5", "!= 0")
    assert calc.statuses(QUICK)["return a - b"] == "survived" and hunted() == {"calc.add"}


@pytest.fixture
def surveys(monkeypatch):
    """An item for each validation that was not reused."""
    seen, validate = [], verdicts.validate
    monkeypatch.setattr(verdicts, "validate", lambda *a, **k: seen.append(1) or validate(*a, **k))
    return seen


def test_a_new_file_that_nothing_reads_costs_no_run(calc, surveys, hunted):
    first = calc.statuses(QUICK)
    hunted()
    for text in ("", "import calc\ncalc.add = None"):
        calc.write({"NOTES.md": text, "scratch.py": text, "scripts/utils.py": text})
        assert calc.statuses(QUICK) == first and (len(surveys), hunted()) == (1, set())


def test_a_new_module_of_the_source_keeps_the_kills(calc, hunted):
    calc.edit("pyproject.toml", '"calc.py"', '"."')
    first = calc.statuses(QUICK)
    hunted()
    calc.write({"extra.py": "def less(a, b):\n    return a and b\n"})
    assert len(calc.statuses(QUICK)) == 3 and len(first) == 2 and hunted() <= {"extra.less"}


STRONG = "import calc\nassert calc.add(2, 3) == 5\n"
TRIED = "try:\n    import {}\nexcept ImportError:\n    pass\n"
WALK = "import pkgutil, pkg\nfor found in pkgutil.iter_modules(pkg.__path__, 'pkg.'): __import__(found.name)"
FORGET = "import sys, colorsys\ndel sys.modules['colorsys']"
NEW_CODE = {
    "shadows a library": ({"conftest.py": "import colorsys"}, "colorsys.py"),
    "is imported at last": ({"conftest.py": TRIED.format("extra")}, "extra.py"),
    "shadows a forgotten import": ({"conftest.py": FORGET}, "colorsys.py"),
    "shadows a folder": ({"conftest.py": "import pkg.part", "pkg/part/a.txt": ""}, "pkg/part.py"),
    "is a submodule at last": ({"conftest.py": TRIED.format("pkg.a"), "pkg/__init__.py": ""}, "pkg/a.py"),
    "is walked to": ({"conftest.py": WALK, "pkg/__init__.py": ""}, "pkg/a.py"),
    "is a conftest": ({}, "conftest.py"),
    "starts a package": ({"conftest.py": "import pkg.a", "pkg/a.py": ""}, "pkg/__init__.py"),
    "has a test's name": ({"pytest.ini": "[pytest]\npython_files = test_* check_*"}, "check_add.py"),
    "has a test's place": ({"pytest.ini": "[pytest]\npython_files = test_* checks/*"}, "checks/add.py"),
    "may hold doctests": ({"pytest.ini": "[pytest]\naddopts = --doctest-modules"}, "notes.py"),
}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.full] if i > 1 else []) for i, case in enumerate(NEW_CODE)]
)
def test_new_code_that_the_suite_would_load_is_seen(calc, case):
    files, name = NEW_CODE[case]
    calc.write(files).edit("test_add.py", "== 5", "!= 0")
    assert calc.statuses(QUICK)["return a - b"] == "survived"
    assert calc.write({name: STRONG}).statuses(QUICK)["return a - b"] == "killed"


@pytest.mark.parametrize(
    ("conftest", "name"), [("", "test_notes.txt"), ("def pytest_collect_file(): pass", "NOTES.md")]
)
def test_a_new_file_that_pytest_may_collect_has_the_suite_surveyed_again(calc, surveys, conftest, name):
    first = calc.write({"conftest.py": conftest}).statuses(QUICK)
    assert calc.write({name: "Prose."}).statuses(QUICK) == first and len(surveys) == 2


def test_a_kill_falls_with_code_that_only_the_mutant_ran(calc):
    source = "def add(a, b):\n    if a is b:\n        return double(a)\n    return sum((a, b))\n"
    calc.write({"calc.py": source + "def double(a):\n    return a\n"})
    assert calc.statuses(QUICK, "test_add.py")["if a is not b:"] == "killed"
    calc.edit("calc.py", "    return a\n", "    return len('five.')\n")
    assert calc.statuses(QUICK, "test_add.py")["if a is not b:"] == "survived"


@pytest.mark.full
@pytest.mark.parametrize(
    ("file", "text", "weaker"),
    [
        ("cases.json", "3", "0"),
        ("helper.py", "B = 3", "B = 0"),
        ("test_other.py", "B = 3", "B = 0"),
        ("../outside.txt", "3", "0"),
    ],
)
def test_a_kill_falls_with_what_its_test_reads(calc, file, text, weaker):
    path = str(calc.root / file) if file.startswith("..") else file
    read = f"from {file[:-3]} import B" if file.endswith(".py") else f"B = int(open({path!r}).read())"
    calc.write(
        {file: text, "test_add.py": f"import calc\n{read}\ndef test(): assert calc.add(2, B) == 2 + B"}
    )
    assert calc.statuses(QUICK)["return a - b"] == "killed"
    assert calc.write({file: weaker}).statuses(QUICK)["return a - b"] == "survived"


@pytest.mark.full
def test_a_new_test_is_tried_on_old_survivors(calc):
    calc.edit("test_add.py", "== 5", "!= 0")
    assert calc.statuses(QUICK)["return a - b"] == "survived"
    calc.write({"test_more.py": "import calc\ndef test(): assert calc.add(1, 1) == 2"})
    assert calc.statuses(QUICK)["return a - b"] == "killed"


def test_an_interrupted_run_resumes(calc, hunted, monkeypatch):
    put = Journal.put

    def interrupt(self, mutant, *arguments):
        if mutant.startswith("calc.times"):
            raise KeyboardInterrupt
        put(self, mutant, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "put", interrupt)
        assert calc.command() == 130
    hunted()
    assert calc.report()["reused"] == 1 and hunted() == {"calc.times"}


def test_a_reused_kill_names_the_line_where_it_now_fails(calc, hunted):
    calc.statuses()
    hunted()
    calc.edit(
        "test_add.py", "import calc\n", "import calc\ndef test_before():\n    assert calc.add(2, 3) == 5\n"
    )
    assert calc.mutants()["return a - b"]["reason"].endswith("(test_add.py:7)") and hunted() == set()


def test_appending_a_test_redoes_only_the_survivors(calc, hunted):
    calc.edit("test_times.py", "== 6", "!= None")
    calc.write(
        {"test_add.py": (calc.root / "test_add.py").read_text() + (calc.root / "test_times.py").read_text()}
    )
    (calc.root / "test_times.py").unlink()
    assert calc.statuses(QUICK)["return a / b"] == "survived" and hunted() == {"calc.add", "calc.times"}
    more = "import pytest\n@pytest.mark.parametrize('a', [2])\ndef test_more(a): assert calc.times(a, 3) == 6"
    calc.edit("test_add.py", "!= None\n", f"!= None\n{more}")
    assert calc.statuses(QUICK)["return a / b"] == "killed" and hunted() == {"calc.times"}
    calc.write({"test_new.py": "from calc import add\ndef test_zero(): assert add(0, 0) == 0"})
    assert calc.command() == 0 and hunted() == set()
