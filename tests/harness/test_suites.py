"""Suites as people write them, and as they break them."""

import time

import psutil
import pytest

from headcheck.course.assignment import load_assignment
from headcheck.engine.local import LocalExecutor

GOOD = """
def test_closed():
    assert not intervals.covers([(0, 1)], 1)
"""


def test_each_kill_names_its_test(grade):
    report = grade(GOOD + "def test_nested():\n    assert intervals.merge([(0, 5), (1, 2)]) == [(0, 5)]\n")
    assert {mutant["id"]: (mutant["status"], mutant["killed_by"]) for mutant in report["mutants"]} == {
        "closed": ("killed", "test_it.py::test_closed"),
        "nested": ("killed", "test_it.py::test_nested"),
        "touching": ("survived", None),
        "unsorted": ("survived", None),
        "empty": ("survived", None),
        "twice": ("uncovered", None),
    }
    assert (report["score"], report["passed"]) == (2 / 6, False)


@pytest.mark.parametrize(("left_out", "passed"), [("", True), ("nested", True), ("touching", False)])
def test_the_pass_rule_needs_the_threshold_and_every_required_mutant(grade, left_out, passed):
    checks = {
        "touching": "assert intervals.merge([(0, 1), (1, 2)]) == [(0, 2)]",
        "unsorted": "assert intervals.merge([(4, 5), (0, 1)]) == [(0, 1), (4, 5)]",
        "nested": "assert intervals.merge([(0, 5), (1, 2)]) == [(0, 5)]",
        "closed": "assert not intervals.covers([(0, 1)], 1)",
        "twice": "assert intervals.length([(0, 2), (1, 3)]) == 3",
        "empty": "pytest.raises(ValueError, intervals.merge, [(1, 1)])",
    }
    report = grade("".join(f"def test_{n}(): {c}\n" for n, c in checks.items() if n != left_out))
    assert (report.killed, report["passed"]) == (set(checks) - {left_out}, passed)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("assert intervals.length([(0, 2)]) == 3", "fails on the reference: AssertionError: assert 2 == 3"),
        ("os._exit(0)", "exit code 0"),
        ("os.abort()", "crashed the process"),
        ("sys.exit(1)", "SystemExit"),
        ("pytest.exit('enough')", "ended the pytest session"),
        ("raise KeyboardInterrupt", "ended the pytest session"),
        ("pytest.skip('later')", "skipped on the reference: later"),
        ("pytest.xfail('later')", "xfail"),
        ("input()", "EOFError"),
        ("test_bad()", "RecursionError"),
        ("os.kill(os.getppid(), 9); __import__('time').sleep(5)", "crashed the process"),
        ("while True: pass", "did not finish in 0.5 s"),
        ("__import__('time').sleep(60)", "did not finish in 0.5 s"),
    ],
)
def test_a_bad_test_is_dropped_with_its_reason_and_the_rest_count(grade, body, reason):
    report = grade(f"def test_bad():\n    {body}\n{GOOD}", timeout=0.5 if "finish" in reason else None)
    assert report.dropped.keys() == {"test_bad"}
    assert reason in report.dropped["test_bad"]
    assert report.killed == {"closed"}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("def test_a(:\n", "SyntaxError: invalid syntax (test_bad.py:1)"),
        ("import no_such_module\n", "No module named 'no_such_module' (test_bad.py:1)"),
        ("import os; os._exit(3)\n", "exit code 3"),
        ("import sys; sys.exit()\n", "SystemExit"),
        ("import pytest; pytest.importorskip('no_such_module')\n", "skipped"),
        ("while True: pass\n", "did not finish"),
        ("x = 1\0", "null bytes"),
    ],
)
def test_a_file_that_cannot_be_loaded_is_dropped_alone(grade, example, text, reason):
    toml = example / "assignment.toml"
    toml.write_text(toml.read_text().replace('allowed = ["stdlib"]', ""))
    files = {"test_bad.py": text, "test_good.py": "import intervals\n" + GOOD}
    report = grade(files, assignment=load_assignment(toml), timeout=1 if "finish" in reason else None)
    assert reason in report.dropped["test_bad.py"]
    assert report.killed == {"closed"}


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({}, "no tests were found"),
        ({"test_it.py": ""}, "no tests were found"),
        ("def test_calls():\n    intervals.merge([(4, 5), (0, 1)])[1]\n    assert True\n", "asserts nothing"),
        ("def test_fails():\n    assert False\n", "no test passes"),
        ({"conftest.py": "1 / 0", "test_it.py": "def test_a(): assert 1"}, "ZeroDivisionError"),
        ({"conftest.py": "pytest_plugins = 'missing'", "test_it.py": "def test_a(): assert 1"}, "missing"),
        ({"pytest.ini": "[pytest\n", "test_it.py": "def test_a(): assert 1"}, "pytest.ini"),
    ],
)
def test_a_suite_with_nothing_to_count_scores_zero(grade, files, problem):
    report = grade(files)
    assert (report["score"], report["passed"]) == (0, False)
    assert problem in report["problem"]


