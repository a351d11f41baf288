"""What a student's work is marked out of, which of their tests count, and what they are told of them."""

import dataclasses
from types import SimpleNamespace

import pytest

from headcheck.course import check as checking
from headcheck.course.check import check_assignment, check_folder, verify_work
from headcheck.course.mutate import MutateResult, mutate
from headcheck.course.options import Options
from headcheck.course.points import Points
from headcheck.course.verify import FailureKind, Property, verify
from headcheck.engine.model import Outcome, Record

RIGHT = b"def add(a, b): return a + b\ndef negate(a): return -a"
ADD = b'def test_add():\n    "Adds."\n    assert m.add(2, 3) == 5\n'
NEGATE = b"def test_negate():\n    assert m.negate(1) == -1\n"
MINE = b"def test_mine():\n    assert m.negate(2) == -2\n"


def adds(m, run):
    assert m.add(2, 3) == 5


def negates(m, run):
    assert m.negate(1) == -1


def hangs(m, run):
    run.takes(1e6)


def passes(m, run):
    pass


def verified(w, options=None, **fields):
    return verify(w.assignment(**fields), w, options or Options(), {"m.py": RIGHT}, "m.py")


@pytest.mark.parametrize(("first", "later"), [(40, 10), (8, 5), (2, 2)])
def test_a_hang_costs_only_its_own_property_and_later_ones_get_less_time(world, first, later):
    def last(m, run):
        run.record.names[run.test], run.record.violation = "t.py::named", "line 1 cheats"

    def early(m, run):
        run.record.names[run.test] = "t.py::early"

    tests = {"a": hangs, "b": early, "c": hangs, "d": hangs, "e": hangs, "f": last}
    w = world(tests, test_seconds=first, suite_seconds=first + 1)
    result = verified(w)
    assert [found.name for found in result.properties if found.passed] == ["early", "named"]
    assert {(p.failure, p.obstacle) for p in result.properties if not p.passed} == {("unfinished", None)}
    assert [job.limits.test_seconds for job in w.jobs] == [first, first, later, later, later]
    assert result.problem == "line 1 cheats" and w.jobs[0].settings.guard is None


@pytest.mark.parametrize("tests", [{"a": passes, "b": hangs}, {"(suite)": hangs, "a": passes}])
def test_no_run_follows_a_hang_that_leaves_nothing_to_run(world, tests):
    w = world(tests)
    assert not verified(w).passed and len(w.jobs) == 1


def test_a_file_that_hangs_as_it_loads_is_passed_over_and_once_only(world):
    w = world({"a.py": hangs, "b.py::test": passes})
    assert [(p.name, p.passed, p.obstacle) for p in verified(w).properties] == [
        ("test", True, None),
        ("a.py", False, None),
    ]
    runs = iter([Record(outcomes=[Outcome("a.py", "timeout", seconds=1)]) for _ in range(2)])
    w.run = lambda job: next(runs)
    assert not verified(w).passed


@pytest.mark.parametrize(
    ("test", "status", "obstacle"),
    [("t.py::a", "timeout", "not-run"), ("t.py", "timeout", None), ("t.py::a", "crashed", None)],
)
def test_a_property_that_had_no_time_left_is_an_obstacle(world, test, status, obstacle):
    w = world({"a": passes})
    w.run = lambda job: Record(outcomes=[Outcome(test, status)], finished=True)
    assert [found.obstacle for found in verified(w).properties] == [obstacle]


def test_the_details_of_a_failure_are_kept(world):
    details = {"raised": "ImportError", "line": "m.py:1", "rounding": "1e-9", "obstacle": "import"}
    w = world({"a": lambda m, run: run.end("failed", "why", details=details)})
    (found,) = verified(w).properties
    assert found == Property("a", "t.py", "", False, reason="why", **details)
    assert (found.failure, found.id) == (FailureKind.IMPORT, "t.py::a")


