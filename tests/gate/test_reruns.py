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


@pytest.mark.parametrize(
    ("conftest", "name", "is_collected"),
    [
        ("", "NOTES.md", False),
        ("", "test_notes.txt", True),
        ("def pytest_collect_file(): pass", "NOTES.md", True),
    ],
)
def test_a_new_file_has_the_suite_surveyed_again_only_if_pytest_may_collect_it(
    calc, monkeypatch, conftest, name, is_collected
):
    first = calc.write({"conftest.py": conftest}).statuses(QUICK)
    surveys, validate = [], verdicts.validate
    monkeypatch.setattr(verdicts, "validate", lambda *a, **k: surveys.append(1) or validate(*a, **k))
    assert calc.write({name: "Prose."}).statuses(QUICK) == first and bool(surveys) == is_collected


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
