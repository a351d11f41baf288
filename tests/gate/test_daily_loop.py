"""Several suites, --quick, --matrix, the estimate, the time budget, an interrupt, and a monorepo."""

import sys

import pytest

from headcheck import api
from headcheck.engine import executors, runner
from headcheck.engine.executors import open_executor
from headcheck.engine.hunt import Hunter
from headcheck.gate.judging import timing


def test_several_suites_and_the_matrix(calc):
    calc.write({"test_again.py": "import calc\ndef test_add():\n    assert calc.add(1, 1) == 2\n"})
    report = calc.report("test_add.py", "test_again.py", "--matrix", "--no-explain")
    both = ["test_add.py::test_add", "test_again.py::test_add"]
    assert [entry["killers"] for entry in report["mutants"]] == [both, []]
    assert [(len(test["kills"]), test["adds_kill"]) for test in report["tests"]] == [(1, True), (1, False)]
    assert "Tests that add no kill: test_again.py::test_add" in calc.out
    assert "estimated time: " in calc.err


def test_a_quick_survivor_is_marked_and_never_reused_by_a_full_run(calc):
    calc.edit("test_times.py", "== 6", "> 0")
    assert calc.mutants("--quick", "--no-explain")["return a / b"]["quick"] and "--quick" in calc.out
    assert not calc.mutants("--no-explain")["return a / b"]["quick"]


SUMS = "def add(a, b, c=0):\n    return a + b + c + 0 + 0 + 0 + 0\n"
ADDS = "def test_add():\n    assert calc.add(2, 3) == 5\n"
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="only a fork runs a batch")


@needs_fork
def test_quick_kills_share_a_process_and_are_never_reused_by_a_full_run(calc):
    calc.write({"calc.py": SUMS, "test_add.py": "import calc\n" + ADDS, "test_times.py": ""})
    quick = calc.report("--quick", "--no-explain")
    kills = [entry for entry in quick["mutants"] if entry["killed_by"]]
    assert len(kills) >= 6 and all(entry["quick"] for entry in kills)
    assert f"--quick gave {len(quick['mutants']) - len(kills)} survivors" in calc.out
    assert calc.report("--quick", "--no-explain")["reused"] == len(quick["mutants"])
    exact = calc.report("--no-explain")
    assert exact["reused"] == 0 and exact["score"] == quick["score"]


@pytest.mark.parametrize(
    "test",
    [
        "import functools\nadd = functools.cache(lambda: calc.add(2, 3))\ndef test(): assert add() == 5",
        "runs = []\ndef test():\n    runs.append(calc.add(2, 3))\n    assert runs == [5]",
        "@pytest.fixture(scope='session')\ndef total(): return calc.add(2, 3)\n"
        "def test(total): assert total == 5",
        "import numpy\nnumpy.random.seed(0)\ndef test():\n"
        "    b = 3 * (numpy.random.rand() > 0.6)\n    assert calc.add(2, b) == 2 + b",
    ],
    ids=["memo", "once", "fixture", "seeded"],
)
def test_what_one_mutant_leaves_behind_changes_no_quick_verdict(calc, test):
    calc.write({"calc.py": SUMS, "test_add.py": "import calc, pytest\n" + test, "test_times.py": ""})
    assert calc.statuses("--quick", "--no-explain", "--no-cache") == calc.statuses("--no-explain")


def test_under_a_time_budget_the_functions_take_turns(calc, warm_executor, monkeypatch):
    calc.write({"calc.py": "def add(a, b):\n    return a + b + 0\ndef times(a, b):\n    return a * b * 1\n"})
    order, hunt = [], Hunter.hunt
    monkeypatch.setattr(warm_executor, "slots", 1)
    monkeypatch.setattr(Hunter, "hunt", lambda self, mutant: order.append(mutant.id) or hunt(self, mutant))
    assert len(calc.report("--time-budget", "1h", "--no-explain")["mutants"]) == len(order) == 6
    assert [mutant.partition(":")[0] for mutant in order] == ["calc.add", "calc.times"] * 3


@needs_fork
def test_an_import_that_forces_the_slow_path_is_named_with_its_cure(calc, monkeypatch):
    notes = []
    monkeypatch.setattr(runner, "note_once", notes.append)
    monkeypatch.setattr(runner, "SLOW_IMPORT_SECONDS", 0)
    calc.write({"conftest.py": "held = open(__file__)"}).report("--no-explain")
    assert any("that import leaves a file or socket open" in note for note in notes)


def test_a_test_that_makes_unreached_mutants_run_is_named_with_its_cure(calc, monkeypatch):
    monkeypatch.setattr(timing, "SLOW_PATH_SECONDS", 0)
    calc.write({"test_times.py": ""}).report("--no-explain")
    assert "whole suite" not in calc.err
    calc.write({"test_times.py": "import os\ndef test_spawns(): os.system('exit 0')"}).report("--no-explain")
    assert "test_times.py::test_spawns starts a process, so the mutants that no test" in calc.err
    calc.report("--no-explain", "--quick")
    assert "whole suite" not in calc.err


def test_a_spent_time_budget_gives_a_partial_report_that_does_not_pass(calc, monkeypatch):
    monkeypatch.setattr(executors, "open_executor", open_executor)  # the budget closes it
    calc.write({"test_slow.py": "import time\ndef test():\n    time.sleep(50)\n"})
    report = calc.report("--time-budget", "0.5", "--fail-under", "0")
    assert report["problems"] == ["the time budget ran out with 2 mutants not run"]
    assert report["scope"]["partial"] and "Passed" not in calc.out


def test_an_interrupt_says_what_was_done_and_the_next_run_goes_on(calc, caplog, warm_executor, monkeypatch):
    class Interrupting(api.Progress):
        def step(self):
            raise KeyboardInterrupt

    monkeypatch.setattr(warm_executor, "slots", 1)
    with pytest.raises(KeyboardInterrupt):
        api.gate(progress=Interrupting())
    assert "stopped after 1 of 2 mutants: 1 killed by an assertion" in caplog.text
    assert api.gate().reused == 1


def test_a_merge_keeps_the_project_s_folder_in_a_monorepo(calc, monkeypatch, tmp_path_factory):
    calc.git("init", "..")
    (calc.root / "test_times.py").unlink()
    files = [tmp_path_factory.mktemp("shards") / "report.json" for _ in range(2)]
    for number, file in enumerate(files, 1):
        api.gate(shard=(number, 2)).write(file)
    monkeypatch.chdir(files[0].parent)
    assert api.merge_shards(files).render("github").startswith("::error file=project/calc.py,line=6,")