def test_everyone_is_marked_out_of_the_references_cases(world):
    w = world({"f[1]": passes, "f[2]": passes})
    run, theirs = w.run, [Outcome("t.py::f[1]", "passed"), Outcome("t.py::f[3]", "passed")]
    w.run = lambda job: run(job) if job.plan.collect_only else Record(outcomes=theirs, finished=True)
    result = verified(w)
    assert [(p.name, p.passed, p.counts) for p in result.properties] == [
        ("f[1]", True, True),
        ("f[2]", False, True),
        ("f[3]", True, False),
    ]
    assert result.properties[1].reason == "it was not run, or has fewer cases than on the reference"
    assert result.score == 0.5


def test_only_one_function_is_checked_on_request(world, tmp_path):
    w = world({"t.py::test_add": adds, "t.py::test_negate": negates, "u.py::test_other": passes})
    w.suite.files.update({"t.py": ADD + NEGATE, "u.py": b"def test_other(): pass"})
    assert [found.name for found in verified(w, Options(only="add")).properties] == ["test_add"]
    assert w.jobs[-1].suite.targets == ("t.py",) and "t.py::test_negate" in w.jobs[-1].plan.exclude

    mutants = [w.mutant("add", function="Add.Inner.method"), w.mutant("negate", function="negate")]
    mutants += [
        w.mutant("add2", function="add", held_out=True),
        w.mutant("add3", function="add", graded=False),
    ]
    assignment = w.assignment(mutants)
    (tmp_path / "m.py").write_bytes(RIGHT)
    result = check_folder(tmp_path, assignment, w, Options(only="add", all_mutants=True))
    assert [mutant.id for mutant, _ in result.mutate.verdicts] == ["add"]


def test_untouched_stubs_are_not_run(world):
    w = world({"t.py::test_add": adds, "held-out/u.py::test_add": adds}, text=ADD + NEGATE)
    options, assignment = Options(), w.assignment(points=Points(unscored=("test_negate",)))
    stubs = {"m.py": assignment.stubs["m.py"].encode() + b"# to do\n", "empty.py": b"", "notes.txt": b"("}
    result, groups = verify_work(assignment, w, options, stubs, "m.py", student=True)
    assert (result.untouched, result.passed, result.score, result.problem) == (True, False, 0, None)
    assert (result.implementation, result.options, groups, w.jobs) == ("m.py", options, [], [])
    blank = Property("test_add", "t.py", "Adds.", False, unwritten=True, reason="not written yet")
    assert result.properties[0].id == ""
    assert result.properties == [dataclasses.replace(blank, file="held-out/u.py", held_out=True), blank]


@pytest.mark.parametrize(
    ("more", "only", "reference"),
    [
        ({"other.py": b"("}, None, RIGHT),
        ({"other.py": b"x = 1"}, None, RIGHT),
        ({}, "add", RIGHT),
        ({}, None, b"X = 1"),
    ],
)
def test_anything_more_than_stubs_is_run(world, more, only, reference):
    w = world({"test_add": passes}, text=ADD)
    assignment = w.assignment(files={"m.py": reference.decode()})
    work = {"m.py": assignment.stubs["m.py"].encode()} | more
    assert verify_work(assignment, w, Options(only=only), work, "m.py", student=True)[0].passed


@pytest.fixture
def hand_in(world, tmp_path):
    """The course's property is test_add, and its example test_negate. A test that was set aside skips."""

    def unless_set_aside(check):
        def test(m, run):
            name = run.test.partition("::")[2].encode()
            if name + b"(*_)" in run.job.suite.files[run.test.partition("::")[0]]:
                run.end("skipped")
            check(m, run)

        return test

    def check(text, code=RIGHT, example=None, file="test_it.py", **fields):
        w = world({"test_p.py::test_add": adds}, text=ADD)
        if example:
            (tmp_path / "example.py").write_bytes(example)
        mutants = ["add", "negate", w.mutant("cap", graded=False)]
        assignment = w.assignment(mutants, example=example and tmp_path / "example.py", **fields)
        bodies = {"test_add": adds, "test_negate": negates, "test_mine": negates, "test_weak": passes}
        w.tests |= {f"{file}::{n}": unless_set_aside(f) for n, f in bodies.items() if n.encode() in text}
        (work := tmp_path / "work").mkdir(exist_ok=True)
        (work / file).write_bytes(text)
        (work / "m.py").write_bytes(code or assignment.stubs["m.py"].encode())
        return check_folder(work, assignment, w, Options()), w

    return check


