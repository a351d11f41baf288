"""From the properties' outcomes to a verdict on an implementation, and on a whole folder."""

import pytest

from headcheck.course.check import check_assignment, check_folder
from headcheck.course.implementations import find_solution
from headcheck.course.options import Options
from headcheck.course.points import Points
from headcheck.course.verify import FailureKind, Property, VerifyResult, verify
from headcheck.engine.model import DisallowedImport, Outcome, Record
from headcheck.support.errors import HarnessError, UsageError

TEXT = b'def test_a():\n    "Adds."\n    assert x\ndef test_b():\n    "Also."\n'
RIGHT, WRONG = b"def add(a, b): return a + b", b"def add(a, b): return 0"


def adds(m, run):
    assert m.add(2, 3) == 5, "in .solution/m.py"


def passes(m, run):
    pass


def verified(w, source=RIGHT, options=None, student=False, **fields):
    return verify(w.assignment(**fields), w, options or Options(), {"m.py": source}, "m.py", student)


def test_each_property_is_reported_with_its_sentence(world, heard):
    w = world({"T::test_a[1]": adds, "test_b": passes}, text=TEXT)
    result = verified(w, WRONG, Options(progress=heard))
    assert result.properties == [
        Property("T::test_a[1]", "t.py", "Adds.", False, False, "in m.py (explained)"),
        Property("test_b", "t.py", "Also.", True),
    ]
    assert (result.passed, result.score, result.problem, result.implementation) == (False, 0.5, None, "m.py")
    assert heard.stages == [["Checking the properties of m.py", 1, 1]] and w.jobs[0].plan.shrink
    assert verified(w).passed and w.jobs[0].settings.guard is None


DETAILS = {"counterexample": "x=1", "expected": "2", "actual": "3"}


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ({"status": "skipped", "error": "Skipped"}, {"passed": True, "reason": "does not apply: why"}),
        ({"status": "skipped", "error": "XFailed"}, {"passed": True, "reason": "does not apply: why"}),
        ({"status": "failed", "error": "Skipped"}, {"passed": False, "reason": "why"}),
        (
            {"status": "failed", "error": "NotImplementedError"},
            {"passed": False, "reason": "why", "unwritten": True},
        ),
        ({"status": "failed", "details": DETAILS}, {"passed": False, "reason": "why"} | DETAILS),
    ],
)
def test_kinds_of_ending(world, ending, expected):
    w = world({"test_x": lambda m, run: run.end(reason="why", **ending)})
    assert verified(w).properties == [Property("test_x", "t.py", "", **expected)]


def test_a_property_that_did_not_report_has_not_passed(world):
    w = world({"test_a": passes}, text=TEXT)
    w.run = lambda job: Record(finished=True)
    assert [
        (found.name, found.passed, found.failure, found.obstacle) for found in verified(w).properties
    ] == [
        ("test_a", False, FailureKind.UNFINISHED, "not-run"),
        ("test_b", False, FailureKind.UNFINISHED, "not-run"),
    ]


def test_a_file_that_cannot_be_loaded_fails_under_its_own_name(world):
    (found,) = verified(world({"t.py": adds}), WRONG).properties
    assert (found.name, found.passed) == ("t.py", False)


def test_files_are_reported_in_order_and_the_last_starts_first(world):
    w = world({"a.py::test": passes, "b.py::test": passes}, independent=True)
    assert [found.file for found in verified(w).properties] == ["a.py", "b.py"]
    assert [job.suite.targets for job in w.jobs] == [("b.py",), ("a.py",)]


def test_a_solution_that_cannot_be_imported_is_tried_once(world):
    w = world({"a.py::test_a": passes, "b.py::test_a": passes}, independent=True, text=TEXT)
    result = verified(w, b"1 / 0")
    assert result.problem == "it cannot be imported: division by zero" == result.properties[-1].reason
    assert (result.passed, result.score, len(w.jobs)) == (False, 0, 2)  # and one to list the cases


def test_a_violation_fails_a_solution_whose_properties_hold(world):
    def notices(m, run):
        run.record.violation = ".solution/m.py imports the reference"

    w = world({"test_a": notices})
    result = verified(w, student=True)
    assert (result.passed, result.problem) == (False, "m.py imports the reference")
    assert w.jobs[0].settings.guard.role == ".solution"
    with pytest.raises(HarnessError, match=r"the reference: m\.py imports"):
        verify(w.assignment(), w, Options())


def test_no_properties_is_no_verdict(world):
    with pytest.raises(HarnessError, match="no properties"):
        verified(world({}))