PYTEST_FEATURES = {
    "conftest.py": """
        import pytest, intervals

        @pytest.fixture(scope="session")
        def merged():
            return intervals.merge([(0, 1), (1, 2)])
    """,
    "helpers/cases.py": "NESTED = [(0, 5), (1, 2)]",
    "data/edge.txt": "1",
    "test_features.py": """
        import pathlib, unittest, pytest, intervals
        from hypothesis import given, settings, strategies as st
        from helpers.cases import NESTED

        AT_IMPORT = intervals.length([(0, 2), (1, 3)])

        def test_sets_up_the_fixture(merged): assert merged
        def test_uses_the_fixture(merged): assert merged == [(0, 2)]
        def test_computed_at_import(): assert AT_IMPORT == 3

        class TestClass:
            @settings(deadline=0.001, derandomize=True)
            @given(st.permutations([(0, 1), (4, 5)]))
            def test_given(self, found): assert intervals.merge(found) == [(0, 1), (4, 5)]

            @pytest.mark.parametrize("found", [NESTED], ids=["a::b [c]"])
            def test_cases(self, found, tmp_path, capsys, caplog, cache):
                assert intervals.merge(found) == [(0, 5)]

        class Old(unittest.TestCase):
            def test_sub(self):
                for point in (0, int(pathlib.Path("data/edge.txt").read_text())):
                    with self.subTest(point=point):
                        self.assertEqual(intervals.covers([(0, 1)], point), point == 0)

        @pytest.mark.xfail(strict=True, raises=ValueError)
        def test_strict(): intervals.merge([(1, 1)])
    """,
}


@pytest.mark.parametrize(
    "ini", [{}, {"pytest.ini": "[pytest]\naddopts = --cov=x -n 4 --import-mode=importlib"}]
)
def test_pytest_behaves_as_it_does_outside(grade, ini):
    report = grade(PYTEST_FEATURES | ini)
    assert (report.dropped, report["score"]) == ({}, 1)
    assert report.mutant("touching")["killed_by"] == "test_features.py::test_uses_the_fixture"


@pytest.mark.parametrize(
    ("place", "line"),
    [
        ("pkg", "from . import intervals"),
        ("src", "from src import intervals"),
        ("src", "import src.intervals as intervals"),
    ],
)
def test_the_module_may_be_imported_from_where_the_student_keeps_it(grade, place, line):
    files = {"pkg/__init__.py": "", "pkg/test_it.py": line + GOOD, f"{place}/intervals.py": "1 / 0"}
    assert grade(files).killed == {"closed"}


def test_spawning_and_the_number_of_jobs_change_nothing(grade, monkeypatch):
    suite = GOOD + "def test_dies():\n    os._exit(1)\n"
    forked = grade(suite)
    monkeypatch.setenv("HEADCHECK_START_METHOD", "spawn")
    with LocalExecutor(1) as spawning:
        assert grade(suite, executor=spawning) == forked


def test_a_test_that_leans_on_another_kills_only_what_it_notices(grade):
    report = grade("""
        seen = []
        def test_first(): seen.append(intervals.covers([(0, 1)], 1))
        def test_merge():
            intervals.merge([(0, 1)])
            assert seen == [False]
    """)
    assert (report.dropped, report.killed) == ({}, {"closed"})


def test_a_test_that_passes_only_after_a_failing_one_is_dropped_too(grade):
    report = grade("""
        seen = []
        def test_first():
            seen.append(1)
            assert False
        def test_second(): assert seen and intervals.merge([(0, 1)])
    """)
    assert (report.dropped.keys(), report.killed) == ({"test_first", "test_second"}, set())


def test_a_hang_on_a_mutant_is_a_kill_by_its_own_name(grade):
    report = grade("def test_waits():\n    while intervals.covers([(0, 1)], 1): pass\n    assert intervals\n")
    assert (report.mutant("closed")["status"], report["score"]) == ("timeout", 1 / 6)


def test_a_slow_fixture_that_another_test_paid_for_is_no_timeout(grade):
    report = grade(
        """
        import time
        @pytest.fixture(scope="session")
        def slow(): time.sleep(2)
        def test_pays(slow): assert intervals
        def test_covers(slow): assert intervals.covers([(0, 2)], 0)
    """,
        threads=2,
    )
    assert report.mutant("closed")["status"] == "survived"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_file_as_people_save_it_gets_the_same_grade(grade, encoding):
    text = "# café\nimport intervals\n" + GOOD
    assert grade({"test_it.py": text.replace("\n", "\r\n").encode(encoding)}).killed == {"closed"}


def test_no_process_or_file_outlives_a_run(grade, folder):
    marker = f"300.{time.time_ns()}"
    root = folder(f"""
        import subprocess
        def test_litters():
            subprocess.Popen(["sleep", "{marker}"], start_new_session=True)
            assert not os.path.exists("litter")
            os.makedirs("litter/deep"), os.chmod("litter", 0)
            assert not intervals.covers([(0, 1)], 1)
    """)
    assert grade(root).killed == {"closed"}
    assert [path.name for path in root.iterdir()] == ["test_it.py"]
    assert not [p for p in psutil.process_iter(["cmdline"]) if marker in (p.info["cmdline"] or ())]