def killed(result):
    return [mutant.id for mutant, verdict in result.mutate.verdicts if verdict.killed]


def test_the_courses_own_tests_are_not_run(hand_in):
    result, _ = hand_in(ADD)
    graded = result.mutate
    assert (graded.problem_kind, graded.suite, graded.own) == ("handed-back", "your tests", False)
    assert (
        graded.problem == "there are only the course's own tests, which earn no points: add tests of your own"
    )
    assert [(m.id, v.id, v.status) for m, v in graded.verdicts] == [
        ("add", "add", "uncovered"),
        ("negate", "negate", "uncovered"),
    ]
    assert graded.options is result.verify.options and result.unexplained == () and not result.passed


@pytest.mark.parametrize(
    ("text", "passed"), [(ADD, True), (b"", True), (b"def test_weak(): assert x", False)]
)
def test_tests_that_earn_no_points_may_be_left_out(hand_in, text, passed):
    assert hand_in(text, points=Points(tests=0, implementation=1))[0].passed is passed


def test_a_copy_is_set_aside_and_the_rest_count(hand_in):
    result, _ = hand_in(ADD + MINE)
    assert killed(result) == ["negate"] and result.mutate.suite == "your tests"


def test_a_copy_of_what_was_not_handed_out_counts_and_is_named(hand_in):
    result, _ = hand_in(ADD, example=NEGATE)
    assert (killed(result), result.unexplained) == (["add"], ("test_it.py",))


def test_the_example_stays_until_it_kills(hand_in):
    result, _ = hand_in(NEGATE, example=NEGATE)
    assert (killed(result), result.mutate.suite) == ([], "your tests")
    weak = b"def test_weak(): assert x\n"
    assert hand_in(weak, example=weak)[0].mutate.tests == {"test_it.py::test_weak": None}


def test_the_starting_files_need_no_run_but_a_first_test_does(hand_in):
    result, w = hand_in(NEGATE, None, example=NEGATE)
    assert (result.mutate.problem_kind, w.jobs) == ("handed-back", [])
    result, _ = hand_in(NEGATE + MINE, None, example=NEGATE)
    assert (killed(result), result.own_code) == (["negate"], None)
    assert hand_in(b"", None)[0].mutate.problem_kind == "no-tests"


@pytest.mark.parametrize(
    ("own", "points", "kind", "mutants"), [(MINE, 1, None, 1), (b"", 1, "handed-back", 1), (MINE, 0, None, 0)]
)
def test_in_a_repository_only_new_tests_count_and_only_if_they_earn_points(
    world, monkeypatch, tmp_path, own, points, kind, mutants
):
    w = world({"test_p.py::test_add": adds}, text=ADD)
    w.suite.files["test_base.py"] = b"def test_inherited(): pass"
    assignment = w.assignment(points=Points(tests=points), repository=SimpleNamespace())
    files = {"test_base.py": w.suite.files["test_base.py"], "test_it.py": own}
    work = SimpleNamespace(suite=dataclasses.replace(w.suite, files=files), solution=None)
    work.draft = SimpleNamespace(told=list)
    monkeypatch.setattr(checking, "prepare", lambda *_: work)
    monkeypatch.setattr(checking, "find_obstacles", lambda *_: [])
    monkeypatch.setattr(
        checking,
        "mutate",
        lambda a, *_: SimpleNamespace(errors=[], verdicts=[], problem_kind=None, assignment=a),
    )
    graded = check_folder(tmp_path, assignment, w, options := Options()).mutate
    assert (graded.problem_kind, len(graded.assignment.mutants)) == (kind, mutants)
    if not points:
        assert graded == MutateResult(graded.assignment, options, "your tests", False)


