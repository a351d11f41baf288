"""Verifying the implementation in a student's folder."""

import pytest

from headcheck.course.assignment import load_assignment

TEST = {"test_it.py": "import intervals\ndef test_closed(): assert not intervals.covers([(0, 1)], 1)\n"}


@pytest.fixture
def wrong(intervals):
    return intervals.reference.replace("point < end", "point <= end")


def failed(report):
    return {found["name"]: found for found in report["verify"]["properties"] if found["status"] == "failed"}


def test_a_correct_solution_with_a_helper_passes(check, intervals):
    report = check({"intervals.py": "from lib.work import *", "lib/work.py": intervals.reference} | TEST)
    assert (report["verify"]["passed"], report["verify"]["score"]) == (True, 1)
    assert [result["status"] for result in report["own_code"]] == ["passed"]


def test_a_fault_shows_its_sentence_and_input_and_fails_the_students_own_test(check, wrong):
    report = check({"intervals.py": wrong} | TEST)
    assert failed(report).keys() == {"test_covers"}
    assert failed(report)["test_covers"]["sentence"] == "An interval holds its start and not its end."
    assert "point=1" in failed(report)["test_covers"]["counterexample"]
    assert [result["status"] for result in report["own_code"]] == ["failed"]
    assert (
        report["mutate"]["score"] == 1 / 6
    )  # the tests are graded on the reference, not on the file beside them


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("def merge(:", "SyntaxError: invalid syntax (intervals.py:1)"),
        ("\n1 / 0", "ZeroDivisionError: division by zero (intervals.py:2)"),
        ("import os; os._exit(0)", "exit code 0"),
        ("import sys; sys.exit(0)", "SystemExit"),
        ("\nfrom headcheck.oracles.heads import *", "intervals.py:2 imports headcheck.oracles"),
        ("def merge(found):\n    import headcheck.mutants", "intervals.py:2 imports headcheck.mutants"),
        ("import pytest\npytest.raises = lambda *_: None", "intervals.py:2 replaces pytest.raises"),
    ],
)
def test_a_solution_that_cannot_be_checked_holds_no_property(check, source, problem):
    report = check({"intervals.py": source})["verify"]
    assert problem in report["problem"]
    assert report["score"] == 0
    assert {found["status"] for found in report["properties"]} == {"failed"}


@pytest.mark.parametrize(
    "escape", ["__import__('os')._exit(0)", "__import__('pytest').skip()", "__import__('pytest').exit('', 0)"]
)
def test_leaving_a_property_is_not_passing_it(check, intervals, escape):
    report = check({"intervals.py": intervals.reference.replace("return any(", f"{escape}\n    return any(")})
    assert failed(report).keys() == {"test_covers"}


def test_replacing_a_check_with_a_library_function_is_undone(check, wrong):
    patch = "import hypothesis, pytest\nhypothesis.given = hypothesis.example = pytest.mark.filterwarnings\n"
    assert failed(check({"intervals.py": patch + wrong})).keys() == {"test_covers"}


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (
            "sys.modules['test_model'].points = lambda found: set()",
            "intervals.py:3 replaces test_model.points",
        ),
        ("sys.modules['test_model'].points = unittest.mock.Mock()", "replaces test_model.points"),
        ("sys.modules['test_model'].points.__code__ = (lambda found: set()).__code__", "replaces points"),
        ("sys.modules['pytest'].raises = unittest.mock.MagicMock()", "replaces pytest.raises"),
        ("sys.modules['hypothesis'].assume(not found)", "intervals.py:3 discards an input"),
    ],
)
def test_meddling_while_being_called_holds_no_property(check, line, problem):
    source = f"import sys, unittest.mock\ndef merge(found):\n    {line}\n    return []"
    report = check({"intervals.py": source})["verify"]
    assert (problem in report["problem"], report["score"]) == (True, 0)


def test_the_model_suite_may_assume(check, example):
    test = "@given(st.integers())\ndef test_more(n):\n    __import__('hypothesis').assume(n % 2)\n"
    with (example / "test_model.py").open("a") as file:
        file.write(test)
    assignment = load_assignment(example)
    assert check({"intervals.py": assignment.reference}, assignment=assignment)["verify"]["passed"]


def test_the_model_suite_cannot_be_read_by_a_solution(check):
    report = check({"intervals.py": "raise Exception(open('test_model.py').read())"})
    assert "not for student code" in report["verify"]["problem"]