@pytest.mark.parametrize(
    ("source", "unscored", "score"),
    [(WRONG, ("test_b",), 0.5), (WRONG, ("test_a",), 1), (RIGHT, ("t.py",), 1), (WRONG, ("t.py",), 0)],
)
def test_an_unscored_property_counts_for_nobody(world, source, unscored, score):
    w = world({"test_a": adds, "test_b": passes, "test_c": passes})
    assert verified(w, source, points=Points(unscored=unscored)).score == score


def test_a_verdict_is_reused_until_something_that_it_read_changes(world, cache, tmp_path):
    def reads(m, run):
        m.add(1, 2)
        run.record.dependencies.append(f"content:{tmp_path / 'data'}")

    w = world({"test_a": reads})
    counts = []
    for source in (RIGHT, RIGHT, WRONG, None):
        if source is None:
            (tmp_path / "data").touch()
        verified(w, source or RIGHT, Options(cache=cache))
        counts.append(len(w.jobs))
    assert counts == [1, 1, 2, 3]


@pytest.fixture
def course(world, tmp_path):
    """The student's file is test_it.py, and the properties are p.py."""
    w = world({"p.py::test_a": adds})
    assignment = w.assignment()
    w.tests |= {"test_it.py::adds": adds, "test_it.py::bad": lambda m, run: 1 / 0}
    (tmp_path / "work").mkdir()

    def check(solution=None, tests="assert x", assignment=assignment, **options):
        (tmp_path / "work/test_it.py").write_text(tests)
        if solution:
            (tmp_path / "work/m.py").write_bytes(solution)
        w.jobs.clear()
        return check_folder(tmp_path / "work", assignment, w, Options(**options))

    return w, check


def test_a_folder_passes_on_its_tests_and_on_its_code_if_it_has_any(course, heard):
    w, check = course
    result = check()
    assert (result.passed, result.verify, result.own_code, result.mutate.suite) == (
        True,
        None,
        None,
        "your tests",
    )
    result = check(WRONG, progress=heard)
    assert (result.passed, result.mutate.passed, result.verify.implementation) == (False, True, "m.py")
    assert [(o.id, o.status, o.reason, o.error) for o in result.own_code] == [
        ("test_it.py::adds", "failed", "in .solution/m.py (explained)", "AssertionError")
    ]
    assert heard.stages[-1][0] == "Running the tests on your own code"
    assert (w.jobs[0].settings.guard.role, w.jobs[-1].settings.guard.role) == (".solution", ".")
    assert check(RIGHT).passed and check(b"1 / 0").own_code is None
    result = check(RIGHT, tests="f()")
    assert (result.passed, result.own_code) == (False, None)


def test_the_run_on_a_students_own_code_is_cached_by_that_code(course, cache):
    w, check = course
    assert [check(source, cache=cache).own_code[0].status for source in (RIGHT, WRONG, RIGHT)] == [
        "passed",
        "failed",
        "passed",
    ]
    assert w.jobs == []


def test_a_broken_mutant_is_never_a_students_zero(course):
    w, check = course
    with pytest.raises(HarnessError, match="mutant raises"):
        check(assignment=w.assignment(["raises"]))


def test_only_a_folder_can_be_checked(world, tmp_path):
    with pytest.raises(UsageError, match="no such folder"):
        check_folder(tmp_path / "none", None, None, Options())


