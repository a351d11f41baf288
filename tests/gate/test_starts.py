"""A project's runs are forked from a started pytest. They must behave as if each had started its own."""

import pytest

ADD, TIMES = "return a - b", "return a / b"


def test_pytest_is_configured_once_for_many_runs(calc, tmp_path):
    log = tmp_path / "log"
    calc.write(
        {
            "calc.py": "def add(a, b):\n    return a + b + 0 + 0 + 0\n\n\ntimes = int.__mul__\n",
            "conftest.py": f"""
                import pytest

                @pytest.fixture(autouse=True)
                def note(pytestconfig):
                    reporter = pytestconfig.pluginmanager.get_plugin("terminalreporter")
                    with open({str(log)!r}, "a") as file:
                        print(getattr(reporter, "_session_start", 0) or reporter._sessionstarttime, file=file)
            """,
        }
    )
    calc.report("--no-explain")
    starts = log.read_text().splitlines()
    assert len(starts) > 10
    assert len(set(starts)) <= 5  # the survey, and two parents for each slot


def test_a_conftest_imports_the_mutant(calc):
    conftest = (
        "import calc, pytest\nfive = calc.add(2, 3)\ntotal = pytest.fixture(lambda: five, name='total')\n"
    )
    calc.write({"conftest.py": conftest, "test_add.py": "def test_add(total):\n    assert total == 5\n"})
    assert calc.statuses() == {ADD: "killed", TIMES: "killed"}


def test_a_mutant_that_breaks_a_conftest_is_killed(calc):
    calc.write({"conftest.py": "import calc\nassert calc.add(2, 3) == 5\n", "test_add.py": ""})
    assert calc.statuses() == {ADD: "killed", TIMES: "killed"}


@pytest.mark.parametrize(
    "files",
    [
        {"pytest.ini": "[pytest]\naddopts = -p early\n"},
        {"conftest.py": "from early import *\n"},
        {"conftest.py": "pytest_plugins = ['early']\n"},
    ],
    ids=["option", "star", "list"],
)
def test_a_hook_that_runs_as_pytest_starts_sees_the_mutant(calc, files):
    early = "import calc\n\ndef pytest_sessionstart(session):\n    session.config.total = calc.add(2, 3)\n"
    test = "def test_add(request):\n    assert request.config.total == 5\n"
    calc.write(files | {"early.py": early, "test_add.py": test})
    report = calc.report()
    assert all(test["valid"] for test in report["tests"])
    assert [mutant["status"] for mutant in report["mutants"]] == ["killed", "killed"]


def test_session_fixtures_are_torn_down_after_a_kill(calc, tmp_path):
    log = tmp_path / "log"
    conftest = f"""
        import pytest

        @pytest.fixture(scope="session", autouse=True)
        def service():
            with open({str(log)!r}, "a", buffering=1) as file:
                file.write("up\\n")
                yield
                file.write("down\\n")
    """
    calc.write({"conftest.py": conftest})
    calc.edit("test_add.py", "== 5\n", "== 5\n\n\ndef test_add_more():\n    assert calc.add(1, 1) == 2\n")
    assert calc.statuses() == {ADD: "killed", TIMES: "killed"}
    assert log.read_text().count("up") == log.read_text().count("down") > 2


def test_warnings_are_errors_where_the_project_says_so(calc):
    code = "import warnings\n\ndef add(a, b):\n    if a > b:\n        warnings.warn('order')\n"
    test = "import calc\n\ndef test_add():\n    calc.add(2, 2)\n"
    ini = "[pytest]\nfilterwarnings = error\n"
    calc.write({"pytest.ini": ini, "calc.py": code, "test_add.py": test, "test_times.py": ""})
    assert calc.statuses()["if a >= b:"] == "killed"


def test_a_doctest_kills_by_assertion_or_by_crash(calc):
    code = 'def twice(a):\n    """\n    >>> twice("a")\n    \'aa\'\n    """\n    return a * 2\n'
    ini = "[pytest]\naddopts = --doctest-modules\n"
    calc.write({"pytest.ini": ini, "calc.py": code, "test_add.py": "", "test_times.py": ""})
    mutants = calc.mutants()
    wrong, broken = mutants["return a * 3"], mutants["return a / 2"]
    assert (wrong["crash"], broken["crash"]) == (False, True)
    assert wrong["reason"] == "DocTestFailure: twice(\"a\") gave 'aaa', not 'aa'"
    assert broken["reason"].startswith("TypeError")


def test_a_kill_by_the_whole_suite_names_its_error(calc):
    calc.write({"calc.py": "TOTAL = 5\n", "test_times.py": ""})
    calc.edit("test_add.py", "calc.add(2, 3)", "calc.TOTAL")
    assert calc.mutants()["TOTAL = 6"]["reason"].startswith("AssertionError")


def test_tests_that_pytest_does_not_look_for_can_be_named(calc):
    (calc.root / "test_times.py").unlink()
    (calc.root / "test_add.py").rename(calc.root / "tests.py")
    assert calc.command() == 2
    assert f"{calc.root}: pytest found no test to run. If its files" in calc.err
    assert calc.statuses("tests.py")[ADD] == "killed"