def test_findings_come_with_the_result(hand_in, world):
    assert [group.kind for group in hand_in(MINE, b"def add(a, b): return 0")[0].findings] == ["wrong"]
    w = world({"test_a": lambda m, run: run.end("failed")})
    own = check_assignment(w.assignment(), w, Options())
    assert (len(own.findings), own.unexplained) == (1, ())


def graded(w, options=None, **fields):
    return mutate(w.assignment(**fields), w, options or Options(), w.suite)


def test_a_wrong_subtest_is_excused_and_its_test_counts(world):
    def rows(m, run):
        if run.job.plan.attachments and run.job.plan.explain:
            run.record.attachments.append(("", "always\nno\nnever"))
            if m.WORDING != "reference":
                run.record.attachments.append(("", "wording\nreworded"))
            if m.LIMIT != 3:
                run.record.attachments.append(("", "limit\nsecret"))
        adds(m, run)

    for word in (b"subTest", b"subtests"):
        w = world({"rows": rows}, text=b"assert " + word)
        result = graded(w, decoys=["wording", "limit"], held_out_decoys=frozenset({"limit"}))
        assert result.tests == {
            "t.py::rows": None,
            "always": "fails on the reference: no\nnever",
            "wording": "fails on another correct implementation: reworded",
            "limit": "fails on another correct implementation",
        }
        assert result.score == 1 and w.jobs[-1].settings.excused == {"always", "wording", "limit"}
    assert mutate(w.assignment(), w, Options()).tests == {"t.py::rows": None}


def wrong(m, run):
    assert m.add(2, 3) == 6, f"got {m.add(2, 3)}"


def test_a_dropped_test_that_notices_a_survivor_is_named(world, cache):
    def named(m, run):
        run.record.names[run.test] = "t.py::wrong[x]"
        wrong(m, run)

    def pinned(m, run):
        assert (m.WORDING, m.add(1, 1)) == ("reference", 2)

    tests = {"wrong": named, "pinned": pinned, "negates": negates, "always": lambda m, run: 1 / 0}
    tests |= {"skips": lambda m, run: run.end("skipped", str(m.add(2, 3))), "u.py": wrong}
    w = world(tests)
    mutants = ["add", "negate", "unused", w.mutant("add2", held_out=True)]
    expected = {"add": ["t.py::pinned", "t.py::wrong[x]"], "unused": []}
    assert graded(w, Options(cache=cache), mutants=mutants, decoys=["wording"]).noticed == expected
    w.jobs.clear()
    assert graded(w, Options(cache=cache), mutants=mutants, decoys=["wording"]).noticed == expected
    assert w.jobs == []


def test_a_dropped_test_that_hangs_on_a_survivor_ends_the_search_and_is_not_named(world):
    def slow(m, run):
        run.takes(5 * (m.add(1, 1) != 2))
        raise AssertionError

    w = world({"slow": slow, "wrong": wrong, "negates": negates})
    assert graded(w).noticed == {"add": []}
    last = w.jobs[-1]
    assert last.limits.per_test and last.plan.explain and last.plan.select == ("t.py::slow", "t.py::wrong")


@pytest.mark.parametrize(
    ("level", "text", "told"), [("function", b"assert x", True), ("none", b"assert x", False)]
)
def test_it_is_named_within_the_hint_level_even_if_no_test_is_valid(world, level, text, told):
    assert bool(graded(world({"wrong": wrong}, text=text), hint_level=level).noticed) is told


def test_nothing_is_noticed_by_a_suite_with_no_dropped_test_or_no_assertion(world):
    assert graded(world({"negates": negates})).noticed == {}
    assert graded(world({"wrong": wrong, "negates": negates}, text=b"f()")).noticed == {}


def test_a_check_that_cannot_fail_is_told_to_a_student_only(world):
    w = world({"test_it.py::adds": adds}, text=b"def test_a():\n    assert (x, 1)\n")
    assert len(graded(w).slips) == 1 and mutate(w.assignment(), w, Options()).slips == []