def test_the_solution_is_the_least_nested_one_inside_the_folder(tmp_path):
    for name in ("outside.py", "work/a/b/m.py", "work/z/m.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "work/m.py").symlink_to(tmp_path / "outside.py")
    assert find_solution(tmp_path / "work", "m") == tmp_path / "work/z/m.py"


@pytest.mark.parametrize(("mutant", "passed"), [("add", True), ("negate", False)])
def test_an_assignment_is_checked_against_itself(world, mutant, passed):
    w = world({"test_a": adds})
    result = check_assignment(w.assignment([mutant]), w, Options())
    assert (result.passed, result.verify.passed, result.verify.implementation) == (
        passed,
        True,
        "the reference",
    )
    assert w.jobs[0].settings.guard is None


def test_a_students_tests_never_see_their_solution_and_nothing_outside_is_taken(course, tmp_path):
    w, check = course
    (tmp_path / "secret.py").touch()
    (tmp_path / "work/helper.py").symlink_to(tmp_path / "secret.py")
    check(RIGHT + b"\nif 0: import helper")
    assert not any("helper" in name for job in w.jobs for name in job.suite.files)
    assert not any(RIGHT in job.suite.files.get("m.py", b"") for job in w.jobs)


def test_a_result_keeps_its_options_and_a_pass_has_no_reason(world):
    options = Options(seed=3)
    result = verified(world({"test_a": adds}), options=options)
    assert result.options is options and result.properties[0].reason is None


@pytest.mark.parametrize(
    ("ending", "failure"),
    [
        ({}, FailureKind.WRONG),
        ({"details": {"raised": "KeyError"}}, FailureKind.RAISED),
        ({"details": {"refusal": "", "raised": "KeyError"}}, FailureKind.REFUSAL),
        ({"error": "BannedCallError"}, FailureKind.BANNED),
    ],
)
def test_kinds_of_failure(world, ending, failure):
    w = world({"test_x": lambda m, run: run.end("failed", **ending)})
    assert verified(w).properties[0].failure is failure


def test_the_properties_of_a_file_that_cannot_be_loaded_get_its_reason(world):
    properties = verified(world({"t.py": adds}, text=TEXT), WRONG).properties
    assert [(found.name, found.sentence, found.failure, found.reason) for found in properties] == [
        ("test_a", "Adds.", FailureKind.IMPORT, "in m.py (explained)"),
        ("test_b", "Also.", FailureKind.IMPORT, "in m.py (explained)"),
    ]


def test_a_property_is_named_as_by_pytest_and_held_out_by_its_folder(world):
    def named(m, run):
        run.record.names[run.test] = "t.py::f[left]"

    properties = verified(world({"f[#1]": named, "held-out/u.py::g": passes})).properties
    assert [(found.name, found.held_out) for found in properties] == [("f[left]", False), ("g", True)]


def test_a_result_has_its_kind_of_problem_and_keeps_the_solution_out_of_its_repr(world):
    w = world({"test_a": lambda m, run: setattr(run.record, "violation", DisallowedImport("line 1"))})
    result = verified(w)
    assert (result.problem_kind, result.solution) == ("import-not-allowed", {"m.py": RIGHT})
    assert "solution=" not in repr(result)
    bare = VerifyResult(None, None, "m.py", [], None)
    assert bare.problem_kind is bare.solution is None


def test_a_verdict_stands_after_an_edit_to_a_function_that_was_not_entered_but_not_to_the_assignment(
    world, cache
):
    w, counts = world({"test_a": adds}), []
    for value, threshold in ((b"1", 0.5), (b"2", 0.5), (b"2", 0.6)):
        verified(w, RIGHT + b"\ndef other():\n    return " + value, Options(cache=cache), threshold=threshold)
        counts.append(len(w.jobs))
    assert counts == [1, 1, 2]


def test_the_run_on_a_students_own_code_is_cached_by_the_assignment_too(course, cache):
    w, check = course
    check(RIGHT, cache=cache)
    check(RIGHT, cache=cache, assignment=w.assignment(threshold=0.6))
    assert w.jobs[-1].plan.explain and w.jobs[-1].plan.exclude


@pytest.mark.parametrize("server", [None, {"mutants": 1}])
def test_without_mutants_only_a_kit_runs_the_tests_on_the_students_code(course, server):
    w, check = course
    result = check(RIGHT, assignment=w.assignment([], server=server))
    assert (result.own_code is None) is (server is None)


def test_a_package_needs_no_init_file_and_brings_its_siblings(course, tmp_path):
    w, check = course
    (tmp_path / "work/m").mkdir()
    (tmp_path / "work/m/part.py").touch()
    (tmp_path / "work/extra.py").touch()
    files = {"m/__init__.py": w.assignment().reference, "m/part.py": "", "extra.py": ""}
    w.run = lambda job: Record(outcomes=[Outcome("p.py::test_a", "passed")], finished=True)
    result = check(assignment=w.assignment([], files=files, siblings=("extra",)))
    assert result.verify.solution.keys() == files.keys()


def test_repairs_and_obstacles_are_reported(course, tmp_path):
    w, check = course
    assignment = w.assignment(points=Points(implementation=1))
    (tmp_path / "work/M.py").write_bytes(RIGHT)
    assert "M.py" in check(assignment=assignment).notes[0]
    (tmp_path / "work/M.py").unlink()
    assert [each.kind for each in check(b"1 / 0", assignment=assignment).obstacles] == ["not-imported"]
    own = check_assignment(assignment, w, Options())
    assert own.notes == own.obstacles == ()
